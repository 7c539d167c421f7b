"""How far down its predicted path an answer may go, for the accuracy that was asked.

It needs no torch, so an exported model decides as the original does.
"""

import math
from typing import NamedTuple

import numpy as np

from hrn.errors import HrnError
from hrn.metrics.paths import Paths
from hrn.taxonomy import ROOT, Taxonomy

DEFAULT_ACCURACY = 0.95
CONFIDENCE = 0.97
"""The one-sided confidence level of the bound on the share of right answers. It is high because
many thresholds are tried on the same photos, and one of them may pass by luck."""

_FLOOR = {0.9: 0.5, 0.95: 0.8, 1.0: 1.0}
"""By accuracy asked, the least probability of an answer below the top level. Without it, the
many easy photos would pay for wild guesses on hard and unknown ones."""
_UNPROVEN_MISTAKES = 0.25
"""Without a bound, held-out answers may have only this share of the mistakes that are allowed."""
_STRICTEST = 0.9999
_STEPS = 30
_NO_ANSWER_COST = 25
"""A photo left without an answer costs as much as this many that stop a level higher."""

State = dict[str, np.ndarray]
"""How a model fared on held-out photos: `Calibration.held_out()`."""


class Thresholds(NamedTuple):
    """The least probability at which a node is given as the answer."""

    top: float
    deeper: float


def answers(paths: Paths, thresholds: Thresholds) -> np.ndarray:
    """[P] the deepest node on each path that is sure enough, or `ROOT`."""
    return np.where(_sure(paths.scores, thresholds), paths.nodes, ROOT).max(axis=1)


def thresholds_for(state: State, accuracy: float) -> Thresholds:
    """The thresholds that answer most deeply while at least `accuracy` of the answers are right.

    That must hold for a Clopper-Pearson bound on the held-out observations. Where it holds for no
    thresholds, every single answer must be at least that probable, and `shortfall` says so.
    """
    return _choose(state, accuracy)[0]


def shortfall(state: State, accuracy: float) -> str:
    """A warning where the held-out labels cannot support `accuracy`, and else nothing."""
    thresholds, bounded = _choose(state, accuracy)
    if bounded:
        return ""
    held = len(np.unique(state["held_out_observations"])) or len(state["held_out_scores"])
    needed = math.ceil(math.log(1 - CONFIDENCE) / math.log(accuracy))
    if not held:
        cause = (
            "No labelled photo was held out of this model's training, so its accuracy is unknown"
        )
        cure = f"Label at least {needed} observations, or add a val split, and train again."
    elif held >= needed:
        cause = (
            f"This model was wrong or unsure on too many of its {held:,} held-out observations to "
            f"promise that {100 * accuracy:g}% of its answers are right"
        )
        cure = "Label more, above all of the kinds that it confuses, or lower --accuracy."
    else:
        cause = (
            f"This model's {held:,} held-out observations are too few to promise that "
            f"{100 * accuracy:g}% of its answers are right"
        )
        cure = (
            f"The promise needs at least {needed:,} observations with a leaf label, and more for "
            "each mistake among them. Label more, or ask for a lower --accuracy."
        )
    return f"{cause}. Each answer needs a probability of {thresholds.deeper:.4g} instead. {cure}"


class _Outcome(NamedTuple):
    """How some thresholds would have answered the held-out photos."""

    right: float
    """The share of the answers."""
    size: float
    """Kish's effective sample size, if an observation's photos are right or wrong together."""
    worth: float

    @classmethod
    def of(cls, state: State, thresholds: Thresholds) -> "_Outcome":
        depth = _sure(state["held_out_scores"], thresholds).sum(axis=1)
        if not len(rows := np.flatnonzero(depth)):
            return cls(1, 0, -math.inf)
        right = state["held_out_right"][rows, depth[rows] - 1].mean()
        sizes = np.bincount(state["held_out_observations"][rows])
        return cls(right, len(rows) ** 2 / (sizes**2).sum(), _worth(depth))

    def proves(self, accuracy: float) -> bool:
        """Whether so few mistakes would be a rare piece of luck at a true share of `accuracy`."""
        size, mistakes = int(self.size), round((1 - self.right) * self.size)
        counts = np.arange(1, min(mistakes, size) + 1)
        ratios = np.log((size - counts + 1) / counts * (1 - accuracy) / accuracy)
        binomial = np.exp(size * math.log(accuracy) + np.append(0, ratios.cumsum()))
        return bool(binomial.sum() <= 1 - CONFIDENCE)


def _choose(state: State, accuracy: float) -> tuple[Thresholds, bool]:
    """The thresholds, and whether the held-out photos support them."""
    if not 0 < accuracy < 1:
        raise HrnError(f"--accuracy is a share between 0 and 1, such as 0.95, not {accuracy}.")
    floor = float(np.interp(accuracy, list(_FLOOR), list(_FLOOR.values())))
    if len(state["held_out_observations"]) < len(state["held_out_scores"]):
        return _estimated(state, accuracy, floor)
    options = (Thresholds(top, max(top, deeper)) for top in _from(0.5) for deeper in _from(floor))
    outcomes = {option: _Outcome.of(state, option) for option in dict.fromkeys(options)}
    if proven := [option for option, outcome in outcomes.items() if outcome.proves(accuracy)]:
        return max(proven, key=lambda option: outcomes[option].worth), True
    cautious = [Thresholds(least, least) for least in _from(max(accuracy, 0.5))]
    needed = 1 - _UNPROVEN_MISTAKES * (1 - accuracy)
    unrefuted = (option for option in cautious if _Outcome.of(state, option).right >= needed)
    return next(unrefuted, cautious[-1]), False


def _estimated(state: State, accuracy: float, floor: float) -> tuple[Thresholds, bool]:
    """The rule of model formats 1 and 2, which record no observations: an estimate, not a bound."""
    scores, strictest = state["held_out_scores"], max(accuracy, 0.5)
    if len(scores) < max(100, 1 / (1 - accuracy)):
        return Thresholds(strictest, strictest), False

    def worth(option: Thresholds) -> float:
        depth = _sure(scores, option).sum(axis=1)
        given = np.flatnonzero(depth), depth[depth > 0] - 1
        right, claimed = state["held_out_right"][given].sum(), scores[given].sum()
        enough = min(right, (right + claimed) / 2) >= (accuracy - 0.005) * len(given[0])
        return _worth(depth) if enough else -math.inf

    options = [
        Thresholds(top, deeper)
        for deeper in np.linspace(floor, strictest, 20).tolist()
        for top in np.linspace(0.5, deeper, 20).tolist()
    ]
    best = max(options, key=worth)
    return best if worth(best) > -math.inf else options[-1], True


def _worth(depth: np.ndarray) -> float:
    return float(depth.mean() - _NO_ANSWER_COST * (depth == 0).mean())


def _from(least: float) -> list[float]:
    """Rising thresholds, each a fixed share closer to 1."""
    return (1 - np.geomspace(1 - least, min(1 - least, 1 - _STRICTEST), _STEPS)).round(6).tolist()


def _sure(scores: np.ndarray, thresholds: Thresholds) -> np.ndarray:
    """[P, L] bool. Probabilities fall along a path, so the sure nodes are its first ones."""
    return scores >= np.where(np.arange(scores.shape[1]) == 0, thresholds.top, thresholds.deeper)


class ShiftWatch:
    """Notices a batch of photos that is unlike those that the model learned from."""

    def __init__(self, tree: Taxonomy) -> None:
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
