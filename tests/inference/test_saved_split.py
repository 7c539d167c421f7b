import os
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image

import hrn
from hrn.data.read import read_collection
from hrn.data.sheets.reading import read_sheet
from hrn.errors import HrnError
from hrn.files import write_json
from hrn.inference.saved_split import photos_to_score, record_split
from hrn.runs import Run

BOX = {"box_x": 0.25, "box_y": 0, "box_width": 0.5, "box_height": 1}


@pytest.fixture
def data(save):
    images = [str(save(f"{at}.png", at)) for at in range(40)]
    return pd.DataFrame({"image": images, "label": ["a", "b"] * 20})


def scorer(data):
    """Record a run that learned the first 30 photos. Returns what `evaluate` would score."""
    collection = read_collection(data=data.assign(split=["train"] * 30 + ["test"] * 10))
    run = Run.create("run", "")
    record_split(collection, run)
    write_json(run.config, {})
    write_json(run.metrics, {"data": "photos"})
    return lambda other=None: photos_to_score(collection.tree, run, None, other, None)[0]


@pytest.mark.parametrize("renamed", [False, True])
def test_learned_photos_that_were_saved_again_are_not_scored(renamed, data, caplog):
    scored = scorer(data)
    copies = [f"{'copy' * renamed}{at}.jpg" for at in range(40)]
    for image, copy in zip(data["image"], copies, strict=True):
        Image.open(image).resize((72, 48)).save(copy, quality=80)
        Path(image).unlink()
    assert scored(data.assign(image=copies)).table["image"].tolist() == copies[30:]
    assert "30 photos are not scored" in caplog.text


def test_other_photos_of_the_same_names_are_scored(data, save, caplog):
    scored = scorer(data)
    others = [str(save(f"new/{at}.png", 100 + at)) for at in range(40)]
    assert len(scored(data.assign(image=others))) == 40
    assert not caplog.messages


@pytest.mark.parametrize(("learned", "asked"), [({}, BOX), (BOX, {}), (BOX, BOX | {"box_x": 0})])
def test_a_learned_frame_is_not_scored_under_another_box(learned, asked, data):
    scored = scorer(data.assign(**learned))
    assert scored(data.assign(**asked)).table["row"].tolist() == list(range(30, 40))


def test_test_photos_that_were_replaced_are_not_scored(data, save, picture, caplog):
    scored = scorer(data)
    shutil.copy("0.png", "30.png")
    save("31.png", picture(31, (96, 64)))
    assert [Path(photo.name).stem for photo in scored().photos] == list(map(str, range(31, 40)))
    assert "1 test photos have changed" in caplog.text
    for image in data["image"][31:]:
        shutil.copy("1.png", image)
    with pytest.raises(HrnError, match="Every test photo"):
        scored()


def test_the_saved_split_keeps_observations(data):
    assert scorer(data.assign(observation=data.index // 5))().table["observation"].nunique() == 2


def test_a_model_without_its_run_says_that_it_cannot_tell(data, caplog):
    photos_to_score(read_collection(data=data).tree, None, None, data, None)
    assert "cannot tell" in caplog.text


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_file_names_that_are_not_utf8(quick, save):
    folder = Path(os.fsdecode(b"caf\xe9"))
    for at in range(16):
        save(folder / ("test" if at > 11 else "train") / f"{folder}{at % 2}/{folder}{at}.png", at)
    model = hrn.train(**quick | {"data": folder}, out="run")
    assert hrn.load("run").evaluate()["levels"] == model.evaluate(folder)["levels"]
    model.predict(folder, out="answers.csv")
    answers = read_sheet(Path("answers.csv"))
    assert set(answers["error"]) == {""}
    assert len(read_collection(data=answers[["image"]].assign(label=list("ab") * 8))) == 16
