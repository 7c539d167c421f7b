"""Which training photos to hold out in turn, so that calibration needs no test photo."""

import numpy as np
import pandas as pd

from hrn.data.collection import Collection
from hrn.taxonomy import ROOT

ENOUGH_TRIALS = 700
"""More held-out leaf labels than this are not worth fitting another head."""


def held_out_folds(train: Collection, parts: int, coarse_parts: int, seed: int) -> list[np.ndarray]:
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
            folds.append(held.index.to_numpy(copy=True))
            trials += tree.at_leaf(held["node"].to_numpy()).sum()
    return folds
