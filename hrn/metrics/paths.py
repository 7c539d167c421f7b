"""From scores over the nodes to a predicted node at each level. No model is involved."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from hrn.taxonomy import ROOT, Taxonomy


class Paths(NamedTuple):
    """Each photo's predicted node at every level."""

    nodes: np.ndarray
    """[P, L], with `ROOT` below a leaf that ends its branch early."""
    scores: np.ndarray
    """[P, L] those nodes' scores, with 0 for `ROOT`."""

    @classmethod
    def joined(cls, parts: Iterable["Paths"]) -> "Paths":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    @property
    def leaves(self) -> np.ndarray:
        """[P] the deepest node of each path; nodes are numbered from the top down."""
        return self.nodes.max(axis=1)

    @property
    def leaf_scores(self) -> np.ndarray:
        return self.scores[np.arange(len(self.nodes)), self.nodes.argmax(axis=1)]


def best_paths(tree: Taxonomy, probabilities: np.ndarray) -> Paths:
    """The path to a leaf that is expected to be right at the most levels."""
    # A leaf that ends early stands for the levels below it too.
    steps = np.maximum.accumulate(tree.ancestors[tree.leaves], axis=1)
    expected = sum(probabilities[:, nodes] for nodes in steps.T)
    return _with_scores(tree.ancestors[tree.leaves[np.argmax(expected, axis=1)]], probabilities)


def best_per_level(tree: Taxonomy, scores: np.ndarray) -> Paths:
    """Each level's best node on its own, as the paper scores. They need not lie on one path."""
    best = [nodes.start + scores[:, nodes].argmax(axis=1) for nodes in tree.slices]
    nodes = np.stack(best, axis=1)
    ended = np.logical_or.accumulate(tree.is_leaf[nodes], axis=1)
    nodes[:, 1:][ended[:, :-1]] = ROOT
    return _with_scores(nodes, scores)


def _with_scores(nodes: np.ndarray, scores: np.ndarray) -> Paths:
    return Paths(nodes, np.where(nodes == ROOT, 0, np.take_along_axis(scores, nodes, axis=1)))
