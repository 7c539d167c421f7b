"""The run folder, and what becomes of it when things go wrong."""

import errno
import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import hrn
from hrn.runs import Run
from hrn.training import checkpoint, run, saving

FILES = {"config.json", "metrics.json", "model.safetensors", "predictions.csv", "report.html"}


@pytest.fixture
def table(creatures):
    frame = pd.read_csv(creatures)
    return frame.assign(image=[str(creatures.parent / image) for image in frame["image"]])


def failing(error):
    def fail(*arguments, **keywords):
        raise error

    return fail


def test_a_finished_run_holds_its_files_and_no_others(trained):
    assert {path.name for path in trained.run.folder.iterdir()} == FILES | {
        "split.csv",
        "train.log",
    }
    assert [level["count"] for level in trained.metrics["levels"]] == [48] * 3
    assert trained.metrics["levels"][-1]["oa"] > 0.3
    assert len(pd.read_csv(trained.run.predictions)) == 48


def test_the_test_split_has_no_say_in_the_model(quick, table):
    changed, test = table.copy(), table["split"] == "test"
    changed.loc[test, "order":"species"] = table.loc[test, "order":"species"].to_numpy()[::-1]
    models = [
        hrn.train(**quick | {"data": data}).model for data in (table, changed.drop(index=[2, 5]))
    ]
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=0)
    assert torch.equal(*(model.calibration.held_out_scores for model in models))


def test_hidden_labels_have_no_say_in_the_model(quick, table):
    from hrn.data.read import read_collection
    from hrn.data.relabel import relabel

    coarse = relabel(read_collection(data=table), 0.5, seed=0)
    blanked = table.assign(species=table["species"].where(coarse.tree.at_leaf(coarse.nodes), ""))
    hidden = hrn.train(**quick | {"data": table}, relabel=0.5)
    assert hrn.train(**quick | {"data": blanked}).metrics == hidden.metrics


@pytest.mark.parametrize("recipe", ["frozen", "finetune", "paper"])
def test_awkward_collections_train(recipe, quick, table):
    """A lone photo, a family without species, no label, coarse truth, and a last batch of one."""
    table = table[(table["species"] != "Amber striped flyer") | (table.index % 12 == 0)].copy()
    table.loc[table["family"] == "Spotted crawler", "species"] = ""
    table.loc[[0, 2], ["order", "family", "species"]] = ""
    table.loc[[1, 5], "species"] = ""
    size = (table["split"] == "train").sum() - 2
    classifier = hrn.train(**quick | {"data": table, "recipe": recipe}, epochs=1, batch_size=size)
    assert [level["count"] for level in classifier.metrics["levels"]] == [43, 43, 34]
    assert classifier.probabilities(table[:9]).notna().all(axis=None)
    assert classifier.evaluate() == classifier.metrics | {"unknown": 0}


@pytest.mark.parametrize("depth", [1, 8])
def test_any_depth_trains(depth, quick, table):
    levels = {
        f"rank{level}": table["species" if level == depth - 1 else "order"]
        for level in range(depth)
    }
    data = pd.DataFrame({"image": table["image"], "split": table["split"], **levels})
    classifier = hrn.train(**quick | {"data": data}, levels=list(levels), relabel=0.5)
    assert (
        len(classifier.metrics["levels"])
        == len(classifier.explain(table["image"][0]).maps)
        == depth
    )


def test_pictures_in_memory_and_no_test_split(quick, table):
    pictures = [np.asarray(Image.open(path)) for path in table["image"]]
    classifier = hrn.train(**quick | {"data": table.assign(image=pictures)}, test_fraction=0)
    assert classifier.metrics["photos"] == 0 and classifier.metrics["auprc"] is None
    with pytest.raises(hrn.HrnError, match="held out no photos"):
        classifier.evaluate()


def test_a_val_split_calibrates_a_paper_run(quick, table):
    table.loc[(table["split"] == "train") & (table.index % 3 == 0), "split"] = "val"
    classifier = hrn.train(**quick | {"data": table, "recipe": "paper"}, epochs=1)
    assert len(classifier.model.calibration.held_out_scores) == (table["split"] == "val").sum()


def test_an_existing_folder_is_never_overwritten(quick, trained):
    before = trained.run.model.read_bytes()
    with pytest.raises(hrn.HrnError, match="already exists"):
        hrn.train(**quick, out=trained.run.folder)
    assert hrn.train(out=trained.run.folder, resume=True).metrics == trained.metrics
    assert trained.run.model.read_bytes() == before


