"""Short seeded runs give their stored losses and figures, so numerical drift shows.

After a change that is meant to move them, run this file with `HRN_STORE_SEEDED=1`.
"""

import json
import os
from pathlib import Path

import pytest

from hrn.encoders.pretrained import pretrained_encoder
from hrn.inference.assessment import assess
from hrn.training.recipes import fit_model
from hrn.training.setup import as_training_sees, read_photos, resolve

STORED = Path(__file__).parent.parent / "stored" / "seeded-runs.json"
RUNS = {
    "frozen-hrn": {},
    "frozen-flat": {"method": "flat"},
    "frozen-hmcn": {"method": "hmcn", "self_training": False},
    "frozen-chang": {"method": "chang"},
    "frozen-cnn2gnn": {"method": "cnn2gnn"},
    "finetune-hrn": {"recipe": "finetune", "epochs": 2},
    "paper-hrn": {"recipe": "paper", "epochs": 1, "batch_size": 48},
}


@pytest.mark.parametrize("name", RUNS)
def test_a_seeded_run_gives_its_stored_figures(name, quick, monkeypatch):
    monkeypatch.setenv("HRN_PRECISION", "fp32")
    config, device = resolve(**quick | RUNS[name], relabel=0.5, seed=1)
    collection = as_training_sees(read_photos(config), config)
    model, history, _ = fit_model(collection, config, pretrained_encoder(config, device))
    metrics = assess(model, collection.split("test")).metrics
    losses = [epoch["loss"] for epoch in history[:: len(history) // 4 + 1]]
    figures = [*(level["oa"] for level in metrics["levels"]), metrics["auprc"]]
    stored = json.loads(STORED.read_bytes())
    if os.environ.get("HRN_STORE_SEEDED"):
        stored[name] = {"losses": losses, "figures": figures}
        STORED.write_text(json.dumps(stored, indent=1) + "\n")
    # Fine-tuning magnifies the rounding that differs between processors.
    tolerance = 0.05 if config.recipe == "finetune" else 0.01
    assert losses == pytest.approx(stored[name]["losses"], rel=tolerance)
    assert figures == pytest.approx(stored[name]["figures"], abs=0.03)
