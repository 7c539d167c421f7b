import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import hrn
from hrn import devices
from hrn.data.read import read_collection
from hrn.encoders import pretrained
from hrn.training import selection
from hrn.training.setup import resolve


def selected(collection, **settings):
    config, device = resolve(device="cpu", image_size=64, **settings)
    return selection.select(collection, config, pretrained.pretrained_encoder(config, device))


@pytest.fixture
def auto(quick, tiny_auto):
    return quick | {"backbone": "auto"}


def test_the_run_says_what_was_chosen_and_reloads_as_it(auto):
    trained = hrn.train(**auto, relabel=0.25, out="run")
    config = json.loads(trained.run.config.read_text())
    assert config["backbone"] != "auto" and config["letterbox"] in (True, False)
    assert trained.run.log.read_text().count("held-out photos:") == 4
    photos = sorted((auto["data"].parent / "photos").iterdir())[:6]
    loaded = hrn.load("run", "cpu")
    assert loaded.model.encoder.views == trained.model.encoder.views
    np.testing.assert_allclose(
        loaded.probabilities(photos), trained.probabilities(photos), atol=1e-5
    )


def test_a_setting_that_the_user_gave_is_not_chosen(creatures, tiny_auto):
    chosen = selected(read_collection(data=creatures), letterbox=True, second_look=False)
    assert chosen.config.letterbox and not chosen.encoder.views.second_look
    assert {one.question for one in chosen.comparisons} == {"averaging", "backbone"}


def test_shapes_that_stretching_destroys_are_letterboxed(tiny_auto):
    rng = np.random.default_rng(0)

    def specimen(size):
        pixels = np.full((*size, 3), 255, np.uint8)
        pixels[size[0] // 8 : -size[0] // 8, size[1] // 8 : -size[1] // 8] = rng.integers(0, 30)
        return Image.fromarray(pixels)

    table = pd.DataFrame(
        {"image": specimen(size), "label": name, "observation": f"{name}{number}"}
        for name, size in (("tall", (96, 32)), ("wide", (32, 96)))
        for number in range(24)
    )
    assert selected(read_collection(data=table), second_look=False).config.letterbox


def test_the_cheaper_option_wins_a_tie_and_loses_to_a_better_one():
    truth = torch.arange(200) % 4
    noise = torch.randn(200, 4, generator=torch.manual_seed(0))

    def chosen(*signals):
        scores = {str(s): ((s * torch.eye(4)[truth] + noise) / 10, truth) for s in signals}
        return next(t.option for t in selection._verdict("", scores) if t.chosen)

    assert chosen(1.5, 1.52) == "1.5" and chosen(1.5, 1.52, 2.0) == "2.0"


def test_the_sample_keeps_a_group_in_one_fold(creatures):
    photos = read_collection(data=creatures)
    groups = photos.table.groupby("node").cumcount() // 2 + 100 * photos.table["node"]
    sample = selection._sample(replace(photos, table=photos.table.assign(group=groups)), 0).table
    assert (sample.groupby("group")["fold"].nunique() == 1).all()
    assert (sample.groupby("node")["fold"].nunique() > 1).all()


def test_without_siglip_dinov2_works_alone(creatures, tiny_auto, tiny_vit, monkeypatch, caplog):
    def offline(name):
        raise ConnectionError

    monkeypatch.setattr(pretrained, "SIGLIP", "hf-hub:absent/model")
    monkeypatch.setattr(pretrained.clip, "download", offline)
    assert selected(read_collection(data=creatures), averaging="none").config.backbone == tiny_vit
    assert "works alone" in caplog.text


@pytest.mark.parametrize(("rate", "kept"), [(1e-12, "frozen"), (1e-3, "finetune")])
def test_on_a_gpu_the_better_of_frozen_and_fine_tuned_is_kept(rate, kept, quick, monkeypatch):
    monkeypatch.setattr(devices, "can_finetune", lambda device: True)
    monkeypatch.setattr("hrn.training.recipes.FEWEST_TO_COMPARE", 5)
    settings = {"recipe": "auto", "backbone_rate": rate, "epochs": 1 if kept == "frozen" else 25}
    trained = hrn.train(**quick | settings, batch_size=16, out="run")
    assert trained.config.recipe == kept and trained.config.tunes_backbone == (kept == "finetune")
    assert "fine-tuned" in trained.run.log.read_text()
