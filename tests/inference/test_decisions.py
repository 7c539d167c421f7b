import numpy as np
import pytest

from hrn import HrnError
from hrn.inference.decisions import HeldOutPaths, Thresholds, answers
from hrn.metrics.paths import Paths
from hrn.taxonomy import ROOT


def calibrated_trials(count, seed, overconfidence=0.0):
    rng = np.random.default_rng(seed)
    scores = np.cumprod([rng.beta(30, 0.2, count), rng.beta(3, 0.6, count)], axis=0).T
    return HeldOutPaths(scores, rng.random((count, 1)) < scores - overconfidence * (1 - scores))


def test_the_answer_is_the_deepest_sure_node():
    scores = np.array([[0.99, 0.95], [0.99, 0.6], [0.6, 0.6], [0.4, 0.3], [0.9, 0]])
    nodes = np.array([[0, 2]] * 4 + [[1, ROOT]])
    assert answers(Paths(nodes, scores), Thresholds(0.5, 0.9)).tolist() == [2, 0, 0, ROOT, 1]


@pytest.mark.parametrize("accuracy", [0.9, 0.95, 0.99])
@pytest.mark.parametrize("overconfidence", [0, 0.4])
def test_new_photos_are_answered_as_accurately_as_asked(accuracy, overconfidence):
    thresholds = calibrated_trials(700, 0, overconfidence).thresholds(accuracy)
    new = calibrated_trials(20_000, 1, overconfidence)
    levels = answers(Paths(np.tile([0, 1], (20_000, 1)), new.scores), thresholds)
    given = np.flatnonzero(levels != ROOT)
    assert new.right[given, levels[given]].mean() > accuracy - 0.02
    assert (levels == 1).mean() > 0.25 and len(given) > 0.95 * 20_000


def test_trials_that_go_badly_raise_the_bar():
    good, bad = (calibrated_trials(700, 0, doubt).thresholds(0.9) for doubt in (0, 2))
    assert bad.deeper > good.deeper


def test_too_few_trials_make_every_answer_as_sure_as_asked():
    assert calibrated_trials(10, 0).thresholds(0.95) == (0.95, 0.95)
    assert calibrated_trials(700, 0).thresholds(0.95).deeper < 0.95


@pytest.mark.parametrize("accuracy", [95, 1, 0, float("nan")])
def test_accuracy_is_a_share(accuracy):
    with pytest.raises(HrnError, match="between 0 and 1"):
        calibrated_trials(100, 0).thresholds(accuracy)
