"""Finding given labels that look wrong, by judging each photo without its own label."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hrn.fitting.head import HeadFitter
from hrn.fitting.self_training import fit_whitening
from hrn.models.losses import IMPOSSIBLE, leaves_under
from hrn.models.pseudo_labels import PseudoLabels
from hrn.models.tree_index import TreeIndex
from hrn.taxonomy import ROOT

DOUBT = 0.9
"""A label is listed once the leaves outside it are this likely."""
_INVERSE_TEMPERATURE = 30.0
_FOLDS = 5
_ROWS_AT_ONCE = 2048


class Suspects(NamedTuple):
    """S photos whose label looks wrong, the most doubtful first."""

    rows: np.ndarray
    """[S] their positions."""
    looks_like: np.ndarray
    """[S] the likeliest leaf outside the label."""
    doubt: np.ndarray
    """[S] the chance of all the leaves outside the label."""


def find_suspects(photos: HeadFitter, inferred: PseudoLabels) -> Suspects:
    """Compare each fold's photos with the leaves' means over the other folds."""
    labels, index, found = photos.labels, TreeIndex(photos.tree), []
    # Dealt in order of label, so that each leaf's photos spread over the folds.
    in_order = labels.argsort(stable=True)
    for fold in range(_FOLDS):
        held = in_order[fold::_FOLDS]
        others = inferred._replace(
            given=labels.index_fill(0, held, ROOT), weights=inferred.weights.index_fill(0, held, 0)
        )
        whitening = fit_whitening(photos.tree, photos.pca.points, others)
        means = whitening.directions(whitening.means)
        for rows in held[labels[held] != ROOT].split(_ROWS_AT_ONCE):
            cosines = whitening.directions(photos.pca.points[rows]) @ means.T
            allowed = leaves_under(index, labels[rows])
            found.append(
                (rows, *_against(_INVERSE_TEMPERATURE * cosines, allowed, whitening.counts > 0))
            )
    rows, columns, log_odds = map(torch.cat, zip(*found, strict=True))
    order = log_odds.argsort(descending=True, stable=True)
    order = order[log_odds[order].sigmoid() >= DOUBT]
    fields = rows, index.leaves[columns], log_odds.sigmoid()
    return Suspects(*(field[order].numpy() for field in fields))


def _against(logits: Tensor, allowed: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
    """[B] twice: the best column that is not `allowed` [B, C], and the log-odds of all such.

    A label with no `known` [C] leaf under it has nothing to be compared with, and is not doubted.
    """
    inside = logits.masked_fill(~(allowed & known), IMPOSSIBLE).logsumexp(dim=1)
    outside = logits.masked_fill(allowed | ~known, IMPOSSIBLE)
    log_odds = outside.logsumexp(dim=1) - inside
    return outside.argmax(dim=1), log_odds.where((allowed & known).any(dim=1), IMPOSSIBLE)
