import json

import pandas as pd
import pytest
import torch

import hrn
from hrn import devices
from hrn.encoders.backbone import pretrained_backbone
from hrn.fitting.loop import rate_factor
from hrn.models.methods.hrn import HRN
from hrn.taxonomy import Taxonomy
from hrn.training.setup import resolve


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("paper", {"epochs": 25, "backbone_rate": 2e-3}),
        ("finetune", {"epochs": 12, "backbone_rate": 3e-3, "batch_size": 16}),
    ],
)
def test_the_whole_network_learns(recipe, settings, quick):
    classifier = hrn.train(**quick | settings | {"recipe": recipe}, relabel=0.25)
    tuned, start = classifier.model.encoder.backbones[0], pretrained_backbone(quick["backbone"], 64)
    assert not torch.equal(next(tuned.parameters()), next(start.parameters()))
    assert classifier.metrics["levels"][-1]["oa"] > 0.25  # chance is 1 in 12
    assert classifier.metrics["scored_on"] == (
        "raw scores" if recipe == "paper" else "probabilities"
    )
    table = pd.read_csv(classifier.run.predictions)
    truth = table["truth"].str.split(" > ", expand=True)
    for at, level in enumerate(classifier.metrics["levels"]):
        assert (table[level["name"]] == truth[at]).mean() == pytest.approx(level["oa"])
    assert hrn.load(device="cpu").evaluate() == classifier.metrics | {"unknown": 0}


@pytest.mark.slow
def test_the_same_seed_gives_the_same_figures(quick, tiny_vit):
    settings = quick | {"recipe": "finetune", "backbone": tiny_vit, "epochs": 2, "relabel": 0.5}
    first, again, other = (hrn.train(**settings, seed=seed).metrics for seed in (1, 1, 2))
    assert first == again != other


def test_streamed_photos_train_as_resident_ones_do(quick, monkeypatch):
    settings = quick | {"recipe": "paper", "epochs": 1}
    resident = hrn.train(**settings).metrics
    monkeypatch.setattr(devices, "room_for_photos", lambda device: 0)
    assert hrn.train(**settings).metrics == resident


def test_the_papers_block_has_its_published_size():
    with torch.device("meta"):
        head = HRN(Taxonomy(["class"], "ab"), 2048, resolve(recipe="paper", device="cpu")[0])
    block = [*head.convolutions[0].parameters(), *head.blocks[0].parameters()]
    assert sum(parameter.numel() for parameter in block) == 23_606_784


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        ({"dataset": "cub", "relabel": 0.7}, (200, 8, 2e-3, 2e-4, "cosine")),
        ({"dataset": "cub", "relabel": 0.9}, (100, 8, 1e-4, 1e-4, "step")),
        ({"dataset": "cars", "relabel": 0.9}, (100, 32, 1e-3, 1e-3, "step")),
        ({"data": "mine", "relabel": 0.9}, (200, 8, 2e-3, 2e-4, "cosine")),
        (
            {"dataset": "cub", "relabel": 0.9, "epochs": 7, "batch_size": 4},
            (7, 4, 1e-4, 1e-4, "step"),
        ),
    ],
)
def test_the_papers_schedules_yield_only_to_flags(asked, expected):
    c, _ = resolve(recipe="paper", **asked)
    assert (c.epochs, c.batch_size, c.learning_rate, c.backbone_rate, c.schedule) == expected
    assert not c.self_training


def test_the_papers_rates_change_once_an_epoch():
    assert [rate_factor("cosine", epoch, 0.7, 200) for epoch in (0, 100)] == pytest.approx([1, 0.5])
    assert [rate_factor("step", epoch, 0.7, 100) for epoch in (59, 60)] == [1, 0.1]


def test_auto_follows_the_device(monkeypatch):
    config, _ = resolve(device="cpu")
    assert (config.recipe, config.backbone) == ("frozen", "auto")
    monkeypatch.setattr(devices, "can_finetune", lambda device: True)
    config, _ = resolve(device="cpu")
    assert (config.recipe, config.backbone) == ("auto", "auto") and config.tunes_backbone


def test_all_bad_settings_are_named_at_once():
    with pytest.raises(hrn.HrnError, match=r"(?s)--relabel.*--epochs"):
        resolve(relabel=1.5, epochs=0)
    with pytest.raises(hrn.HrnError, match="Did you mean 'epochs'"):
        resolve(epoch=3)


def test_a_loss_that_is_not_finite_stops_the_run(quick, tmp_path):
    with pytest.raises(hrn.HrnError, match="no longer finite"):
        hrn.train(**quick | {"recipe": "paper"}, learning_rate=1e6, epochs=3, out="run")
    assert not (tmp_path / "run/model.safetensors").exists()
    assert json.loads((tmp_path / "run/config.json").read_text())["learning_rate"] == 1e6
