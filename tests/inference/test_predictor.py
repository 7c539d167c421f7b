import json
import os
import signal
import subprocess
import sys
import weakref
from contextlib import nullcontext
from io import BytesIO
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import hrn
from hrn.encoders.backbone import Backbone
from hrn.encoders.encoder import Schedule
from hrn.inference import predictor
from hrn.inference.answers import Ranking
from hrn.inference.classifier import Classifier
from hrn.taxonomy import ROOT

BOX = ["box_x", "box_y", "box_width", "box_height"]


def read(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False)


@pytest.fixture
def frames(save):
    return [str(save(f"frames/{number:02}.jpg", number)) for number in range(10)]


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(predictor, "ROWS_AT_ONCE", 3)


@pytest.fixture
def classified(monkeypatch):
    """The sizes of the blocks that reach the head."""
    sizes, classify = [], Classifier.classify
    spy = lambda self, features: sizes.append(len(features)) or classify(self, features)  # noqa: E731
    monkeypatch.setattr(Classifier, "classify", spy)
    return sizes


@pytest.mark.parametrize("seed", range(10))
def test_the_runner_up_is_the_likeliest_other_leaf(seed, random_tree):
    tree = random_tree(seed)
    probabilities = np.random.default_rng(seed).random((5, len(tree)))
    ranking = Ranking.of(tree, probabilities, [""] * 5)
    for row, (*path, other), scores in zip(probabilities, *ranking[:2], strict=True):
        assert other == max(set(tree.leaves) - {max(path)}, key=row.__getitem__)
        assert scores[-1] == row[other]
    assert (Ranking.of(tree, probabilities * np.nan, [""] * 5).nodes == ROOT).all()


def test_a_tables_own_columns_follow_the_answers_as_typed(trained, frames):
    Path("t.csv").write_text(
        f"id,File,species,input_species,note\n007,{frames[0]},crow,x,=1+1\nNA,gone.jpg,,y,\n"
    )
    table = trained.predict("t.csv", out="answers.csv")
    own = ["id", "File", "input_input_species", "input_species", "note"]
    assert list(table)[-8:] == ["error", "runner_up", "runner_up_p", *own]
    assert table[own].iloc[0].tolist() == ["007", frames[0], "crow", "x", "=1+1"]
    assert read("answers.csv")[["id", "note"]].to_numpy().tolist() == [["007", "'=1+1"], ["NA", ""]]


def test_a_dataframe_keeps_its_index_and_its_numbers(trained, frames):
    table = trained.predict(pd.DataFrame({"image": frames[:2], "depth": [1.5, 3]}, ["a", "b"]))
    assert table["depth"].to_dict() == {"a": 1.5, "b": 3}


def test_inputs_with_other_columns_share_one_header(trained, frames, small_blocks):
    pd.DataFrame({"image": frames[:2], "site": "marsh"}).to_csv("t.csv", index=False)
    trained.predict(["frames", "t.csv"], out="answers.csv")
    assert read("answers.csv")["site"].tolist() == [""] * 10 + ["marsh"] * 2


def test_bytes_open_files_and_text_lists_are_photos(trained, frames):
    content = Path(frames[0]).read_bytes()
    Path("list.txt").write_text(frames[0] + "\n")
    Path("table.txt").write_text(f"image\tsite\n{frames[0]}\tmarsh\n")
    with Path(frames[0]).open("rb") as file:
        table = trained.predict([content, BytesIO(content), file, "list.txt", "table.txt"])
    assert len(table) == 5 and (table["error"] == "").all() and table["species"].nunique() == 1
    assert len(trained.predict(content)) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_name_that_is_not_utf8_is_written_and_read_again(trained, save, hrn_cli):
    save(os.fsdecode(b"odd/caf\xe9.jpg"), 0)
    result = hrn_cli("predict", "odd", "--model", trained.run.folder, "--json", "--out", "a.csv")
    assert result.exit_code == 0 and json.loads(result.stdout)[0]["error"] == ""
    assert trained.predict("a.csv")["error"].tolist() == [""]


