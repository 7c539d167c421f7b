"""Which training photos to hold out in turn, so that calibration needs no test photo."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from hrn.models.pseudo_labels import PseudoLabels
from hrn.taxonomy import ROOT, Taxonomy

ENOUGH_HELD_OUT = 700
"""More held-out leaf labels than this are not worth fitting another head."""
_FOLD_BIAS = 0.6


def held_out_folds(
    tree: Taxonomy, labels: np.ndarray, groups: np.ndarray, parts: int, coarse_parts: int, seed: int
) -> list[Tensor]:
    """Up to `parts` disjoint sets of positions, only as many as hold enough leaf labels.

    Each holds one in `parts` of every leaf's photos, and one in `coarse_parts` of a coarse
    label's. A group stays whole, and a leaf is never left without a photo to learn from.
    """
    photos = pd.DataFrame({"node": labels, "group": groups})[labels != ROOT]
    shuffled = photos.iloc[np.random.default_rng(seed).permutation(len(photos))]
    firsts = shuffled.drop_duplicates("group").sort_values("node", kind="stable")
    # Big collections need only a sliver, which also bounds the memory that the outputs take.
    thinning = max(1, len(photos) // (4 * parts * ENOUGH_HELD_OUT))
    turns = np.where(tree.at_leaf(firsts["node"].to_numpy()), parts, coarse_parts) * thinning
    fold_of_group = pd.Series(np.arange(len(firsts)) % turns, index=firsts["group"])
    photos = photos.assign(fold=photos["group"].map(fold_of_group))
    photos = photos[photos.groupby("node")["fold"].transform("nunique") > 1]
    folds, held_out = [], 0
    for fold, held in photos.groupby("fold"):
        if fold < parts and held_out < ENOUGH_HELD_OUT:
            folds.append(torch.tensor(held.index.to_numpy()))
            held_out += tree.at_leaf(held["node"].to_numpy()).sum()
    return folds


def fold_bias(tree: Taxonomy, labels: np.ndarray) -> float:
    """How much sharper among siblings a model may be than its folds show, as a share.

    A held-out photo's leaf has fewer labels than its rivals, which matters where labels are few.
    """
    counts = np.unique(labels[tree.at_leaf(labels)], return_counts=True)[1]
    return _FOLD_BIAS / float(np.median(counts))


def representative(tree: Taxonomy, fold: Tensor, targets: PseudoLabels) -> Tensor:
    """`fold` with fewer photos of the leaves that are labelled far more often than the others.

    Those are the easy ones, such as a family's only species, and would make a model overconfident.
    """
    given, at_leaf = targets.given.numpy(), tree.at_leaf(targets.given.numpy())
    photos = np.bincount(targets.likeliest.numpy() + 1, minlength=len(tree) + 1)[1:]
    rate = np.bincount(given[at_leaf], minlength=len(tree)) / photos.clip(min=1)
    usual = np.median(rate[rate > 0])
    luck = np.random.default_rng(0).random(len(given))
    return fold[torch.from_numpy(~at_leaf | (luck * rate[given] <= 1.5 * usual))[fold]]
