import json
import os
import shutil
from pathlib import Path

import pandas as pd
import pytest
from hrn_evaluation import runner
from hrn_evaluation.sweep import sweep, time_left

import hrn
from hrn.models.method import METHODS
from hrn.reports.report import describe_encoder
from hrn.runs import Run


@pytest.fixture
def small(quick):
    return quick | {"method": "flat", "epochs": 1, "image_size": 32, "out": "sweep"}


@pytest.fixture
def calls(monkeypatch):
    """Records the arguments with which the runner calls one of its functions."""

    def watch(name, stop_at=None):
        seen, real = [], getattr(runner, name)

        def spy(*arguments):
            seen.append(arguments)
            if len(seen) == stop_at:
                raise KeyboardInterrupt
            return real(*arguments)

        monkeypatch.setattr(runner, name, spy)
        return seen

    return watch


@pytest.mark.parametrize("recipe", ["frozen", "finetune", "paper"])
def test_a_later_cell_gives_the_figures_of_train(recipe, small):
    settings = small | {"recipe": recipe, "method": "chang", "degrade": True, "batch_size": 32}
    last = sweep(**settings | {"relabel": [0, 0.5]}).finished[-1]
    run = hrn.train(**settings | {"relabel": 0.5, "out": "run"}).run
    cell = Run(Path("sweep/cells") / last.folder)
    names = ["config.json", "metrics.json", "predictions.csv"]
    assert sorted(path.name for path in cell.folder.iterdir()) == names
    assert all((cell.folder / n).read_text() == (run.folder / n).read_text() for n in names)


def test_a_cell_under_auto_chooses_as_train_does_and_says_what(creatures, tiny_auto):
    settings = {"data": creatures, "device": "cpu", "image_size": 64, "method": "flat", "epochs": 1}
    outcome, trained = sweep(**settings, out="sweep"), hrn.train(**settings, out="run")
    cell = Run(Path("sweep/cells") / outcome.finished[0].folder)
    assert cell.config.read_text() == trained.run.config.read_text()
    assert cell.metrics.read_text() == trained.run.metrics.read_text()
    assert set(outcome.results["encoder"]) == {chosen := describe_encoder(trained.config)}
    assert chosen in sweep(**settings, out="sweep").tables[0].note and "auto " not in chosen


def test_photos_and_a_frozen_backbone_are_loaded_once(small, calls):
    reads, loads = calls("read_photos"), calls("pretrained_encoder")
    outcome = sweep(**small, relabel=[0, 0.3, 0.5])
    assert (len(outcome.finished), len(reads), len(loads)) == (3, 1, 1)


def test_a_stopped_sweep_reports_and_then_resumes_without_repeating_a_cell(small, calls):
    fits = calls("fit_model", stop_at=2)
    del small["out"]
    with pytest.raises(KeyboardInterrupt):
        sweep(**small, relabel=[0, 0.3, 0.5])
    assert len(list(Path("runs").rglob("results.md"))) == 1
    assert len(sweep(**small, relabel=[0, 0.3, 0.5]).finished) == 3
    assert [config.relabel for _, config, *_ in fits] == [0, 0.3, 0.3, 0.5]
    assert Run.newest(finished=True) is Run.newest(finished=False) is None


def test_a_cell_runs_again_if_its_labels_change_and_not_if_they_move(small, calls):
    fits = calls("fit_model")
    sweep(**small)
    moved = Path(shutil.copytree(small["data"].parent, Path("moved") / small["data"].parent.name))
    table = moved / "labels.csv"
    sweep(**small | {"data": table})
    assert len(fits) == 1
    table.write_bytes(table.read_bytes().replace(b",train", b",test", 1))
    sweep(**small | {"data": table})
    assert len(fits) == 2


def test_a_paper_cell_of_an_earlier_release_is_kept_while_it_holds(small, monkeypatch):
    table = Path(shutil.copytree(small["data"].parent, "photos")) / "labels.csv"
    small |= {"recipe": "paper", "batch_size": 32, "data": table}
    cell = Run(Path("sweep/cells") / sweep(**small).finished[0].folder)
    old = json.loads(cell.config.read_text()) | {"steps": 60}
    del old["boxes"], old["letterbox"], old["self_training_shrinkage"]
    cell.config.write_text(json.dumps(old))
    cell.folder.rename(cell.folder.with_name(name := cell.folder.name[:-8] + "0123abcd"))
    monkeypatch.setattr(runner, "fit_model", None)  # so a cell that has to train fails
    assert sweep(**small).finished[0].folder == name
    assert sweep(**small, learning_rate=1e-4).failures
    dates = table.stat().st_atime, table.stat().st_mtime
    table.write_bytes(table.read_bytes().replace(b",train", b",val", 1))
    assert sweep(**small).failures
    table.write_bytes(table.read_bytes().replace(b",val", b",test", 1))
    os.utime(table, dates)
    assert sweep(**small).failures


