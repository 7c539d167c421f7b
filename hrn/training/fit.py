"""From a collection to a calibrated model. The test split never enters this file."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hrn import progress
from hrn.config import Config
from hrn.data.collection import Collection
from hrn.encoders.backbone import Backbone
from hrn.fitting.calibration import HeldOutOutputs, calibrate, held_out_outputs
from hrn.fitting.folds import ENOUGH_TRIALS, handicap, held_out_folds, representative
from hrn.fitting.head import HeadFitter
from hrn.fitting.loop import History
from hrn.inference.embedding import embed
from hrn.models.model import Memory, Model
from hrn.models.network import Network
from hrn.models.pseudo_labels import PseudoLabels, group_by_leaf
from hrn.taxonomy import ROOT
from hrn.training.checkpoint import Checkpoint
from hrn.training.tuning import tune


class Fit(NamedTuple):
    model: Model
    history: History
    """Of the backbone's training if it has one, and else of the head's."""


def fit_model(
    collection: Collection,
    config: Config,
    backbone: Backbone,
    device: torch.device,
    checkpoint: Checkpoint | None = None,
) -> Fit:
    """Train on the train split; calibrate on the val split and on folds of the train split."""
    train, tree = collection.split("train"), collection.tree
    val = _sample(collection.split("val"), config.seed)
    everything = torch.arange(len(train))
    folds = [] if tree.at_leaf(val.nodes).sum() >= ENOUGH_TRIALS else _folds(train, config)
    torch.manual_seed(config.seed)
    network = Network(tree, config, backbone).to_device(device)
    if config.tunes_backbone:
        history = tune(network, train, _without(everything, *folds), checkpoint)

    features = embed(network, train.photos, cached=not config.tunes_backbone)
    fitter = HeadFitter.of(train, features, config.for_head(network.head.method.defaults), device)
    targets = PseudoLabels.as_given(fitter.labels)
    if not config.tunes_backbone:
        network.head, targets, history = fitter.fit(everything, checkpoint)
    elif not config.spatial:
        network.head, targets, _ = fitter.fit(everything)
    prototypes = fitter.prototypes(network.head, targets)

    tracked = progress.track(folds, "Calibrating", len(folds))
    rehearsals = [_rehearse_fold(fitter, representative(tree, fold, targets)) for fold in tracked]
    if len(val):
        seen = embed(network, val.photos, cached=not config.tunes_backbone).to(device).float()
        rehearsals.append(
            held_out_outputs(network.head, prototypes, seen, torch.from_numpy(val.nodes))
        )
    calibration, *trials = calibrate(tree, prototypes, rehearsals, collection.complete)
    if folds:
        from_folds = sum(map(len, folds)) / (sum(map(len, folds)) + len(val))
        calibration.sibling_sharpness *= 1 + from_folds * handicap(train)
    kept = exemplar_rows(targets, torch.from_numpy(tree.at_leaf(targets.likeliest.numpy())))
    experience = Memory(features[kept], targets.likeliest[kept], *trials)
    return Fit(Model(network, calibration.to(device), experience), history)


def _folds(train: Collection, config: Config) -> list[Tensor]:
    """A backbone is trained once, so it can spare one small fold; the paper's spares none."""
    if config.spatial:
        return []
    if not config.tunes_backbone:
        return held_out_folds(train, 5, 15, config.seed)
    parts = max(3, round(10 * train.tree.at_leaf(train.nodes).mean()))
    return held_out_folds(train, parts, 40, config.seed)[:1]


def _rehearse_fold(fitter: HeadFitter, fold: Tensor) -> HeldOutOutputs:
    with progress.listening(None):
        targets = fitter.targets(_without(torch.arange(len(fitter.labels)), fold))
        head = fitter.learn(targets, rough=True).head
    prototypes = fitter.prototypes(head, targets)
    return held_out_outputs(head, prototypes, fitter.source[fold], fitter.labels[fold])


def _without(rows: Tensor, *folds: Tensor) -> Tensor:
    return rows[~torch.isin(rows, torch.cat([rows[:0], *folds]))]


def _sample(val: Collection, seed: int) -> Collection:
    """As many labelled photos as calibration can use."""
    labelled = np.random.default_rng(seed).permutation(np.flatnonzero(val.nodes != ROOT))
    return val.select(np.sort(labelled[: 4 * ENOUGH_TRIALS]))


EXEMPLARS_PER_LEAF = 8


def exemplar_rows(targets: PseudoLabels, is_leaf: Tensor) -> Tensor:
    """Positions of a few photos per leaf: given labels first, then the surest inferred ones.

    `is_leaf` [P] says whose `targets.likeliest` is a leaf.
    """
    sureness = torch.where(targets.likeliest == targets.given, 2, targets.weights[:, 0])
    rows = sureness.argsort(descending=True, stable=True)
    rows = rows[is_leaf[rows]]
    by_leaf, place = group_by_leaf(targets.likeliest[rows])
    return rows[by_leaf[place < EXEMPLARS_PER_LEAF]]
