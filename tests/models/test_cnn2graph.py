import shutil
from dataclasses import replace
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.nn import functional as F

import hrn
from hrn.config import Config
from hrn.models.method import NO_PHOTO
from hrn.models.methods import method_named
from hrn.models.pseudo_labels import PseudoLabels
from hrn.taxonomy import ROOT, Taxonomy

TREE = Taxonomy("fs", ["ab", "ac", "de", "df"])
B, C, E, _ = TREE.leaves
LABELS = torch.tensor([B, B, B, C, E, E, TREE.find("d"), ROOT])
FEATURES = torch.randn(len(LABELS), 8, generator=torch.Generator().manual_seed(0))

both = pytest.mark.parametrize("name", ["cnn2transformer", "cnn2gnn"])


def prepared(name, **settings):
    """A head with two anchors a leaf where there are photos, and weights far from their start."""
    torch.manual_seed(0)
    head = method_named(name)(TREE, 8, Config(method=name, anchors=2, proxies=3, **settings))
    with torch.no_grad():
        head.prepare(FEATURES.__getitem__, PseudoLabels.as_given(LABELS))
        for values in head.parameters():
            values += torch.randn_like(values)
    return head.eval()


def slow_message(head, photo, vectors, number):
    attend, parts = head.attend, []
    for part in torch.arange(8).chunk(4):
        query = attend.query(photo[None])[0, part]
        if head.config.method == "cnn2transformer":
            values = attend.values[number](vectors)[:, part]
            logits = attend.keys[number](vectors)[:, part] @ query
        else:
            values = attend.value(vectors)[:, part]
            logits = F.leaky_relu(values - query, 0.2) @ attend.direction.flatten()[part]
        parts.append((logits / len(part) ** 0.5).softmax(dim=0) @ values)
    return torch.cat(parts)


@both
@pytest.mark.parametrize("aggregator", ["concat", "max"])
@pytest.mark.parametrize("self_loop", [True, False])
def test_logits_are_those_of_one_photo_and_one_head_at_a_time(name, aggregator, self_loop):
    head = prepared(name, aggregator=aggregator, self_loop=self_loop)
    sets = head.anchor_features[head.anchor_photos != NO_PHOTO], head.proxies
    for photo, outputs in zip(FEATURES, head(FEATURES), strict=True):
        parts = [slow_message(head, photo, vectors, at) for at, vectors in enumerate(sets)]
        if self_loop:
            parts = [head.own_message(photo[None])[0], *(0.1 * part for part in parts)]
        if aggregator == "max":
            joined = torch.stack(parts).amax(dim=0)
        elif name == "cnn2gnn":
            joined = sum(parts)
        else:
            joined = torch.cat(parts) @ torch.cat([block(torch.eye(8)) for block in head.blocks])
        torch.testing.assert_close(outputs[:4], head.classifier(joined), atol=1e-4, rtol=1e-4)


@both
def test_anchors_are_leaf_labelled_photos_and_each_set_gets_all_the_weight(name):
    head = prepared(name)
    vectors, leaves, photos = head.references()
    is_anchor, weights = photos != NO_PHOTO, head.attention(FEATURES)
    assert leaves[is_anchor].tolist() == LABELS[photos[is_anchor]].tolist() == [B, B, C, E, E]
    assert len(photos[is_anchor].unique()) == 5 and (~is_anchor).sum() == 12
    torch.testing.assert_close(vectors[is_anchor], FEATURES[photos[is_anchor]])
    for mask in (is_anchor, ~is_anchor):
        torch.testing.assert_close(weights[:, mask].sum(dim=1), torch.ones(len(FEATURES)))


@both
def test_reordering_anchors_reorders_their_weights_and_keeps_the_logits(name):
    head = prepared(name)
    outputs, weights = head(FEATURES), head.attention(FEATURES)
    head.anchor_features = head.anchor_features.flip(0)
    head.anchor_photos = head.anchor_photos.flip(0)
    torch.testing.assert_close(head(FEATURES), outputs)
    torch.testing.assert_close(head.attention(FEATURES)[:, :5], weights[:, :5].flip(1))


@both
@pytest.mark.parametrize(("backbone_rate", "count"), [(0.0, 5), (1e-5, 2)])
def test_companions_stand_in_for_their_anchors_and_get_gradients(name, backbone_rate, count):
    head = prepared(name, batch_size=2, backbone_rate=backbone_rate)
    stored = head.loss(head(FEATURES), LABELS)
    rows = torch.cat([torch.arange(len(LABELS)), head.anchor_rows()])
    batch = FEATURES[rows].requires_grad_()
    loss = head.train().loss(head(batch), LABELS[rows])
    loss.backward()
    assert len(rows) == len(LABELS) + count
    torch.testing.assert_close(loss, stored)
    assert batch.grad[-count:].any(dim=1).all()
    assert all(values.grad.any() for values in head.parameters())


