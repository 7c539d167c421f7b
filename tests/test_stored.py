"""Files that earlier releases wrote still open. Each folder in `stored/` is one format version.

Its model is a one-block ViT with random weights under a head fitted to the synthetic creatures,
and `probabilities.json` is what that release made of `PICTURES`.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import hrn
from hrn.graphs.fewshot.learner import load_learner
from hrn.models.model_file import FORMAT

STORED = sorted((Path(__file__).parent / "stored").iterdir())
PICTURES = np.random.default_rng(0).integers(256, size=(3, 4, 4, 3), dtype=np.uint8)


def test_every_earlier_format_is_stored():
    assert [folder.name for folder in STORED] == [f"format-{n}" for n in range(1, FORMAT.version)]


@pytest.mark.parametrize("folder", STORED, ids=lambda folder: folder.name)
def test_a_stored_model_gives_the_same_probabilities_and_can_grow(folder, monkeypatch):
    monkeypatch.setenv("HRN_PRECISION", "fp32")
    expected = pd.DataFrame(json.loads((folder / "probabilities.json").read_bytes()))
    found = hrn.load(folder, "cpu").probabilities(PICTURES)
    assert list(found) == list(expected)
    np.testing.assert_allclose(found, expected, atol=1e-3)
    hrn.extend(PICTURES, leaf="Flyer > Spotted flyer > New", model=folder, out="new", device="cpu")
    assert len(hrn.load("new", "cpu").tree.leaves) == 13


@pytest.mark.parametrize("folder", STORED, ids=lambda folder: folder.name)
def test_a_stored_few_shot_network_opens(folder):
    assert load_learner(folder).encoder.centre.any()
