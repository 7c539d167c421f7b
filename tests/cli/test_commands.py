import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from hrn_cli.main import COMMANDS
from PIL import Image

import hrn
from hrn.training import run


@pytest.fixture
def flags(quick):
    return [
        word for name, value in quick.items() for word in (f"--{name.replace('_', '-')}", value)
    ]


def test_help_imports_nothing_heavy():
    check = "import sys, hrn_cli.main; print({'torch', 'pandas', 'numpy'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", check], text=True).strip() == "set()"


@pytest.mark.parametrize("command", [command.__name__ for command in COMMANDS])
def test_help_gives_an_example(command, hrn_cli):
    assert f"Example: hrn {command}" in hrn_cli(command, "--help").stdout


def test_from_training_to_a_picture(hrn_cli, flags, creatures):
    trained = hrn_cli("train", *flags, "--relabel", 0.5)
    assert (
        trained.exit_code == 0 and "AU(PRC)" in trained.stdout and "Recipe frozen" in trained.stderr
    )
    again = hrn_cli("evaluate", "--device", "cpu")
    assert again.stdout == trained.stdout and "newest run" in again.stderr
    photos = creatures.parent / "photos"
    rows = json.loads(hrn_cli("predict", photos, "--json", "--out", "answers.csv").stdout)
    assert [row["species"] for row in rows] == list(pd.read_csv("answers.csv")["species"])
    assert len(rows) == 144
    for _ in range(2):
        assert "Flyer" in hrn_cli("explain", photos / "0000.jpg", "--node", "Flyer").stdout
    assert Image.open("0000-explained.png").size == Image.open("0000-explained-2.png").size


def test_predict_goes_on_past_a_bad_photo_and_then_fails(hrn_cli, trained, creatures):
    photos = "gone.jpg", creatures.parent / "photos/0000.jpg"
    result = hrn_cli("predict", *photos, "--model", trained.run.folder, "--out", "answers.csv")
    assert result.exit_code == 1 and "1 of 2 photos" in result.stderr
    assert pd.read_csv("answers.csv")["error"].notna().tolist() == [True, False]


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["--relabel", "2"], "--relabel should be less than or equal to 1"),
        (["--method", "hrm"], "Did you mean 'hrn'"),
        (["--recipe", "fast"], "Choose from"),
        (["--backbone", "resnet5"], "Unknown backbone"),
        (["--backbone", "local-dir:nowhere"], "Cannot load the backbone"),
        (["--device", "cuda:99"], "no GPU"),
        (["--device", "tpu"], "Unknown device"),
        (["--method", "cnn2gnn", "--recipe", "paper"], "recipe"),
        (["--degrade"], "--relabel"),
        (["--relabel", "1"], "leaf label"),
        (["--dataset", "cub"], "--data"),
    ],
)
def test_a_mistake_is_one_message_and_leaves_no_run(extra, message, hrn_cli, flags):
    result = hrn_cli("train", *flags, *extra)
    assert result.exit_code == 1 and message in result.stderr and not result.stdout
    assert not Path("runs").exists()


def test_a_missing_photo_or_model_is_one_message(hrn_cli, trained):
    assert "no such file" in hrn_cli("explain", "gone.jpg", "--model", trained.run.folder).stderr
    assert "no finished run" in hrn_cli("predict", "gone.jpg").stderr
    assert "no run to resume" in hrn_cli("train", "--resume").stderr


def test_ctrl_c_says_how_to_resume(hrn_cli, flags, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(run, "fit_model", interrupt)
    result = hrn_cli("train", *flags, "--out", "my run")
    assert result.exit_code == 130 and "hrn train --resume --out 'my run'" in result.stderr


def test_the_demo_runs_the_real_pipeline_and_is_never_the_newest_run(hrn_cli, tiny_resnet):
    result = hrn_cli("demo", "--backbone", tiny_resnet)
    assert result.exit_code == 0 and "Synthetic" in result.stdout and "species" in result.stdout
    assert len(list(Path("runs").glob("*/explained.png"))) == 1
    assert "no finished run" in hrn_cli("evaluate").stderr


def test_the_version_is_printed(hrn_cli):
    assert hrn_cli("--version").stdout.strip() == f"hrn {hrn.__version__}"


def test_a_runs_tree_and_explanation_reach_a_script(trained, creatures, hrn_cli):
    assert "species: 12" in hrn_cli("tree", trained.run.folder).stdout
    photo = creatures.parent / "photos" / "0002.jpg"
    rows = json.loads(hrn_cli("explain", photo, "--model", trained.run.folder, "--json").stdout)
    assert [row["level"] for row in rows] == ["order", "family", "species"]


def test_check_takes_its_photos_as_train_does(creatures, hrn_cli):
    assert hrn_cli("check", "--data", creatures).stdout == hrn_cli("check", creatures).stdout != ""
    assert "Give one" in hrn_cli("check").stderr
