"""Zero-shot pseudo-labels for the labeller, cheap enough to fit again after each answer."""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from hrn.labelling.journal import NOT_A_SUBJECT
from hrn.labelling.predictions import Embedding
from hrn.models.calibration import CLIP_INVERSE_TEMPERATURE
from hrn.taxonomy import ROOT, Taxonomy

LEAST_CHANCE = 0.5
ROOM = 2
"""Leaves without a label may take this many times the share that `unseen_share` estimates."""
_MOST_LABELS = 200


class Names(NamedTuple):
    """What the names of a tree's leaves say about photos."""

    weights: Tensor
    """[leaves, D + 1] from a point to zero-shot logits. The last column is the bias."""
    accuracy: float
    """How often the likeliest name agrees with a label, by Laplace's rule of succession."""

    @classmethod
    def fit(
        cls, tree: Taxonomy, texts: np.ndarray | None, labels: np.ndarray, embedding: Embedding
    ) -> Self | None:
        """From the leaves' `texts` [leaves, J], at the temperature that fits the `labels` [P]."""
        if texts is None or embedding.to_texts is None:
            return None
        weights = torch.from_numpy(texts @ embedding.to_texts.T)
        plain = cls(weights, 0)
        rows = np.flatnonzero((labels != ROOT) & (labels != tree.index(NOT_A_SUBJECT)))
        rows = rows[:: len(rows) // _MOST_LABELS + 1]
        cosines = plain.logits(torch.from_numpy(embedding.points[rows]))
        best = tree.leaves[cosines.argmax(dim=1).numpy()]
        right = tree.contains(labels[rows], best)
        under = torch.from_numpy(tree.contains(labels[rows, None], tree.leaves))

        def log_posterior(scale: float) -> float:
            likelihoods = ((scale * cosines).softmax(dim=1) * under).sum(dim=1) + 1e-3 / len(texts)
            return float(likelihoods.log().sum()) - 2 * (scale / CLIP_INVERSE_TEMPERATURE - 1) ** 2

        scale = max(np.linspace(0, 1.5 * CLIP_INVERSE_TEMPERATURE, 7).tolist(), key=log_posterior)
        accuracy = (right.sum() + 1) / (len(rows) + 2)
        return cls(scale * weights, accuracy) if scale else None

    def logits(self, points: Tensor) -> Tensor:
        """[B, leaves]"""
        return F.linear(points, self.weights[:, :-1], self.weights[:, -1])

    def seeds(
        self, tree: Taxonomy, labels: np.ndarray, embedding: Embedding, rows: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """[B] twice: a pseudo-label for each photo at `rows`, and its confidence or else 0."""
        logits = self.logits(torch.from_numpy(embedding.points[rows]))
        chance, best = (part.numpy() for part in logits.softmax(dim=1).max(dim=1))
        leaves = tree.leaves[best]
        sure = (chance >= LEAST_CHANCE) & tree.contains(labels[rows], leaves)
        sure &= leaves != tree.index(NOT_A_SUBJECT)
        # A checklist names many leaves that no photo shows. Of those without a label, the
        # commonest are believed, as far as the labels leave room for them.
        is_known = np.isin(leaves, labels)
        new, sizes = np.unique(leaves[sure & ~is_known], return_counts=True)
        order = np.argsort(-sizes, kind="stable")
        room = ROOM * unseen_share(np.bincount(labels[tree.at_leaf(labels)])) * len(embedding.pool)
        # That estimate needs labels drawn at random, and people confirm one kind at a time. But
        # photos of labelled leaves get those names at the rate `accuracy`, which bounds them.
        room = max(room, len(rows) - is_known.sum() / self.accuracy)
        sure &= ~np.isin(leaves, new[order[sizes[order].cumsum() > room]])
        return leaves, self.accuracy * chance * sure


def unseen_share(label_counts: np.ndarray) -> float:
    """Good and Turing's estimate of the share of photos whose class has no label."""
    return ((label_counts == 1).sum() + 1) / (label_counts.sum() + 1)
