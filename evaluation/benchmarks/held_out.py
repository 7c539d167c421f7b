"""Holding whole leaves out of a model, and scoring it once they are added."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from hrn.data.collection import Collection
from hrn.encoders.embedding import embed
from hrn.metrics.paths import Paths, best_paths
from hrn.models.model import Model

from .scenarios import without_leaves


def never_seen(collection: Collection, leaves: np.ndarray) -> Collection:
    """Without `leaves` and their photos."""
    rest = collection.select(~np.isin(collection.nodes, leaves))
    return replace(without_leaves(rest, leaves), complete=collection.complete)


def shot_rows(collection: Collection, leaf: int, count: int, seed: int) -> np.ndarray:
    """The positions of `count` random training photos of `leaf`."""
    own = (collection.nodes == leaf) & (collection.table["split"] == "train").to_numpy()
    return np.random.default_rng([seed, leaf]).permutation(np.flatnonzero(own))[:count]


def features(model: Model, collection: Collection) -> Tensor:
    return embed(model.encoder, collection.photos)


def accuracy(model: Model, test: Collection) -> float:
    """The percentage of photos whose leaf is the predicted one, among all the model's leaves."""
    blocks = model.blocks(features(model, test))
    leaves = Paths.joined(best_paths(model.tree, block) for block in blocks).leaves
    truth = [model.tree.index(test.tree.paths[node]) for node in test.nodes]
    return 100 * float(np.mean(leaves == truth))