@both
def test_a_step_reads_no_value_so_a_cuda_graph_can_hold_it(name):
    head = prepared(name, label_smoothing=0.1).train()
    rows = len(LABELS) + len(head.anchor_rows())
    with torch.device("meta"):
        loss = head.to("meta").loss(head(torch.empty(rows, 8)), torch.zeros(rows).long())
    loss.backward()
    assert head.proxy_directions.grad.is_meta


def test_impossible_settings_are_refused():
    head = method_named("cnn2gnn")
    with pytest.raises(hrn.HrnError, match="Use --recipe frozen"):
        head(TREE, 8, Config(recipe="paper", backbone="resnet50", backbone_rate=1e-4))
    many = Taxonomy("s", [[str(number)] for number in range(200)])
    with pytest.raises(hrn.HrnError, match="too many triplets"):
        head(many, 8, replace(Config(), proxies=100))


@pytest.fixture(scope="module")
def tuned(quick, tmp_path_factory):
    """A fine-tuned run, moved away from photos that carried metadata and are now gone."""
    folder = tmp_path_factory.mktemp("tuned")
    table = Path(shutil.copytree(quick["data"].parent, folder / "data")) / quick["data"].name
    for path in (folder / "data" / "photos").iterdir():
        with Image.open(path) as photo:
            exif = Image.Exif()
            exif[315] = "a secret"
            photo.copy().save(path, exif=exif, comment="a secret")
    settings = quick | {"data": table, "recipe": "finetune", "epochs": 1, "relabel": 0.25}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HRN_CACHE_DIR", str(folder / "cache"))
        hrn.train(**settings, method="cnn2transformer", out=folder / "run")
    shutil.rmtree(folder / "data")
    return Path(shutil.move(folder / "run", folder / "moved"))


def test_a_moved_run_shows_the_attended_photos(tuned, creatures, hrn_cli):
    classifier, photos = hrn.load(tuned, "cpu"), creatures.parent / "photos"
    explanation = classifier.explain(photos / "0000.jpg")
    attended, table = explanation.attended, pd.read_csv(creatures)
    species = dict(
        zip(table["image"].map(lambda name: Path(name).name), table["species"], strict=True)
    )
    assert attended["weight"].is_monotonic_decreasing and 0 < attended["weight"].sum() <= 1
    assert attended["image"].map(species).tolist() == attended["node"].tolist()
    for name, thumbnail in attended[["image", "thumbnail"]].to_numpy():
        with Image.open(photos / name) as photo:
            assert np.abs(np.asarray(thumbnail.resize(photo.size), float) - photo).mean() < 5
    printed = hrn_cli("explain", photos / "0000.jpg", "--model", tuned, "--out", "why.png").stdout
    assert all(name in printed for name in attended["image"])
    assert "What the model attends to" in (tuned / "report.html").read_text()


def test_only_the_thumbnails_file_holds_photos_and_they_have_no_metadata(tuned):
    with ZipFile(tuned / "anchors.zip") as archive:
        pictures = [archive.read(name) for name in archive.namelist() if name.endswith(".jpg")]
    assert len(pictures) == 12 and not any(b"a secret" in picture for picture in pictures)
    assert b"JFIF" not in (tuned / "model.safetensors").read_bytes()


@pytest.mark.parametrize("fault", ["missing", "damaged", "another model's"])
def test_explaining_goes_on_without_thumbnails(tuned, creatures, fault):
    shutil.copytree(tuned, "run")
    classifier, file = hrn.load("run", "cpu"), Path("run/anchors.zip")
    if fault == "missing":
        file.unlink()
    elif fault == "damaged":
        file.write_bytes(file.read_bytes()[:1000])
    else:
        classifier.model.head.method.anchor_features[0] += 1
    attended = classifier.explain(creatures.parent / "photos" / "0000.jpg").attended
    assert attended["thumbnail"].isna().all() and (attended["weight"] > 0).all()


def test_other_methods_have_no_attended_photos(trained, creatures):
    assert trained.explain(creatures.parent / "photos" / "0000.jpg").attended is None
    assert not (trained.run.folder / "anchors.zip").exists()


@both
def test_onnx_agrees_at_another_batch_size(name):
    head = prepared(name)
    torch.onnx.export(head, (FEATURES[:2],), "head.onnx", dynamic_shapes=({0: "batch"},))
    (outputs,) = onnxruntime.InferenceSession("head.onnx").run(None, {"features": FEATURES.numpy()})
    np.testing.assert_allclose(outputs, head(FEATURES).detach(), atol=1e-4)
