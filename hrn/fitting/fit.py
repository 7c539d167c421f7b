"""A fit: from features and labels to a calibrated head. It touches no file and no global state."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hrn import progress
from hrn.fitting.calibration import HeldOutOutputs, calibrate, held_out_outputs
from hrn.fitting.folds import ENOUGH_HELD_OUT, fold_bias, held_out_folds, representative
from hrn.fitting.head import FittedHead, HeadFitter
from hrn.fitting.loop import Checkpoints
from hrn.fitting.names import NamePrior
from hrn.fitting.novelty import fit_coarse_classes, fit_domain
from hrn.models.calibration import Calibration
from hrn.models.head import Head
from hrn.models.model import Exemplars
from hrn.models.pseudo_labels import PseudoLabels, group_by_leaf

EXEMPLARS_PER_LEAF = 8


class Labelled(NamedTuple):
    """Photos that no head learns from."""

    features: Tensor
    """[P, F] on the CPU."""
    labels: Tensor
    """[P] int64 nodes at any level."""
    observations: np.ndarray
    """[P] equal for photos of one subject."""


class Fit(NamedTuple):
    fitted: FittedHead
    calibration: Calibration
    exemplars: Exemplars


def fit(
    photos: HeadFitter,
    groups: np.ndarray,
    validation: Labelled | None = None,
    *,
    folds: list[Tensor] | None = None,
    start: Fit | None = None,
    checkpoint: Checkpoints | None = None,
) -> Fit:
    """Fit a head to `photos`, and calibrate it on `validation` and on out-of-fold predictions.

    `groups` [P] stay whole within a fold. `folds` replaces the usual folds, as positions, where
    the features themselves were learned from the other photos. `start` is an earlier fit to the
    same photos and tree, with other labels.
    """
    tree = photos.tree
    if validation is not None and tree.at_leaf(validation.labels.numpy()).sum() >= ENOUGH_HELD_OUT:
        folds = []
    elif folds is None:
        folds = held_out_folds(tree, photos.labels.numpy(), groups, 5, 15, photos.config.seed)
    fitted = photos.fit(start and start.fitted, checkpoint)
    return calibrated(fitted, photos, groups, folds, validation)


def calibrated(
    fitted: FittedHead,
    photos: HeadFitter,
    groups: np.ndarray,
    folds: list[Tensor],
    validation: Labelled | None,
) -> Fit:
    """Calibrate a head that was trained on `photos`, by whatever means."""
    tree, (head, targets, _) = photos.tree, fitted
    prototypes = photos.prototypes(head, targets)
    tracked = progress.track(folds, "Calibrating", len(folds))
    outputs = [_out_of_fold(photos, representative(tree, fold, targets)) for fold in tracked]
    if validation is not None:
        features = validation.features.to(photos.device).float()
        outputs.append(held_out_outputs(head, prototypes, features, *validation[1:]))
    if outputs or not (photos.names and photos.names.inverse_temperature):
        calibration = calibrate(tree, prototypes, outputs, photos.complete)
    else:
        calibration = _against_names(photos, photos.names, head, prototypes)
    fit_coarse_classes(calibration, photos, head, targets)
    fit_domain(calibration, photos, targets, groups)
    if in_folds := sum(map(len, folds)):
        share = in_folds / (in_folds + (len(validation.labels) if validation else 0))
        calibration.sibling_scale *= 1 + share * fold_bias(tree, photos.labels.numpy())
    return Fit(fitted, calibration, _exemplars(photos, targets))


def _out_of_fold(photos: HeadFitter, fold: Tensor) -> HeldOutOutputs:
    rows = torch.arange(len(photos.labels))
    with progress.listening(None):
        targets = photos.pseudo_labels(rows[~torch.isin(rows, fold)])
        head = photos.learn(targets, rough=True).head
    prototypes = photos.prototypes(head, targets)
    observations = (
        fold.numpy() if photos.observations is None else photos.observations[fold.numpy()]
    )
    features, labels = photos.source[fold], photos.labels[fold]
    return held_out_outputs(head, prototypes, features, labels, observations)


def _against_names(
    photos: HeadFitter, names: NamePrior, head: Head, prototypes: Tensor
) -> Calibration:
    """Without labels, a head is as sure as it agrees with the names, and promises nothing."""
    rows = torch.arange(0, len(photos.labels), len(photos.labels) // ENOUGH_HELD_OUT + 1)
    leaves = torch.from_numpy(photos.tree.leaves)[names.logits(rows).argmax(dim=1)]
    outputs = held_out_outputs(head, prototypes, photos.source[rows], leaves, rows.numpy())
    state = calibrate(photos.tree, prototypes, [outputs], photos.complete).state_dict()
    return Calibration.from_state({k: v for k, v in state.items() if not k.startswith("held_out")})


def _exemplars(photos: HeadFitter, targets: PseudoLabels) -> Exemplars:
    """A few photos per leaf: given labels first, then the surest inferred ones."""
    labels = targets.likeliest
    rows = (
        targets.weights[:, 0]
        .where(labels != targets.given, 2)
        .argsort(descending=True, stable=True)
    )
    rows = rows[photos.tree.at_leaf(labels[rows].numpy())]
    by_leaf, place = group_by_leaf(labels[rows])
    kept = rows[by_leaf[place < EXEMPLARS_PER_LEAF]]
    return Exemplars(photos.features[kept], labels[kept])
