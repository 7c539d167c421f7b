"""How far down its predicted path an answer may go, for the accuracy that was asked."""

from typing import NamedTuple

import numpy as np

from hrn.errors import HrnError
from hrn.metrics.paths import Paths
from hrn.taxonomy import ROOT, Taxonomy

DEFAULT_ACCURACY = 0.95

_FEWEST_HELD_OUT = 100
_FLOOR = {0.9: 0.5, 0.95: 0.8, 1.0: 1.0}
"""By accuracy asked, the least probability of an answer below the top level. Without it, the
many easy photos would pay for wild guesses on hard and unknown ones."""
_FOLD_BIAS = 0.005
"""The folds' heads learned from fewer photos, and are about this much less right."""
_NO_ANSWER_COST = 25
"""A photo left without an answer costs as much as this many that stop short of a leaf."""


class Thresholds(NamedTuple):
    """The least probability at which a node is given as the answer."""

    top: float
    deeper: float


def answers(paths: Paths, thresholds: Thresholds) -> np.ndarray:
    """[P] the deepest node on each path that is sure enough, or `ROOT`."""
    return np.where(_sure(paths.scores, thresholds), paths.nodes, ROOT).max(axis=1)


class HeldOutPaths(NamedTuple):
    """How the model's paths fared on leaf-labelled photos that it had not learned from."""

    scores: np.ndarray
    """[T, L] probabilities along the predicted path."""
    right: np.ndarray
    """[T, L] bool."""

    def suffice_for(self, accuracy: float) -> bool:
        return len(self.scores) >= max(_FEWEST_HELD_OUT, 1 / (1 - accuracy))

    def thresholds(self, accuracy: float) -> Thresholds:
        """The thresholds that answer most deeply while `accuracy` of the answers are right.

        With too few trials to tell, every single answer must be that probable.
        """
        if not 0 < accuracy < 1:
            raise HrnError(f"--accuracy is a share between 0 and 1, such as 0.95, not {accuracy}.")
        strictest = max(accuracy, 0.5)
        cautious = Thresholds(strictest, strictest)
        if not self.suffice_for(accuracy):
            return cautious
        floor = np.interp(accuracy, list(_FLOOR), list(_FLOOR.values()))
        options = [
            Thresholds(float(top), float(deeper))
            for deeper in np.linspace(floor, strictest, 20)
            for top in np.linspace(0.5, deeper, 20)
        ]
        worths = [self._worth(option, accuracy) for option in options]
        return options[int(np.argmax(worths))] if max(worths) > -np.inf else cautious

    def _worth(self, thresholds: Thresholds, accuracy: float) -> float:
        depth = _sure(self.scores, thresholds).sum(axis=1)
        answered = np.flatnonzero(depth), depth[depth > 0] - 1
        # HeldOutPaths may go well by luck, so doing better than claimed counts only half.
        observed, claimed = self.right[answered].sum(), self.scores[answered].sum()
        estimate = min(observed, (observed + claimed) / 2)
        if estimate < (accuracy - _FOLD_BIAS) * len(answered[0]):
            return -np.inf
        return float(depth.mean() - _NO_ANSWER_COST * (depth == 0).mean())


def _sure(scores: np.ndarray, thresholds: Thresholds) -> np.ndarray:
    """[P, L] bool. Probabilities fall along a path, so the sure nodes are its first ones."""
    return scores >= np.where(np.arange(scores.shape[1]) == 0, thresholds.top, thresholds.deeper)


State = dict[str, np.ndarray]
"""How a model fared on held-out photos: `Calibration.held_out()`."""


def thresholds_for(state: State, accuracy: float) -> Thresholds:
    """The thresholds that answer most deeply while `accuracy` of the answers are right."""
    return HeldOutPaths(state["held_out_scores"], state["held_out_right"]).thresholds(accuracy)


def shortfall(state: State, accuracy: float) -> str:
    """A warning where the held-out labels cannot support `accuracy`, or nothing."""
    held = HeldOutPaths(state["held_out_scores"], state["held_out_right"])
    if held.suffice_for(accuracy):
        return ""
    return (
        f"This model had {len(held.scores)} held-out leaf labels, too few to calibrate answers "
        f"that are {accuracy:.1%} right. It is more cautious instead."
    )


class ShiftWatch:
    """Notices a batch of photos that is unlike those that the model learned from."""

    def __init__(self, tree: Taxonomy, state: State) -> None:
        self._top, self._photos, self._unfamiliar = tree.slices[0], 0, 0

    def see(self, probabilities: np.ndarray) -> None:
        """Take in a block [B, N]. Rows of NaN are left out."""
        familiar = probabilities[:, self._top].sum(axis=1)
        self._photos += int(np.isfinite(familiar).sum())
        self._unfamiliar += int((familiar < 0.5).sum())

    def warning(self) -> str:
        if self._unfamiliar < max(3, 0.2 * self._photos):
            return ""
        return f"{self._unfamiliar:,} of {self._photos:,} photos are unlike the training photos."
