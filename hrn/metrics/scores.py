"""The figures of a run. They see only the tree, the truth, and scores or answers."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pandas as pd

from hrn.metrics.intervals import rates
from hrn.metrics.paths import Paths
from hrn.taxonomy import ROOT, Taxonomy

CALIBRATION_BINS = 15

Blocks = Callable[[], Iterable[np.ndarray]]
"""Yields scores [P, N] in blocks of rows, the same ones each time that it is called."""


def compute_metrics(
    tree: Taxonomy, truth: np.ndarray, paths: Paths, blocks: Blocks
) -> dict[str, Any]:
    """Score predicted `paths` against `truth` [P], each photo at the levels that its truth reaches.

    A figure that no photo can measure is None.
    """
    true_paths = tree.ancestors[truth]
    reached = true_paths != ROOT
    right = reached & (paths.nodes == true_paths)
    per_node, pooled = _average_precisions(tree, truth, blocks)
    levels = [
        {
            "name": name,
            "oa": _mean(right[reached[:, level], level]),
            "map": _mean(per_node[nodes][~np.isnan(per_node[nodes])]),
            "count": int(reached[:, level].sum()),
        }
        for level, (name, nodes) in enumerate(zip(tree.levels, tree.slices, strict=True))
    ]
    confidence, correct = leaf_outcomes(tree, truth, paths)
    return {
        "levels": levels,
        "auprc": pooled,
        "full_path_accuracy": _mean((right == reached).all(axis=1)[truth != ROOT]),
        "inconsistency": _mean(_off_one_path(tree, paths.nodes)),
        "calibration_error": calibration_error(confidence, correct),
        "leaf_accuracy": _mean(correct),
        "mistake_severity": _mistake_severity(tree, truth, paths.leaves),
        **_hierarchical(right, reached, (paths.nodes != ROOT) & _checkable(tree, truth)),
    }


def leaf_outcomes(tree: Taxonomy, truth: np.ndarray, paths: Paths) -> tuple[np.ndarray, np.ndarray]:
    """The predicted leaf's score and whether it is right, for the photos whose truth is a leaf."""
    known = tree.at_leaf(truth)
    return paths.leaf_scores[known], (paths.leaves == truth)[known]


def reliability(confidence: np.ndarray, correct: np.ndarray) -> np.ndarray:
    """[3, bins]: each confidence bin's count, summed confidence and number right."""
    bins = np.clip(np.ceil(confidence * CALIBRATION_BINS).astype(int) - 1, 0, CALIBRATION_BINS - 1)
    return np.stack([np.bincount(bins, w, CALIBRATION_BINS) for w in (None, confidence, correct)])


def calibration_error(confidence: np.ndarray, correct: np.ndarray) -> float | None:
    _, claimed, achieved = reliability(confidence, correct)
    return float(np.abs(claimed - achieved).sum() / len(correct)) if len(correct) else None


def answer_metrics(tree: Taxonomy, truth: np.ndarray, answers: np.ndarray) -> dict[str, Any]:
    """How often `answers` [P] are right where the truth can tell, and how deep they go."""
    judged, right = judge_answers(tree, truth, answers)
    return {
        "right": _mean(right[judged]),
        "leaf_share": _mean(tree.at_leaf(answers)),
        "no_answer": _mean(answers == ROOT),
        "mean_depth": _mean(tree.depth(answers)),
    }