def test_resuming_leaves_a_folder_of_other_things_alone(quick):
    Path("mine").mkdir()
    Path("mine/config.json").write_text('{"seed": 3}')
    with pytest.raises(hrn.HrnError, match="already exists"):
        hrn.train(**quick, out="mine", resume=True)
    assert [path.name for path in Path("mine").iterdir()] == ["config.json"]


KILLED = """
import json, os, signal, sys
import hrn
from hrn.training.checkpoint import Checkpoint

save = Checkpoint.save
def save_then_die(self, state):
    save(self, state)
    if len(state.get("history", [])) == 3:
        os.kill(os.getpid(), signal.SIGKILL)
Checkpoint.save, Checkpoint.is_due = save_then_die, lambda self: True
hrn.train(**json.loads(sys.argv[1]))
"""


def test_a_killed_run_resumes_to_the_same_model(quick):
    settings = quick | {
        "data": str(quick["data"]),
        "recipe": "finetune",
        "epochs": 5,
        "relabel": 0.5,
    }
    killed = subprocess.run([sys.executable, "-c", KILLED, json.dumps(settings)])
    assert killed.returncode == -signal.SIGKILL
    with pytest.raises(hrn.HrnError, match="no finished run"):
        hrn.load()
    resumed, unbroken = hrn.train(resume=True), hrn.train(**settings)
    assert resumed.metrics == unbroken.metrics
    torch.testing.assert_close(
        resumed.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0
    )
    assert resumed.run.log.read_text().count("Epoch 2/5") == 1


@pytest.mark.parametrize("recipe", ["frozen", "paper"])
def test_a_full_disk_leaves_a_run_that_resumes(recipe, quick, monkeypatch):
    settings = quick | {"recipe": recipe, "epochs": 2}
    monkeypatch.setattr(checkpoint.Checkpoint, "is_due", lambda self: True)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space") as caught:
        patch.setattr(saving, "write_json", failing(OSError(errno.ENOSPC, "No space left")))
        hrn.train(**settings, out="run")
    assert "hrn train --resume --out run" in caught.value.__notes__[0]
    with pytest.raises(hrn.HrnError, match="began with --seed 0"):
        hrn.train(out="run", resume=True, seed=1)
    assert hrn.train(out="run", resume=True).metrics == hrn.train(**settings).metrics


def test_a_run_does_not_resume_on_changed_labels(quick, table, monkeypatch):
    table.to_csv("labels.csv", index=False)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(run, "fit_model", failing(KeyboardInterrupt()))
        hrn.train(**quick | {"data": "labels.csv"})
    table[1:].to_csv("labels.csv", index=False)
    with pytest.raises(hrn.HrnError, match="have changed"):
        hrn.train(resume=True)


def test_two_processes_cannot_write_one_run(trained):
    copy = Run(shutil.copytree(trained.run.folder, Path("run")))
    copy.resume.touch()
    with copy.claimed(), pytest.raises(hrn.HrnError, match="Another process"):
        hrn.train(out="run", resume=True)
    with pytest.raises(hrn.HrnError, match="damaged"):
        hrn.train(out="run", resume=True)


def test_running_out_of_gpu_memory_is_advice(quick, monkeypatch):
    monkeypatch.setattr(run, "fit_model", failing(torch.OutOfMemoryError()))
    with pytest.raises(hrn.HrnError, match="--batch-size"):
        hrn.train(**quick)


def test_a_hidden_file_in_the_run_folder_is_kept(quick):
    Path("run").mkdir()
    Path("run/.notes.20240501.txt").write_text("mine")
    hrn.train(**quick, out="run")
    assert Path("run/.notes.20240501.txt").read_text() == "mine"


def test_a_full_disk_leaves_nothing_in_the_way_of_extend_or_refine(
    trained, quick, picture, monkeypatch
):
    encoder = {name: quick[name] for name in ("data", "backbone", "image_size")}
    jobs = [
        lambda: hrn.extend(
            [picture(0)], leaf="Flyer > Striped flyer > New", model=trained, out="new"
        ),
        lambda: hrn.refine(**encoder, out="refined.csv"),
    ]
    for job in jobs:
        with monkeypatch.context() as patch, pytest.raises(OSError):
            for last in ("extend.run.save_model", "refine.write_contact_sheet"):
                patch.setattr(f"hrn.labelling.{last}", failing(OSError(errno.ENOSPC, "No space")))
            job()
        job()
    assert Path("new/model.safetensors").exists() and Path("refined.html").exists()


@pytest.mark.parametrize(
    "idle", [{"anchors": 2}, {"coarse_policy": "negative"}, {"drop_path": 0.1}]
)
def test_a_setting_that_would_be_ignored_is_refused(idle, quick):
    with pytest.raises(hrn.HrnError, match="no effect"):
        hrn.train(**quick, **idle)
