import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from hrn.encoders import embedding, second_look
from hrn.encoders.backbone import Backbone, pretrained_backbone
from hrn.encoders.embedding import embed
from hrn.encoders.encoder import Encoder, Views
from hrn.encoders.store import FeatureStore
from hrn.errors import HrnError
from hrn.images import preprocessing
from hrn.images.photo import Photo


@pytest.fixture
def photos(creatures):
    return [Photo(path) for path in sorted((creatures.parent / "photos").iterdir())[::6]]


@pytest.fixture
def encoder(tiny_resnet):
    return Encoder([pretrained_backbone(tiny_resnet, 32)])


@pytest.fixture
def extracted(monkeypatch):
    """The pictures that have gone through a network."""
    seen, extract = [], Backbone.extract
    monkeypatch.setattr(
        Backbone, "extract", lambda self, some: seen.extend(some) or extract(self, some)
    )
    return seen


def test_a_photo_is_embedded_once_whatever_its_company(encoder, photos, extracted):
    first = embed(encoder, photos + photos[:2])
    again = embed(encoder, photos[::-1])
    assert len(extracted) == len(photos)
    assert torch.equal(again.flip(0), first[:-2]) and torch.equal(first[-2:], first[:2])
    torch.testing.assert_close(embed(replace(encoder, cached=False), photos), first[:-2])


def test_predict_uses_the_store(trained, photos, extracted):
    files = [photo.source for photo in photos]
    assert trained.predict(files).equals(trained.predict(files)) and len(extracted) == len(files)


def test_a_changed_or_degraded_photo_is_embedded_again(encoder, photos):
    copy = replace(photos[0], source=shutil.copy(photos[0].source, "a.jpg"))
    sharp, blurred = embed(encoder, [copy, replace(copy, degraded=True)])
    shutil.copy(photos[9].source, "a.jpg")
    (changed,) = embed(encoder, [copy])
    assert not torch.equal(sharp, blurred) and not torch.equal(sharp, changed)


def test_any_weight_and_the_preprocessing_are_in_the_key(encoder, photos, extracted, monkeypatch):
    embed(encoder, photos[:1])
    with torch.no_grad():
        max(encoder.backbones[0].train().parameters(), key=torch.numel)[-1, -1] += 1
    embed(replace(encoder, backbones=[encoder.backbones[0].eval()]), photos[:1])
    monkeypatch.setattr(preprocessing, "VERSION", 0)
    embed(encoder, photos[:1])
    assert len(extracted) == 3


def test_only_a_damaged_vector_is_computed_again(encoder, photos, extracted):
    whole = embed(encoder, photos)
    with closing(sqlite3.connect(FeatureStore().path)) as store, store:
        store.execute("UPDATE vectors SET vector = zeroblob(length(vector)) WHERE rowid = 3")
    assert torch.equal(embed(encoder, photos), whole) and len(extracted) == len(photos) + 1


@pytest.mark.parametrize("damage", [lambda b: b[: len(b) // 2], lambda b: b[::-1], lambda b: b""])
def test_a_damaged_store_is_made_anew(damage, encoder, photos, extracted):
    whole, path = embed(encoder, photos), FeatureStore().path
    path.write_bytes(damage(path.read_bytes()))
    assert torch.equal(embed(encoder, photos), whole)
    extracted.clear()
    assert torch.equal(embed(encoder, photos), whole) and not extracted


def test_the_store_drops_the_oldest_vectors_past_its_cap(monkeypatch):
    monkeypatch.setenv("HRN_CACHE_GB", "0.001")
    store, keys = FeatureStore(), [b"%d" % number for number in range(1000)]
    for start in range(0, 1000, 50):
        store.put(dict.fromkeys(keys[start : start + 50], np.ones(768)))
    assert store.path.stat().st_size < 1.4e6
    assert not store.get(keys[:500]) and len(store.get(keys[-100:])) == 100


def test_runs_can_share_a_store(encoder, photos, extracted):
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda _: embed(encoder, photos), range(3)))
    extracted.clear()
    assert all(torch.equal(one, embed(encoder, photos)) for one in results)
    assert not extracted


def test_a_store_that_cannot_be_written_only_warns(encoder, photos, monkeypatch, caplog):
    Path("file").touch()
    monkeypatch.setenv("HRN_CACHE_DIR", "file/cache")
    assert embed(encoder, photos).isfinite().all()
    assert caplog.text.count("not being cached") == 1


def test_many_features_are_memory_mapped(encoder, photos, monkeypatch):
    in_memory = embed(encoder, photos)
    monkeypatch.setattr(embedding, "_MOST_BYTES_IN_MEMORY", 0)
    assert torch.equal(embed(encoder, photos), in_memory)


def test_an_unreadable_photo_fails_alone(encoder, photos):
    results = list(encoder.stream([photos[0], Photo("missing.jpg"), photos[1]]))
    assert [isinstance(result, HrnError) for result in results] == [False, True, False]


@pytest.mark.parametrize(
    ("averaging", "change"),
    [("flips", ImageOps.mirror), ("turns", lambda picture: picture.rotate(90))],
)
def test_averaging_makes_features_invariant(averaging, change, encoder, picture):
    pair = [Photo(picture(0, (32, 32))), Photo(change(picture(0, (32, 32))))]
    assert not torch.allclose(*embed(encoder, pair), rtol=0.01)
    torch.testing.assert_close(*embed(replace(encoder, views=Views(averaging=averaging)), pair))


def test_a_letterbox_keeps_the_shape_and_pads_with_the_edge():
    picture = Image.new("RGB", (60, 20), "white")
    picture.paste("black", (25, 5, 35, 15))
    dark = preprocessing.View(60, 60, letterbox=True).of(picture)[..., 0] < 128
    assert dark.sum() == dark[25:35, 25:35].sum() == 100


def test_the_subject_is_the_strongest_region_of_attention():
    attention = np.full((16, 16), 0.001, np.float32)
    attention[2:5, 10:13], attention[13, 2] = 0.05, 0.06
    x, y, width, height = 16 * second_look.subject_box(attention, (500, 500))
    assert 8 <= x <= 10 and 13 <= x + width <= 15 and 0 <= y <= 2 and 5 <= y + height <= 7
    assert second_look.within((0.5, 0, 0.5, 0.5), np.array([0.5, 0.5, 0.5, 0.5])) == (
        0.75,
        0.25,
        0.25,
        0.25,
    )


def test_attention_is_that_of_the_last_blocks_class_token(tiny_vit):
    backbone, pixels, seen = pretrained_backbone(tiny_vit, 64), 255 * torch.rand(2, 3, 64, 64), []
    features, attention = backbone.attend(pixels)
    last = backbone.model.blocks[-1].attn
    last.fused_attn = False
    last.attn_drop.register_forward_hook(lambda module, inputs, weights: seen.append(weights))
    torch.testing.assert_close(features, backbone.pool(backbone(pixels)))
    slow = torch.nn.functional.normalize(seen[0][:, :, 0, 1:], p=1, dim=2).mean(dim=1)
    torch.testing.assert_close(attention.flatten(1), slow)
