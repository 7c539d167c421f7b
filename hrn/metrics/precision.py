"""Exact average precision, for more photos and nodes than fit in memory at once.

Average precision is the mean, over the positives, of the precision at each one's score. So it
takes only the positives' scores and, for each, a count of all the scores at or above it.
"""

import numpy as np


class AveragePrecision:
    """Average precision within each of several groups of scores, which must not be negative."""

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
