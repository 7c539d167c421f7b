"""Which training photos to hold out in turn, so that calibration needs no test photo."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from hrn.data.collection import Collection
from hrn.models.pseudo_labels import PseudoLabels
from hrn.taxonomy import ROOT, Taxonomy

ENOUGH_TRIALS = 700
"""More held-out leaf labels than this are not worth fitting another head."""
_HANDICAP = 0.6


def held_out_folds(train: Collection, parts: int, coarse_parts: int, seed: int) -> list[Tensor]:
    """Up to `parts` disjoint sets of positions, only as many as give enough trials.

    Each holds one in `parts` of every leaf's photos, and one in `coarse_parts` of a coarse
    label's. A group stays whole, and a leaf is never left without a photo to learn from.
    """
    tree, rng = train.tree, np.random.default_rng(seed)
    photos = train.table.loc[train.nodes != ROOT, ["node", "group"]]
    groups = photos.iloc[rng.permutation(len(photos))].drop_duplicates("group")
    groups = groups.sort_values("node", kind="stable")
    # Big collections need no more than a sliver, which also bounds the memory that trials take.
    thinning = max(1, len(photos) // (4 * parts * ENOUGH_TRIALS))
    turns = np.where(tree.at_leaf(groups["node"].to_numpy()), parts, coarse_parts) * thinning
    fold_of_group = pd.Series(np.arange(len(groups)) % turns, index=groups["group"])
    photos = photos.assign(fold=photos["group"].map(fold_of_group))
    photos = photos[photos.groupby("node")["fold"].transform("nunique") > 1]
    folds, trials = [], 0
    for fold, held in photos.groupby("fold"):
        if fold < parts and trials < ENOUGH_TRIALS:
            folds.append(torch.tensor(held.index.to_numpy()))
            trials += tree.at_leaf(held["node"].to_numpy()).sum()
    return folds


def handicap(train: Collection) -> float:
    """How much sharper among siblings a model may be than its folds show, as a share.

    A held-out photo's leaf has fewer labels than its rivals, which matters where labels are few.
    """
    counts = np.unique(train.nodes[train.tree.at_leaf(train.nodes)], return_counts=True)[1]
    return _HANDICAP / float(np.median(counts))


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