def test_answers_that_were_edited_are_never_replaced(trained, frames, classified):
    trained.predict(frames[0], out="answers.csv")
    read("answers.csv").assign(checked="yes").to_csv("answers.csv", index=False)
    with pytest.raises(hrn.HrnError, match="not as hrn left it"):
        trained.predict(frames, out="answers.csv")
    assert read("answers.csv")["checked"].tolist() == ["yes"] and classified == [1]


def test_each_box_is_a_row_and_goes_back_to_its_detection(trained, frames, hrn_cli):
    boxes = [[0, 0, 0.5, 1], [0.5, 0, 0.5, 1]]
    found = [{"category": "1", "conf": 0.9, "bbox": box} for box in boxes]
    images = [{"file": Path(name).name, "detections": []} for name in frames]
    images[1]["detections"] = found
    document = {"detection_categories": {"1": "animal"}, "images": images}
    Path("md.json").write_text(json.dumps(document))
    table = trained.predict("frames", boxes="md.json")
    assert table["image"].tolist() == [*frames[:2], *frames[1:]]
    assert table[BOX].dropna().to_numpy().tolist() == boxes
    assert table["box_category"][:3].tolist() == ["", "animal", "animal"]
    same = trained.predict(table.loc[[1, 2], ["image", *BOX]])
    np.testing.assert_allclose(same["order_p"], table["order_p"][[1, 2]], atol=1e-4)
    flags = ["--boxes", "md.json", "--format", "megadetector", "--out", "out.json"]
    assert hrn_cli("predict", "frames", "--model", trained.run.folder, *flags).exit_code == 0
    assert len(json.loads(Path("out.json").read_text())["images"][1]["detections"]) == 2


def test_a_table_with_times_and_places_becomes_a_camtrap_package(trained, frames):
    place = {"deploymentID": "a", "latitude": 1, "longitude": 2}
    table = pd.DataFrame({"image": frames, "timestamp": "2024-05-01T10:00:00Z", **place})
    table.to_csv("t.csv", index=False)
    trained.predict("t.csv", out="package", format="camtrap-dp")
    assert len(read("package/observations.csv")) == 10
    person = [{"category": "2", "conf": 0.9, "bbox": [0, 0, 1, 1]}]
    images = [{"file": name, "detections": person} for name in frames]
    document = {"detection_categories": {"2": "person"}, "images": images}
    Path("md.json").write_text(json.dumps(document))
    trained.predict("t.csv", out="package", format="camtrap-dp", boxes="md.json")
    assert set(read("package/observations.csv")["observationType"]) == {"human"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"per": "burst"}, "Choose from: photo, observation"),
        ({"format": "coco", "out": "a.json"}, "Choose from: csv"),
        ({"format": "megadetector"}, "Name it with --out"),
        ({"format": "megadetector", "out": "a.json", "per": "observation"}, "Leave out --per"),
        ({"format": "camtrap-dp", "out": "package"}, "timestamp"),
        ({"out": "a.json"}, "--format"),
        ({"only": "nowhere.txt"}, "no file"),
        ({"accuracy": 95}, "between 0 and 1"),
    ],
)
def test_a_mistake_is_refused_before_the_work(options, message, trained, frames, classified):
    with pytest.raises(hrn.HrnError, match=message):
        trained.predict("frames", **options)
    assert not classified


def interrupt(classifier, after, **options):
    blocks = iter(range(after - 1))

    def stop(table):
        if next(blocks, None) is None:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        classifier.write("frames", out="answers.csv", each=stop, **options)


def test_only_what_is_missing_or_changed_is_answered_again(
    trained, frames, save, small_blocks, classified
):
    interrupt(trained, after=3)
    save(frames[7], 99)
    classified.clear()
    resumed = trained.predict("frames", 0.8, out="answers.csv")
    assert classified == [3, 1]
    pd.testing.assert_frame_equal(resumed, trained.predict("frames", 0.8))


def test_progress_is_not_taken_from_another_list_or_a_damaged_file(
    trained, frames, small_blocks, classified
):
    interrupt(trained, after=2, only=["Flyer"])
    trained.predict("frames", out="answers.csv")
    interrupt(trained, after=2)
    Path(".answers.csv.hrn-progress").write_bytes(b"damaged" * 999)
    trained.predict("frames", out="answers.csv")
    assert classified == [3, 3, 3, 3, 3, 1] * 2