def judge_answers(
    tree: Taxonomy, truth: np.ndarray, answers: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Masks of the answers that the truth can judge, and of the right ones. The arrays broadcast.

    `ROOT` is no answer, and one that lies below a coarse truth cannot be judged.
    """
    right = tree.contains(answers, truth)
    return (answers != ROOT) & (right | ~tree.contains(truth, answers)), right


def node_precision(
    tree: Taxonomy, truth: np.ndarray, answers: np.ndarray, groups: np.ndarray
) -> pd.DataFrame:
    """Each node's `rates`: how often a photo that is answered at or under it truly lies there."""
    claimed = tree.ancestors[answers]
    judged, right = judge_answers(tree, truth[:, None], claimed)
    return rates(claimed[judged], right[judged], groups[judged.nonzero()[0]], len(tree))


def node_recall(
    tree: Taxonomy, truth: np.ndarray, answers: np.ndarray, groups: np.ndarray
) -> pd.DataFrame:
    """Each node's `rates`: how often a photo that lies at or under it is answered there."""
    true = tree.ancestors[truth]
    found, reached = true == tree.ancestors[answers], true != ROOT
    return rates(true[reached], found[reached], groups[reached.nonzero()[0]], len(tree))


def _mean(values: np.ndarray) -> float | None:
    return float(values.mean()) if len(values) else None


def _average_precisions(
    tree: Taxonomy, truth: np.ndarray, blocks: Blocks
) -> tuple[np.ndarray, float | None]:
    """Each node's average precision, and that of all photo-node pairs pooled."""

    def with_truth() -> Iterable[tuple[np.ndarray, np.ndarray]]:
        done = 0
        for scores in blocks():
            yield scores, truth[done : done + len(scores)]
            done += len(scores)

    true_paths = tree.ancestors[truth]
    on_path = [np.take_along_axis(s, tree.ancestors[t], axis=1) for s, t in with_truth()]
    nodes, positives = true_paths[true_paths != ROOT], np.concatenate(on_path)[true_paths != ROOT]
    per_node = AveragePrecision(nodes, positives, len(tree))
    pooled = AveragePrecision(np.zeros_like(nodes), positives, 1)
    for scores, labels in with_truth():
        known = tree.level < tree.depth(labels)[:, None]
        rows, columns = np.nonzero(known & (scores >= per_node.lowest))
        per_node.count(columns, scores[rows, columns])
        relevant = np.sort(scores[known & (scores >= pooled.lowest)])
        pooled.count(np.zeros(len(relevant), dtype=np.int64), relevant)
    return per_node.result(), float(pooled.result()[0]) if len(nodes) else None


class AveragePrecision:
    """Average precision within each of several groups of scores, which must not be negative.

    It is the mean, over the positives, of the precision at each one's score. So it needs only a
    count of the scores at or above each positive's, and never holds all scores at once.
    """

    def __init__(self, groups: np.ndarray, scores: np.ndarray, group_count: int) -> None:
        """Start from the group and the score of every positive."""
        self._keys = np.sort(_keys(groups, scores))
        self._groups = self._keys >> 32
        self._counts = np.zeros(len(self._keys), dtype=np.int64)
        self.lowest = np.full(group_count, np.inf, dtype=np.float32)
        """Each group's lowest positive score. Scores under it make no difference."""
        np.minimum.at(self.lowest, groups, scores)

    def count(self, groups: np.ndarray, scores: np.ndarray) -> None:
        """Take in scores at or above their group's `lowest`, the positives' own among them."""
        highest_reached = np.searchsorted(self._keys, _keys(groups, scores), side="right") - 1
        self._counts += np.bincount(highest_reached, minlength=len(self._keys))

    def result(self) -> np.ndarray:
        """Each group's average precision; NaN for one without positives."""
        first = np.searchsorted(self._keys, self._keys)
        end = np.searchsorted(self._groups, self._groups, side="right")
        counted = np.append(0, np.cumsum(self._counts))
        precision = (end - first) / (counted[end] - counted[first])
        positives = np.bincount(self._groups, minlength=len(self.lowest))
        with np.errstate(invalid="ignore"):
            return np.bincount(self._groups, precision, len(self.lowest)) / positives


def _keys(groups: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Integers that sort by group and then by score, as a float's bits do unless it is negative."""
    return groups.astype(np.int64) << 32 | np.abs(scores, dtype=np.float32).view(np.int32)


def _off_one_path(tree: Taxonomy, nodes: np.ndarray) -> np.ndarray:
    """[P] bool: whether some level's answer is no child of the answer above it."""
    below = nodes[:, 1:]
    return ((below != ROOT) & (tree.parent[below] != nodes[:, :-1])).any(axis=1)


def _mistake_severity(tree: Taxonomy, truth: np.ndarray, leaves: np.ndarray) -> float | None:
    """Among wrong leaves, the mean height of the common ancestor above the true leaf."""
    wrong = tree.at_leaf(truth) & (leaves != truth)
    true_paths = tree.ancestors[truth[wrong]]
    return _mean(((true_paths != tree.ancestors[leaves[wrong]]) & (true_paths != ROOT)).sum(axis=1))


def _checkable(tree: Taxonomy, truth: np.ndarray) -> np.ndarray:
    """[P, L] bool: where a predicted node can be judged. Below a coarse truth it cannot."""
    return (tree.ancestors[truth] != ROOT) | tree.at_leaf(truth)[:, None]


def _hierarchical(right: np.ndarray, true: np.ndarray, predicted: np.ndarray) -> dict[str, Any]:
    """Precision, recall and F of the predicted nodes against the true path's, pooled."""
    hits, claimed, wanted = int(right.sum()), int(predicted.sum()), int(true.sum())
    return {
        "hierarchical_precision": hits / claimed if claimed else None,
        "hierarchical_recall": hits / wanted if wanted else None,
        "hierarchical_f": 2 * hits / (claimed + wanted) if wanted else None,
    }
