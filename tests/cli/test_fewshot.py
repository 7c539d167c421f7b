import json
from pathlib import Path

import pandas as pd
import pytest
import torch
from PIL import Image

import hrn
from hrn.graphs.fewshot import run
from hrn.graphs.fewshot.learner import FORMAT, load_learner
from hrn.runs import Run
from hrn.training.selection import select

SHORT = {"ways": 3, "episodes": 10, "queries": 4}
BRIEF = "--steps=3", "--batch-size=2"


@pytest.fixture
def fewshot(hrn_cli, creatures, tiny_resnet):
    settings = SHORT | {"data": creatures, "backbone": tiny_resnet, "image_size": 64}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    return lambda *more: hrn_cli("fewshot", *flags, "--device=cpu", *more)


def test_all_methods_meet_the_same_episodes_of_unseen_leaves(fewshot):
    methods = ("prototype", "gnn", "egnn")
    flags = [("--method", method, *BRIEF * (method != "prototype")) for method in methods]
    results = [json.loads(fewshot(*own, "--json").stdout) for own in flags]
    assert {result["prototype_accuracy"] for result in results} == {results[0]["accuracy"]}
    for result in results:
        assert 1 / 3 < result["accuracy"] <= 1
        assert 0 <= result["interval"] < 0.3
        leaves = [leaf for part in result["classes"].values() for leaf in part]
        assert len(set(leaves)) == len(leaves) == 12
        assert Image.open(Path(result["run"]) / "edges.png").width > 500
        assert (Path(result["run"]) / "fewshot.safetensors").is_file()
    assert Run.newest(finished=True) is None


def test_auto_chooses_on_the_training_classes_and_records_its_choice(
    creatures, tiny_auto, monkeypatch
):
    shown = []
    monkeypatch.setattr(run, "select", lambda *given: shown.append(given[0]) or select(*given))
    result = hrn.fewshot(creatures, **SHORT, method="prototype", image_size=64, device="cpu")
    (photos,) = shown
    assert set(map(photos.tree.full_name, photos.nodes)) == set(result["classes"]["train"])
    assert json.loads(Path(result["run"], "config.json").read_text())["backbone"] != "auto"
    assert result["accuracy"] > 1 / 3


def test_a_networks_header_cannot_ask_for_more_than_its_file_holds():
    metadata = {"config": '{"method": "prototype"}', "features": '[10000000000, "digest"]'}
    FORMAT.write(Path("network"), {"encoder.centre": torch.zeros(2)}, metadata)
    with pytest.raises(hrn.HrnError, match="size mismatch"):
        load_learner(Path("network"))


def test_siblings_get_as_many_ways_as_they_allow(fewshot):
    result = fewshot("--siblings", "--shots=2", "--labelled=1", "--out=run", *BRIEF)
    assert "at most 2" in result.stderr
    assert "2-way 2-shot" in result.stdout
    assert "prototype" in result.stdout
    assert "already exists" in fewshot("--out=run").stderr


def test_conv4_trains_end_to_end_with_an_active_gnn(hrn_cli, creatures):
    flags = "--backbone=conv4", "--method=gnn", "--steps=1", "--batch-size=1", "--episodes=2"
    active = "--ways=2", "--shots=2", "--labelled=1", "--active=learned"
    result = hrn_cli("fewshot", "--data", creatures, "--device=cpu", *flags, *active, "--json")
    assert json.loads(result.stdout)["step"] == 1


def test_python_takes_a_table_and_repeats_itself(creatures, tiny_resnet):
    table = pd.read_csv(creatures)
    table["image"] = [creatures.parent / image for image in table["image"]]
    settings = SHORT | {"backbone": tiny_resnet, "image_size": 64, "test_ways": 2, "device": "cpu"}
    before = torch.get_rng_state()
    first, second = (hrn.fewshot(table, **settings, steps=3) for _ in range(2))
    assert torch.equal(torch.get_rng_state(), before)
    assert first["ways"] == 2
    assert first | {"run": ""} == second | {"run": ""}
    with pytest.raises(hrn.HrnError, match="Did you mean 'shots'"):
        hrn.fewshot(table, shot=1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--method=gnnn", "Did you mean 'gnn'"),
        ("--ways=1", "--ways should be greater than or equal to 2"),
        ("--ways=5", "need 15 leaves"),
        ("--shots=12", "0 have enough photos"),
        ("--labelled=2", "cannot exceed"),
        ("--active=learned", "--active would have no effect"),
        ("--method=gnn --active=learned", "below --shots"),
        ("--method=gnn --test-ways=2", "--test-ways would have no effect"),
        ("--method=prototype --layers=2 --steps=9", "--layers, --steps would have no effect"),
        ("--backbone=conv4", "--image-size would have no effect"),
    ],
)
def test_a_mistake_is_one_message_and_leaves_no_run(fewshot, flags, message):
    result = fewshot(*flags.split())
    assert result.exit_code == 1
    assert message in result.stderr
    assert not Path("runs").exists()
