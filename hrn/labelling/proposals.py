"""Proposing a leaf for each photo that has none, from the features and labels of all."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional as F

from hrn import progress
from hrn.fitting.head import HeadFitter
from hrn.fitting.self_training import fit_whitening
from hrn.graphs import gcn
from hrn.graphs.learned_graph import GraphSettings, train_gcn
from hrn.labelling.suspects import Suspects
from hrn.models.losses import IMPOSSIBLE, leaves_under
from hrn.models.pseudo_labels import PseudoLabels
from hrn.models.tree_index import TreeIndex
from hrn.taxonomy import ROOT, Taxonomy, coarse_groups

PHOTO_SETTINGS = GraphSettings(epochs=60, period=20, learned_share=0.5, triple_share=0.2)
_STRANGER = 1 / 3
"""A photo is a stranger below this share of the usual cosine to the nearest labelled photo."""
_MOST_FOR_USUAL = 1000


class Proposals(NamedTuple):
    leaves: np.ndarray
    """[P] int64 a leaf under each photo's label, or `ROOT` where none is proposed."""
    confidence: np.ndarray
    """[P] from 0 to 1, and 0 where none is proposed."""

    def doubting(self, suspects: Suspects, labels: np.ndarray) -> "Proposals":
        """A proposal is only as sure as the label that it lies under, and as its leaf's best label.

        Otherwise a mistyped name, as a leaf with one doubtful photo, would be proposed as certain.
        """
        trust = np.ones(len(labels), np.float32)
        trust[suspects.rows] = 1 - suspects.doubt
        best = pd.Series(trust).groupby(labels).max().reindex(self.leaves, fill_value=1)
        return self._replace(confidence=self.confidence * np.minimum(trust, best.to_numpy()))


Proposer = Callable[[HeadFitter, PseudoLabels], tuple[Tensor, Tensor]]
"""Gives [P] twice: each photo's likeliest leaf, and its chance."""


def propose(
    photos: HeadFitter, inferred: PseudoLabels, method: Proposer, given: np.ndarray
) -> Proposals:
    """Propose where a listed leaf fits. `inferred` are the targets of self-training.

    A softmax always picks something, so whether any leaf fits is judged alike for every method.
    Where a complete tree has settled a `given` [P] label on its only leaf, that leaf is certain.
    """
    leaves, chances = method(photos, inferred)
    fits = inferred.weights.sum(dim=1) >= 0.5
    if not photos.complete:
        fits &= ~_strangers(photos)
    settled = photos.labels != torch.from_numpy(given)
    leaves = photos.labels.where(settled, leaves.where(fits, ROOT))
    return Proposals(leaves.numpy(), (chances * fits + settled).clamp(max=1).numpy())


def score_proposals(
    tree: Taxonomy, given: np.ndarray, truth: np.ndarray, proposals: Proposals
) -> dict[str, Any]:
    """How many hidden leaves had rivals, and the share of those found. No proposal is a miss."""
    hidden = (given != truth) & (tree.leaf_counts[given] > 1)
    right = (proposals.leaves == truth)[hidden]
    return {"hidden": len(right), "accuracy": float(right.mean()) if len(right) else None}


def by_self_training(photos: HeadFitter, inferred: PseudoLabels) -> tuple[Tensor, Tensor]:
    return inferred.leaves[:, 0], inferred.weights[:, 0]


def by_graph(
    photos: HeadFitter, inferred: PseudoLabels, settings: GraphSettings, dense: bool = False
) -> tuple[Tensor, Tensor]:
    """Train a GCN on the photo graph. With `dense`, the rebuilt graph is the paper's."""
    tree, nodes, points = photos.tree, photos.labels.numpy(), photos.pca.points
    whitening = fit_whitening(tree, points, PseudoLabels.as_given(photos.labels))
    # As long as the neck makes them. Weight decay would outweigh what unit vectors teach.
    points = whitening.directions(points).mul_(points.shape[1] ** 0.5).to(photos.device)
    index, labels = TreeIndex(tree).to(photos.device), photos.labels.to(photos.device)
    graph = gcn.photo_graph(tree, nodes, points)
    rebuild = gcn.cosine_graph if dense else partial(gcn.rebuilt_photo_graph, tree, nodes)
    epochs = train_gcn(points, graph, index, labels, settings, photos.config.seed, rebuild)
    (last,) = deque(progress.track(epochs, "Training on the graph", settings.epochs), maxlen=1)
    has_labels, best = whitening.counts.to(photos.device) > 0, []
    for rows, logits in last.logits(torch.arange(len(labels), device=photos.device)):
        allowed = leaves_under(index, labels[rows]) & has_labels
        best.append(logits.masked_fill(~allowed, IMPOSSIBLE).softmax(dim=1).max(dim=1))
    chances, columns = map(torch.cat, zip(*best, strict=True))
    return index.leaves[columns].cpu(), chances.cpu() * inferred.weights.sum(dim=1)


METHODS: dict[str, Proposer] = {
    "self-training": by_self_training,
    "learned-graph": partial(by_graph, settings=PHOTO_SETTINGS),
    "fixed-graph": partial(by_graph, settings=replace(PHOTO_SETTINGS, learned_share=0)),
}


def _strangers(photos: HeadFitter) -> Tensor:
    """[P] bool: the photos that resemble no leaf-labelled photo under their label.

    Self-training notices an unlisted leaf by its many photos. A stray photo has no such company.
    """
    labels, unit = photos.labels.numpy(), F.normalize(photos.pca.points)
    known, strangers = unit[photos.tree.at_leaf(labels)], torch.zeros(len(unit), dtype=torch.bool)
    sample = known[:: len(known) // _MOST_FOR_USUAL + 1]
    usual = gcn.most_similar(sample, known, 2)[0][:, -1].median()
    for rows, under in coarse_groups(photos.tree, labels):
        strangers[rows] = gcn.most_similar(unit[rows], unit[under], 1)[0][:, 0] < _STRANGER * usual
    return strangers
