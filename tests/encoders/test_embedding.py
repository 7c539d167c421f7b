import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from hrn.files import cache_dir
from hrn.images.finding import find_photos
from hrn.inference import embedding
from hrn.inference.embedding import embed


@pytest.fixture
def photos(creatures):
    return list(find_photos(creatures.parent / "photos"))[::6]


@pytest.fixture
def embedded(monkeypatch):
    """The photos that have gone through the network."""
    seen, features_of = [], embedding.features_of

    def counting(network, photos):
        return features_of(network, (seen.append(photo) or photo for photo in photos))

    monkeypatch.setattr(embedding, "features_of", counting)
    monkeypatch.setattr(embedding, "_SHARD", 8)
    return seen


def test_a_photo_is_embedded_once_whatever_its_company(trained, photos, embedded):
    network = trained.model.network
    first = embed(network, photos + photos[:2], cached=True)
    again = embed(network, photos[::-1], cached=True)
    assert len(embedded) == len(photos)
    assert torch.equal(again.flip(0), first[:-2]) and torch.equal(first[-2:], first[:2])
    torch.testing.assert_close(embed(network, photos, cached=False), first[:-2])


def test_a_changed_or_degraded_photo_is_embedded_again(trained, photos):
    copy = replace(photos[0], source=shutil.copy(photos[0].source, "a.jpg"))
    sharp, blurred = embed(trained.model.network, [copy, replace(copy, degraded=True)], True)
    shutil.copy(photos[9].source, "a.jpg")
    (changed,) = embed(trained.model.network, [copy], cached=True)
    assert not torch.equal(sharp, blurred) and not torch.equal(sharp, changed)


@pytest.mark.parametrize("damage", [lambda b: b[:-7], lambda b: b[:-9] + bytes(9), lambda b: b""])
def test_only_a_damaged_shard_is_computed_again(damage, trained, photos, embedded):
    whole = embed(trained.model.network, photos, cached=True)
    shard = next(cache_dir().rglob("*.shard"))
    shard.write_bytes(damage(shard.read_bytes()))
    assert torch.equal(embed(trained.model.network, photos, cached=True), whole)
    assert len(embedded) == len(photos) + 8


def test_runs_can_share_a_cache(trained, photos, embedded):
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda _: embed(trained.model.network, photos, True), range(3)))
    embedded.clear()
    assert all(torch.equal(one, embed(trained.model.network, photos, True)) for one in results)
    assert not embedded


def test_a_cache_that_cannot_be_written_only_warns(trained, photos, monkeypatch, caplog):
    Path("file").touch()
    monkeypatch.setenv("HRN_CACHE_DIR", "file/cache")
    assert embed(trained.model.network, photos, cached=True).isfinite().all()
    assert "not being cached" in caplog.text


def test_many_features_are_memory_mapped(trained, photos, monkeypatch):
    in_memory = embed(trained.model.network, photos, cached=True)
    monkeypatch.setattr(embedding, "_MOST_BYTES_IN_MEMORY", 0)
    assert torch.equal(embed(trained.model.network, photos, cached=True), in_memory)
