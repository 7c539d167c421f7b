import errno
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import hrn
from hrn.images.photo import Photo

FIRST = "Flyer > Spotted flyer > Amber spotted flyer"
SECOND = "Flyer > Spotted flyer > Azure spotted flyer"


@pytest.fixture(scope="module")
def old(quick, creatures, tmp_path_factory):
    """A run that lacks one family, with the table of all photos and five of each missing leaf."""
    folder, table = tmp_path_factory.mktemp("extend"), pd.read_csv(creatures)
    table["image"] = [str(creatures.parent / image) for image in table["image"]]
    known = table[table["family"] != "Spotted flyer"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HRN_CACHE_DIR", str(folder / "cache"))
        hrn.train(**quick | {"data": known}, out=folder / "run")
    train = table[table["split"] == "train"]
    shots = {
        leaf: list(train.loc[train["species"] == leaf.split(" > ")[-1], "image"][:5])
        for leaf in (FIRST, SECOND)
    }
    return SimpleNamespace(run=folder / "run", table=table, known=known, shots=shots)


@pytest.fixture(scope="module")
def both(old, tiny_vit, tiny_clip, tmp_path_factory):
    """The same on an encoder such as `auto` chooses: two backbones, and a second look."""
    folder = tmp_path_factory.mktemp("both")
    encoder = {"backbone": f"{tiny_vit}+{tiny_clip}", "image_size": 64, "second_look": True}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HRN_CACHE_DIR", str(folder / "cache"))
        patch.setattr("hrn.encoders.pretrained._FURTHER_SIZE", 32)
        return hrn.train(old.known, **encoder, device="cpu", epochs=2, out=folder / "run")


@pytest.fixture
def attributes(old):
    species = old.table["species"].drop_duplicates()
    species.str.lower().str.get_dummies(" ").set_index(species).to_csv("attributes.csv")
    return "attributes.csv"


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_an_extended_model_is_an_ordinary_one(hrn_cli, old):
    before = contents(old.run)
    first = hrn_cli("extend", "--model", old.run, "--leaf", FIRST, *old.shots[FIRST])
    assert "11 leaves" in first.stdout
    assert "is a new family" in first.stderr
    second = hrn_cli("extend", "--leaf", SECOND, *old.shots[SECOND])
    assert "12 leaves" in second.stdout
    assert contents(old.run) == before

    model = hrn.load()
    for leaf, shots in old.shots.items():
        table = model.probabilities(shots)
        assert (table.iloc[:, model.tree.leaves].idxmax(axis=1) == leaf).mean() >= 0.8
        children = table[[FIRST, SECOND]].sum(axis=1)
        assert (children <= table["Flyer > Spotted flyer"] + 1e-5).all()
    assert list(model.explain(old.shots[FIRST][0], FIRST).table["path"])[-1] == FIRST
    own = json.loads(hrn_cli("evaluate", "--json").stdout)
    assert own["photos"] == hrn.load(old.run).metrics["photos"]
    assert own["levels"][-1]["oa"] > hrn.load(old.run).metrics["levels"][-1]["oa"] - 0.15
    assert model.evaluate(old.table.drop(columns="split"))["photos"] == 40 + 24 - 10


def test_a_model_file_and_pictures_in_memory_are_enough(old):
    shutil.copy(old.run / "model.safetensors", "birds.safetensors")
    pictures = [Image.open(path) for path in old.shots[FIRST]]
    model = hrn.extend(pictures, leaf=FIRST, model="birds.safetensors", out="new")
    again = hrn.load("new").probabilities(pictures)
    np.testing.assert_allclose(model.probabilities(pictures), again, atol=1e-6)


def test_a_test_photo_that_is_learned_from_is_no_longer_scored(old):
    photo = old.known.loc[old.known["split"] == "test", "image"].iloc[0]
    assert hrn.extend(photo, leaf=FIRST, model=old.run).evaluate()["photos"] == 39


def test_a_full_disk_leaves_nothing_in_the_way(old, monkeypatch):
    write = Path.write_bytes

    def filling_up(path, content):
        write(path, content[:100])
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"model\.safetensors"):
        patch.setattr(Path, "write_bytes", filling_up)
        hrn.extend(old.shots[FIRST], leaf=FIRST, model=old.run, out="new")
    assert not contents(Path("new"))
    assert hrn.extend(old.shots[FIRST], leaf=FIRST, model=old.run, out="new").run.is_finished


def test_boxes_are_what_is_learned_and_recorded(old):
    frame, boxes = old.shots[FIRST][0], [[0, 0, 0.5, 1], [0.5, 0, 0.5, 1]]
    found = [{"category": "1", "conf": 0.9, "bbox": box} for box in boxes]
    content = {"images": [{"file": frame, "detections": found}]}
    Path("boxes.json").write_text(json.dumps(content | {"detection_categories": {"1": "animal"}}))
    model = hrn.extend(frame, leaf=FIRST, model=old.run, boxes="boxes.json")
    assert (model.model.exemplars.nodes == model.tree.find(FIRST)).sum() == 2
    assert list(pd.read_csv(model.run.split)["box_x"].dropna()) == [0, 0.5]


def test_attended_photos_are_still_shown_under_their_own_names(old, quick):
    model = hrn.train(**quick | {"data": old.known}, method="cnn2transformer", epochs=2)
    for leaf, shots in old.shots.items():
        model = hrn.extend(shots, leaf=leaf, model=model)
    species = {Path(row.image).name: row.species for row in old.table.itertuples()}
    attended = hrn.load().explain(old.shots[FIRST][0]).attended
    assert FIRST in list(attended["path"])
    assert list(attended["image"].map(species)) == list(attended["node"])


