from dataclasses import replace

import numpy as np
import torch

from hrn.data.read import read_collection
from hrn.encoders.backbone import pretrained_backbone
from hrn.training import fit
from hrn.training.setup import resolve


def test_trials_are_photos_that_were_not_learned(quick):
    """Random labels can be memorised but not predicted, so honest trials must go badly."""
    collection = read_collection(data=quick["data"], test_fraction=0)
    shuffled = np.random.default_rng(0).permutation(collection.nodes)
    collection = replace(collection, table=collection.table.assign(node=shuffled))
    config, device = resolve(**quick)
    model = fit.fit_model(collection, config, pretrained_backbone(config), device).model
    features, leaves, _, right = model.experience
    with torch.no_grad():
        remembered = model.probabilities(features.float())[:, model.tree.leaves].argmax(dim=1)
    assert (model.tree.leaves[remembered] == leaves.numpy()).mean() > 0.4
    assert len(right) > 10 and right[:, -1].float().mean() < 0.3


def test_the_backbone_never_learns_from_the_calibration_fold(quick, monkeypatch):
    tuned, rehearsed, held_out_outputs = [], [], fit._rehearse_fold
    monkeypatch.setattr(fit, "tune", lambda network, train, rows, _: tuned.extend(rows.tolist()))
    monkeypatch.setattr(
        fit,
        "_rehearse_fold",
        lambda f, fold: rehearsed.extend(fold.tolist()) or held_out_outputs(f, fold),
    )
    config, device = resolve(**quick | {"recipe": "finetune"})
    fit.fit_model(read_collection(data=quick["data"]), config, pretrained_backbone(config), device)
    assert rehearsed and sorted(tuned + rehearsed) == list(range(96))
