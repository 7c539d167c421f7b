"""Inferring the leaves of coarse-labelled and unlabelled photos, within their label's subtree."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hrn.config import HeadSettings
from hrn.fitting.unlisted import Neighbourhoods, chance_listed
from hrn.fitting.whitening import Whitening
from hrn.models.pseudo_labels import CANDIDATES, PseudoLabels
from hrn.taxonomy import Taxonomy, coarse_groups

ROUNDS = 6
INVERSE_TEMPERATURE = 25.0
"""Cosines to the leaves' means are multiplied by this before the softmax."""
BALANCE = 0.8
"""How firmly a leaf's share of the inferred photos is pulled towards its share of the labels."""

_WARM_ROUNDS = 2
_MOST_IN_POOL = 2048
_SHRINKAGE = HeadSettings().self_training_shrinkage

Prior = Callable[[Tensor, Tensor], Tensor]
"""From positions of photos [n] and of leaves [c] to logits [n, c] that are known beforehand."""


class _Pool(NamedTuple):
    """Photos with one coarse label, and what they are compared with."""

    rows: Tensor
    """[n] the photos."""
    columns: Tensor
    """[c] the leaves under the label that have labelled photos."""
    known: Tensor
    """[m] photos labelled with those leaves, thinned in the same proportion as `rows`."""


def fit_whitening(
    tree: Taxonomy,
    points: Tensor,
    targets: PseudoLabels,
    shrinkage: float = _SHRINKAGE,
) -> Whitening:
    """The leaves' Whitening, from given leaf labels and each other photo's likeliest leaf.

    A photo shared between siblings would make their difference count as spread within a leaf.
    Whitening would shrink it, more photos would be shared, and the siblings would merge.
    """
    weights = targets.weights[:, 0].where(~torch.from_numpy(tree.at_leaf(targets.given.numpy())), 1)
    columns = leaf_columns(tree, targets.leaves[:, 0])
    return Whitening.fit(points, columns, weights, len(tree.leaves), shrinkage)


def infer_leaves(
    tree: Taxonomy,
    points: Tensor,
    labels: Tensor,
    rows: Tensor,
    complete: bool,
    shrinkage: float = _SHRINKAGE,
    start: PseudoLabels | None = None,
    prior: Prior | None = None,
) -> PseudoLabels:
    """PseudoLabels for the photos at `rows`, by expectation-maximisation on `points` [P, D].

    `labels` [P] are `ROOT` outside `rows`. Unless the tree is `complete` and every leaf has a
    label, a photo that looks like none of the labelled leaves keeps its coarse label. From
    `start`, the pseudo-labels of an earlier fit to the same photos, fewer rounds are needed.
    """
    targets, leaves = PseudoLabels.as_given(labels), torch.from_numpy(tree.leaves)
    pools = list(_pools(tree, labels.numpy(), rows.numpy()))
    listed = [torch.ones(len(pool.rows)) for pool in pools]
    label_counts = (
        labels[tree.at_leaf(labels.numpy())].bincount(minlength=len(tree))[leaves].float()
    )
    if start is not None:
        for pool in pools:
            targets.leaves[pool.rows, 0] = best = start.leaves[pool.rows, 0]
            allowed = torch.isin(best, leaves[pool.columns])
            targets.weights[pool.rows, 0] = start.weights[pool.rows, 0] * allowed
    for _ in range((_WARM_ROUNDS if start else ROUNDS) if pools else 0):
        whitening = fit_whitening(tree, points, targets, shrinkage)
        if not (complete and label_counts.all()):
            listed = chance_listed([_neighbourhoods(pool, points, whitening) for pool in pools])
        means = whitening.directions(whitening.means)
        for pool, chance in zip(pools, listed, strict=True):
            cosines = whitening.directions(points[pool.rows]) @ means[pool.columns].T
            logits = INVERSE_TEMPERATURE * cosines + (
                prior(pool.rows, pool.columns) if prior else 0
            )
            shares = _balanced(logits, label_counts[pool.columns], chance)
            weights, best = shares.topk(min(CANDIDATES, len(pool.columns)), dim=1)
            targets.leaves[pool.rows, : best.shape[1]] = leaves[pool.columns[best]]
            targets.weights[pool.rows, : best.shape[1]] = weights * chance[:, None]
    return targets


def _neighbourhoods(pool: _Pool, points: Tensor, whitening: Whitening) -> Neighbourhoods:
    coarse, known = (whitening.directions(points[rows]) for rows in (pool.rows, pool.known))
    return Neighbourhoods.of(coarse, known)


def _balanced(logits: Tensor, label_counts: Tensor, weights: Tensor) -> Tensor:
    """[n, c] a softmax in which no leaf takes far more of the photos than its labels suggest.

    Otherwise a leaf whose few labels lie near the middle of its family swallows its siblings.
    """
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
    for group in coarse_groups(tree, labels[rows]):
        own, known = (torch.from_numpy(rows[positions]) for positions in group)
        columns = leaf_columns(tree, torch.from_numpy(labels)[known].unique())
        parts = -(-(len(own) + len(known)) // _MOST_IN_POOL)
        for part in range(min(parts, len(own))):
            yield _Pool(own[part::parts], columns, known[part % len(known) :: parts])


def leaf_columns(tree: Taxonomy, nodes: Tensor) -> Tensor:
    """Each leaf's position among the leaves; something harmless for other nodes."""
    return torch.searchsorted(torch.from_numpy(tree.leaves), nodes.contiguous())
