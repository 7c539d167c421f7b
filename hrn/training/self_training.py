"""Inferring the leaves of coarse-labelled and unlabelled photos, within their label's subtree."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from hrn.models.targets import CANDIDATES, Targets
from hrn.taxonomy import Taxonomy
from hrn.training.unlisted import chance_listed
from hrn.training.whitening import Gaussians

ROUNDS = 6
SHARPNESS = 30.0
"""Cosines to the leaves' means are multiplied by this before the softmax."""
BALANCE = 0.8
"""How firmly the leaves' shares of the inferred photos are pulled towards their share of labels."""
NEIGHBOURS = 4
SMOOTH = 0.2
_MOST_IN_POOL = 2048


class _Pool(NamedTuple):
    """Photos with one coarse label, and what they are compared with."""

    rows: Tensor
    """[n] the photos."""
    columns: Tensor
    """[c] the leaves under the label that have labelled photos."""
    known: Tensor
    """[m] photos labelled with those leaves, thinned in the same proportion as `rows`."""


def fit_gaussians(tree: Taxonomy, points: Tensor, targets: Targets) -> Gaussians:
    """The leaves' Gaussians, from given leaf labels and inferred ones."""
    at_leaf = torch.from_numpy(tree.at_leaf(targets.given.numpy()))
    weights = targets.weights.clone()
    weights[at_leaf, 0] = 1
    return Gaussians.fit(points, _columns(tree, targets.leaves), weights, len(tree.leaves))


def infer_leaves(
    tree: Taxonomy, points: Tensor, labels: Tensor, rows: Tensor, complete: bool
) -> Targets:
    """Targets for the photos at `rows`, by expectation-maximisation on `points` [P, D].

    `labels` [P] are `ROOT` outside `rows`. Unless the tree is `complete`, a photo that seems to
    show an unlisted leaf keeps its coarse label.
    """
    targets = Targets.as_given(labels)
    label_columns = _columns(tree, labels)
    gaussians = fit_gaussians(tree, points, targets)
    label_counts = gaussians.counts
    pools = list(_pools(tree, labels.numpy(), rows.numpy()))
    all_listed = complete and bool(label_counts.all())
    listed = [torch.ones(len(pool.rows)) for pool in pools]
    for _ in range(ROUNDS if pools else 0):
        means = F.normalize(gaussians.means @ gaussians.whitener, dim=1)
        nearest = []
        for pool in pools:
            unit = F.normalize(points[torch.cat([pool.rows, pool.known])] @ gaussians.whitener)
            likeness = (unit[: len(pool.rows)] @ unit.T).fill_diagonal_(-2)
            nearest.append((unit[: len(pool.rows)] @ means[pool.columns].T, likeness))
        if not all_listed:
            listed = chance_listed([likeness for _, likeness in nearest])
        for pool, (cosines, likeness), chance in zip(pools, nearest, listed, strict=True):
            shares = _balanced(SHARPNESS * cosines, label_counts[pool.columns], chance)
            known = (label_columns[pool.known, None] == pool.columns).float()
            near = likeness.topk(min(NEIGHBOURS, likeness.shape[1] - 1), dim=1).indices
            shares = shares.lerp(torch.cat([shares, known])[near].mean(dim=1), SMOOTH)
            weights, best = shares.topk(min(CANDIDATES, len(pool.columns)), dim=1)
            leaves = torch.from_numpy(tree.leaves)[pool.columns[best]]
            targets.leaves[pool.rows, : best.shape[1]] = leaves
            targets.weights[pool.rows, : best.shape[1]] = weights * chance[:, None]
        gaussians = fit_gaussians(tree, points, targets)
    return targets


def _balanced(logits: Tensor, label_counts: Tensor, weights: Tensor) -> Tensor:
    """[n, c] a softmax in which no leaf takes far more photos than its labels suggest."""
    shares = logits.softmax(dim=1)
    expected = label_counts / label_counts.sum() * weights.sum()
    bias = torch.zeros(logits.shape[1])
    for _ in range(5):
        bias = BALANCE * (bias + ((expected + 1) / (weights @ shares + 1)).log())
        shares = (logits + bias).softmax(dim=1)
    return shares


def _pools(tree: Taxonomy, labels: np.ndarray, rows: np.ndarray) -> Iterator[_Pool]:
    """Each coarse label's photos, dealt into pools small enough to compare all with all."""
    rows = np.random.default_rng(0).permutation(rows)
    at_leaf = tree.at_leaf(labels[rows])
    coarse, labelled = rows[~at_leaf], rows[at_leaf]
    for label in np.unique(labels[coarse]):
        known = labelled[tree.contains(label, labels[labelled])]
        if not len(known):
            continue
        own = coarse[labels[coarse] == label]
        columns = _columns(tree, torch.from_numpy(np.unique(labels[known])))
        parts = min(len(own), -(-(len(own) + len(known)) // _MOST_IN_POOL))
        for part in range(parts):
            some = known[part % len(known) :: parts][:_MOST_IN_POOL]
            yield _Pool(torch.from_numpy(own[part::parts]), columns, torch.from_numpy(some))


def _columns(tree: Taxonomy, nodes: Tensor) -> Tensor:
    """Each leaf's position among the leaves; something harmless for other nodes."""
    return torch.searchsorted(torch.from_numpy(tree.leaves), nodes)