@pytest.mark.parametrize("method", ["gnn", "egnn"])
def test_a_few_shot_network_teaches(method, old, quick):
    settings = {name: quick[name] for name in ("backbone", "image_size", "device")}
    short = {"method": method, "ways": 2, "steps": 1, "episodes": 2, "layers": 1}
    hrn.fewshot(old.known, **settings, **short)
    plain, taught = (
        hrn.extend(old.shots[FIRST], leaf=FIRST, model=old.run, method=name).model.calibration
        for name in (None, method)
    )
    assert 0.9 < (plain.prototypes * taught.prototypes).sum(dim=1).min() < 1 - 1e-5


def test_a_teacher_takes_its_own_backbone_from_among_several_at_any_size(old, both, tiny_vit):
    settings = {"backbone": tiny_vit, "image_size": 32, "device": "cpu", "out": "teacher"}
    hrn.fewshot(old.known, method="prototype", ways=2, queries=2, episodes=2, **settings)
    before = torch.get_rng_state()
    assert hrn.extend(old.shots[FIRST], leaf=FIRST, model=both, method="teacher").run.is_finished
    assert torch.equal(torch.get_rng_state(), before)


def test_a_teacher_of_other_features_is_refused(old, tiny_vit):
    settings = {"backbone": tiny_vit, "image_size": 32, "device": "cpu", "out": "teacher"}
    hrn.fewshot(old.known, method="prototype", ways=2, episodes=2, **settings)
    with pytest.raises(hrn.HrnError, match="other features"):
        hrn.extend(old.shots[FIRST], leaf=FIRST, model=old.run, method="teacher")


def test_attributes_add_a_leaf_without_photos_and_then_with_one(hrn_cli, old, attributes):
    flags = "--attributes", attributes, "--leaf"
    assert not hrn_cli("extend", "--model", old.run, "--method=ridge", *flags, FIRST).exit_code
    assert not hrn_cli("extend", *flags, SECOND, old.shots[SECOND][0]).exit_code
    model = hrn.load()
    for leaf, shots in old.shots.items():
        assert (model.probabilities(shots)[[FIRST, SECOND]].idxmax(axis=1) == leaf).mean() >= 0.8


@pytest.mark.parametrize(
    ("leaf", "more", "message"),
    [
        (FIRST, [], "Give a few photos"),
        (FIRST, ["--method=gnn"], "needs photos"),
        (FIRST, ["missing.jpg"], "no such file"),
        ("Amber spotted flyer", ["photo.jpg"], "whole path"),
        ("a > b > c > d", ["photo.jpg"], "order > family > species"),
        ("Flyer >  > c", ["photo.jpg"], "empty name"),
        ("flyer > striped flyer > amber striped flyer", ["photo.jpg"], "already knows"),
        (FIRST, ["photo.jpg", "--method=prototyp"], "Did you mean 'prototype'"),
        (FIRST, ["photo.jpg", "--method=egnn"], "no egnn network"),
        (FIRST, ["photo.jpg", "--method=ridge"], "--attributes"),
        (FIRST, ["photo.jpg", "--out=."], "already exists"),
        (FIRST, ["--attributes=attributes.csv", "--method=gnn"], "does not read"),
        ("Flyer > Spotted flyer > Dodo", ["--attributes=attributes.csv"], "no row for 'Dodo'"),
    ],
)
def test_a_mistake_is_one_message_and_leaves_no_run(hrn_cli, old, attributes, leaf, more, message):
    shutil.copy(old.shots[FIRST][0], "photo.jpg")
    result = hrn_cli("extend", "--model", old.run, "--leaf", leaf, *more)
    assert result.exit_code == 1
    assert message in result.stderr
    assert not Path("runs").exists()


@pytest.mark.parametrize("has_tower", [True, False])
def test_a_name_alone_adds_a_leaf(has_tower, old, both, quick, tiny_clip, monkeypatch):
    monkeypatch.setattr("hrn.encoders.pretrained.SIGLIP", tiny_clip)
    monkeypatch.setattr("hrn.encoders.pretrained._FURTHER_SIZE", 32)
    if not has_tower:
        for module in ("models.head", "fitting.whitening", "labelling.extend.by_name"):
            monkeypatch.setattr(f"hrn.{module}.NECK_WIDTH", 32)
    before = both if has_tower else hrn.train(**quick | {"data": old.known})
    hrn.extend(leaf=FIRST, model=before, out="named")
    grown, photo = hrn.load("named"), old.shots[FIRST][0]
    assert len(grown.encoder.backbones) == 2
    # The tiny tower's texts mean nothing, so put the name at one photo, and then opposite to it.
    calibration = grown.model.calibration
    seen = (
        torch.from_numpy(grown.encoder.encode(Photo(photo)).features) @ calibration.name_projection
    )
    calibration.name_texts[0] = seen / seen.norm()
    assert grown.probabilities(photo)[FIRST].item() > 0.9
    calibration.name_texts[0] *= -1
    assert grown.probabilities(photo)[FIRST].item() < 0.05
    known = list(old.known["image"][:20])
    same = grown.predict(known)["species"] == before.predict(known)["species"]
    assert same.mean() >= 0.9