def test_after_kill_9_the_job_goes_on_and_leaves_nothing_behind(
    trained, frames, small_blocks, classified, monkeypatch
):
    monkeypatch.setenv("HRN_CACHE_GB", "0")
    script = f"""
import os, hrn, hrn.inference.predictor
hrn.inference.predictor.ROWS_AT_ONCE = 3
die = lambda table: table["image"][0].endswith("03.jpg") and os.kill(os.getpid(), 9)
hrn.load({str(trained.run.folder)!r}, "cpu").write("frames", out="out/answers.csv", each=die)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    trained.predict("frames", out="out/answers.csv")
    assert classified == [3, 1] and read("out/answers.csv")["image"].tolist() == frames
    assert sorted(os.listdir("out")) == [".answers.csv.sha256", "answers.csv"]  # noqa: PTH208


def test_photos_are_let_go_as_they_are_answered(trained, picture, monkeypatch):
    monkeypatch.setattr(predictor, "ROWS_AT_ONCE", 50)
    monkeypatch.setattr(Backbone, "scheduled", lambda self: nullcontext(Schedule(10, 1)))
    made, alive = [], []

    def photos():
        for _ in range(500):
            made.append(weakref.ref(photo := picture(0)))
            yield photo

    count = lambda table: alive.append(sum(photo() is not None for photo in made))  # noqa: E731
    trained.write(photos(), out="answers.csv", each=count)
    assert len(read("answers.csv")) == 500 and max(alive) <= 200


def test_embeddings_are_the_encoders_features(trained, frames, hrn_cli):
    pd.DataFrame({"image": [*frames[:2], "gone.jpg"], "id": "007"}).to_csv("t.csv", index=False)
    result = hrn_cli("embed", "t.csv", "--model", trained.run.folder, "--out", "f.parquet")
    assert result.exit_code == 1 and "1 of 3 photos" in result.stderr
    table = pd.read_parquet("f.parquet")
    assert list(table) == ["image", "embedding", "error", "id"] and table["id"][0] == "007"
    assert table["embedding"][2] is None and "no such file" in table["error"][2]
    found = trained.classify(np.stack(table["embedding"][:2]))[0]
    np.testing.assert_allclose(found, trained.probabilities(frames[:2]), atol=1e-5)


def test_a_backbone_embeds_without_a_model(tiny_resnet, trained, frames):
    table = hrn.embed("frames", backbone=tiny_resnet, image_size=64)
    assert np.stack(table["embedding"]).shape == (10, trained.encoder.width)
    Path("mine.parquet").write_text("mine")
    with pytest.raises(hrn.HrnError, match="not as hrn left it"):
        hrn.embed("frames", "mine.parquet", model=trained.run.folder)


def test_two_processes_share_the_photos_and_write_them_once(trained, frames, small_blocks):
    Path("job.py").write_text(f"""
import json, hrn, hrn.inference.predictor
from hrn import distributed
hrn.inference.predictor.ROWS_AT_ONCE = 2
classifier, seen = hrn.load({str(trained.run.folder)!r}, "cpu"), []
classify = classifier.classify
classifier.classify = lambda features: seen.append(len(features)) or classify(features)
photos = {frames[:9]!r}
rows = len(classifier.predict(photos, out="answers.csv"))
hrn.embed(photos, "f.parquet", model=classifier.run.folder, device="cpu")
json.dump([rows, sum(seen)], open(f"{{distributed.rank()}}.json", "w"))
""")
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *loopback]
    subprocess.run([*torchrun, "job.py"], check=True, timeout=300)
    assert [json.loads(Path(f"{rank}.json").read_text()) for rank in (0, 1)] == [[9, 4], [9, 5]]
    alone, shared = trained.predict(frames[:9]), pd.read_csv("answers.csv")
    assert shared["image"].tolist() == pd.read_parquet("f.parquet")["image"].tolist() == frames[:9]
    np.testing.assert_allclose(shared["order_p"], alone["order_p"], atol=1e-4)
