import numpy as np
import pytest
from scipy.stats import binom

from hrn import HrnError
from hrn.inference.decisions import Thresholds, answers, shortfall, thresholds_for
from hrn.metrics.paths import Paths
from hrn.taxonomy import ROOT


def held_out(count, seed, overconfidence=0.0):
    rng = np.random.default_rng(seed)
    scores = np.cumprod([rng.beta(30, 0.2, count), rng.beta(3, 0.6, count)], axis=0).T
    return {
        "held_out_scores": scores,
        "held_out_right": rng.random((count, 1)) < scores - overconfidence * (1 - scores),
        "held_out_observations": np.arange(count),
    }


def test_the_answer_is_the_deepest_sure_node():
    scores = np.array([[0.99, 0.95], [0.99, 0.6], [0.6, 0.6], [0.4, 0.3], [0.9, 0]])
    nodes = np.array([[0, 2]] * 4 + [[1, ROOT]])
    assert answers(Paths(nodes, scores), Thresholds(0.5, 0.9)).tolist() == [2, 0, 0, ROOT, 1]


@pytest.mark.parametrize("accuracy", [0.9, 0.95, 0.99])
@pytest.mark.parametrize(("count", "overconfidence"), [(100, 0.4), (700, 0), (700, 0.4)])
def test_new_photos_are_answered_at_least_as_accurately_as_asked(accuracy, count, overconfidence):
    new, achieved = held_out(20_000, 9, overconfidence), []
    for seed in range(5):
        thresholds = thresholds_for(held_out(count, seed, overconfidence), accuracy)
        levels = answers(Paths(np.tile([0, 1], (20_000, 1)), new["held_out_scores"]), thresholds)
        given = np.flatnonzero(levels != ROOT)
        achieved.append(new["held_out_right"][given, levels[given]].mean())
        assert (levels == 1).any()
    assert np.mean(achieved) >= accuracy and min(achieved) > accuracy - 0.02


@pytest.mark.parametrize("count", [68, 69, 110, 300])
@pytest.mark.parametrize("mistakes", [0, 1, 2, 7, 8])
def test_the_promise_is_a_binomial_bound(count, mistakes):
    state = {
        "held_out_scores": np.ones((count, 1)),
        "held_out_right": np.arange(count)[:, None] >= mistakes,
        "held_out_observations": np.arange(count),
    }
    assert (shortfall(state, 0.95) == "") == (binom.cdf(mistakes, count, 0.05) <= 0.03)


@pytest.mark.parametrize(("frames", "is_promised"), [(1, True), (4, False)])
def test_the_frames_of_an_observation_count_as_one(frames, is_promised):
    state = {
        "held_out_scores": np.ones((100, 1)),
        "held_out_right": np.ones((100, 1), bool),
        "held_out_observations": np.arange(100) // frames,
    }
    assert (shortfall(state, 0.95) == "") == is_promised


def test_mistakes_on_held_out_photos_raise_the_bar():
    good, bad = (thresholds_for(held_out(700, 0, doubt), 0.9) for doubt in (0, 2))
    assert bad.deeper > good.deeper


def test_too_few_labels_make_answers_cautious_and_say_what_would_help():
    assert thresholds_for(held_out(10, 0), 0.95).deeper >= 0.95
    assert "at least 69 observations" in shortfall(held_out(10, 0), 0.95)
    assert thresholds_for(held_out(700, 0), 0.95).deeper < 0.95


def test_without_a_bound_one_confident_mistake_raises_the_bar_above_it():
    state = {
        "held_out_scores": np.linspace(0.97, 0.999, 40)[:, None],
        "held_out_right": np.arange(40)[:, None] != 10,
        "held_out_observations": np.arange(40),
    }
    assert state["held_out_scores"][10] < thresholds_for(state, 0.95).top < 0.99


@pytest.mark.parametrize("accuracy", [95, 1, 0, float("nan")])
def test_accuracy_is_a_share(accuracy):
    with pytest.raises(HrnError, match="between 0 and 1"):
        thresholds_for(held_out(100, 0), accuracy)
