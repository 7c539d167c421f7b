from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from hrn.config import HeadSettings
from hrn.data.read import read_collection
from hrn.encoders.pretrained import pretrained_encoder
from hrn.fitting import fit
from hrn.fitting.head import HeadFitter
from hrn.taxonomy import Taxonomy
from hrn.training import recipes
from hrn.training.setup import resolve


def test_trials_are_photos_that_were_not_learned(quick):
    """Random labels can be memorised but not predicted, so honest trials must go badly."""
    collection = read_collection(data=quick["data"], test_fraction=0)
    shuffled = np.random.default_rng(0).permutation(collection.nodes)
    collection = replace(collection, table=collection.table.assign(node=shuffled))
    config, device = resolve(**quick)
    model = recipes.fit_model(collection, config, pretrained_encoder(config, device)).model
    (features, leaves), right = model.exemplars, model.calibration.held_out_right
    with torch.no_grad():
        remembered = model.probabilities(features.float())[:, model.tree.leaves].argmax(dim=1)
    assert (model.tree.leaves[remembered] == leaves.numpy()).mean() > 0.4
    assert len(right) > 10 and right[:, -1].float().mean() < 0.3


def test_the_backbone_never_learns_from_the_calibration_fold(quick, monkeypatch):
    tuned, held, out_of_fold = [], [], fit._out_of_fold
    monkeypatch.setattr(recipes, "_tune", lambda *given: tuned.extend(given[4].tolist()))
    monkeypatch.setattr(
        fit, "_out_of_fold", lambda f, fold: held.extend(fold.tolist()) or out_of_fold(f, fold)
    )
    config, device = resolve(**quick | {"recipe": "finetune"})
    recipes.fit_model(
        read_collection(data=quick["data"]), config, pretrained_encoder(config, device)
    )
    assert held and sorted(tuned + held) == list(range(96))


def test_a_fit_touches_no_file_and_no_global_state_and_can_start_from_the_last(blobs):
    tree = Taxonomy("fs", [(family, species) for family in "ab" for species in "xyz"])
    features, leaves = blobs(tree, 12)
    labels = leaves.where(torch.arange(72) % 12 < 2, torch.from_numpy(tree.parent)[leaves])
    before = torch.get_rng_state()
    first = fit.fit(HeadFitter(tree, features, labels), np.arange(72))
    weights = [parameter.clone() for parameter in first.fitted.head.parameters()]
    brief = HeadSettings(steps=1, learning_rate=0)
    second = fit.fit(HeadFitter(tree, features, leaves, config=brief), np.arange(72), start=first)
    assert torch.equal(torch.get_rng_state(), before) and not list(Path().iterdir())
    assert all(map(torch.equal, second.fitted.head.parameters(), weights))
    assert second.fitted.head is not first.fitted.head