def test_a_failed_cell_is_listed_and_tried_again(small, monkeypatch):
    class Broken(METHODS["flat"]):
        def loss(self, outputs, labels):
            if not Path("mended").exists():
                raise ZeroDivisionError("oops")
            return super().loss(outputs, labels)

    monkeypatch.setitem(METHODS, "mine", Broken)
    settings = small | {"method": ["mine", "flat"]}
    outcome = sweep(**settings)
    assert set(outcome.results["method"]) == {"flat"}
    ((cell, reason),) = outcome.failures
    (trace,) = Path("sweep").rglob("error.txt")
    assert "method mine" in cell and "oops" in reason and "in loss" in trace.read_text()
    Path("mended").touch()
    assert not sweep(**settings).failures and not trace.exists()


def test_the_tidy_table_holds_each_cells_metrics(small):
    table = sweep(**small, seed=range(2)).results
    leaves = table[(table["level"] == "species") & (table["metric"] == "oa")]
    assert list(leaves["seed"]) == [0, 1]
    for cell, value in zip(leaves["cell"], leaves["value"], strict=True):
        metrics = json.loads(Path("sweep/cells", cell, "metrics.json").read_text())
        assert metrics["levels"][-1]["oa"] == value


def test_a_narrower_sweep_keeps_the_wider_report(small):
    sweep(**small, relabel=[0, 0.5], seed=[0, 1])
    files = [Path(f"sweep/results.{kind}") for kind in ("csv", "md", "tex")]
    before = [file.read_text() for file in files]
    assert len(sweep(**small, relabel=0.5, seed=1).finished) == 1
    assert [file.read_text() for file in files] == before
    sweep(**small, relabel=0.3, test_fraction=0.2)
    assert "r=0 | r=0.3 | r=0.5" in files[1].read_text()
    assert files[1].read_text().count("| flat") == before[1].count("| flat")


def test_cells_of_earlier_labels_are_not_reported_beside_new_ones(small, caplog):
    table = Path(shutil.copytree(small["data"].parent, "photos")) / "labels.csv"
    sweep(**small | {"data": table}, relabel=[0, 0.5])
    table.write_bytes(table.read_bytes().replace(b",train", b",test", 1))
    sweep(**small | {"data": table})
    assert set(pd.read_csv("sweep/results.csv")["relabel"]) == {0}
    assert "leaves out 1 cells" in caplog.text


@pytest.mark.parametrize("recipe", ["frozen", "paper"])
def test_differences_are_those_of_the_cells_accuracies(recipe, small):
    table = sweep(**small | {"method": ["flat", "chang"], "recipe": recipe}, batch_size=32).results
    oa = table[table["metric"] == "oa"].set_index(["method", "level"])["value"]
    pairs = pd.read_csv("sweep/results-differences.csv")
    pairs = pairs[pairs["method"].str.startswith("chang")].set_index("metric")["difference"]
    wanted = (oa["chang"] - oa["flat"]).rename("{} OA".format)
    assert pairs.to_dict() == pytest.approx(wanted.to_dict())


def test_namesakes_in_other_branches_are_wrong_and_edited_predictions_are_not_used(small, caplog):
    table = pd.read_csv(small["data"])
    table["image"] = [small["data"].parent / name for name in table["image"]]
    table["species"] = table.groupby("family")["species"].rank("dense").map("=kind {:g}".format)
    table.to_csv("labels.csv", index=False)
    (result,) = sweep(**small | {"data": "labels.csv"}).finished
    assert result.outcomes["species"].mean() == result.metrics["levels"][-1]["oa"] > 0
    predictions = Path("sweep/cells", result.folder, "predictions.csv")
    predictions.write_bytes(predictions.read_bytes().replace(b"kind", b"sort"))
    assert not sweep(**small | {"data": "labels.csv"}).finished[0].outcomes
    assert "compared with no other" in caplog.text


def test_a_damaged_cell_is_named(small):
    sweep(**small)
    next(Path("sweep").rglob("metrics.json")).write_text("{")
    ((_, reason),) = sweep(**small).failures
    assert "metrics.json is damaged" in reason


def test_a_folder_of_other_files_is_left_alone(small):
    Path("sweep").mkdir()
    Path("sweep/results.csv").write_text("mine")
    with pytest.raises(hrn.HrnError, match="already exists"):
        sweep(**small)
    assert Path("sweep/results.csv").read_text() == "mine"


def test_the_time_left_leaves_out_the_cell_that_embedded():
    assert [time_left([300, 4, 6], cells) for cells in (2, 60, 2160)] == ["10 s", "5 min", "3.0 h"]
