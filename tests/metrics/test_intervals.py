import numpy as np
import pytest
from scipy import stats

from hrn.metrics.intervals import paired_bootstrap, rates


@pytest.mark.parametrize(("right", "trials"), [(0, 1), (3, 3), (7, 20), (950, 1000)])
def test_wilsons_interval_matches_scipy(right, trials):
    wanted = stats.binomtest(right, trials).proportion_ci(method="wilson")
    groups = np.arange(trials).repeat(3)
    found = rates(np.zeros_like(groups), groups < right, groups, 1).iloc[0]
    assert tuple(found) == pytest.approx((trials, right / trials, *wanted), abs=1e-6)


def test_a_group_is_one_trial_and_a_large_one_counts_against_the_rest():
    classes = np.repeat([0, 1, 3], [6, 3, 10])
    groups = np.array([0, 0, 0, 1, 1, 1, 0, 1, 2, *[5] * 9, 6])
    found, trials = rates(classes, classes >= 0, groups, 4), np.array([2, 3, np.nan, 100 / 82])
    assert list(found["groups"]) == [2, 3, 0, 2]
    assert list(found["low"]) == pytest.approx(trials / (trials + 1.96**2), abs=1e-4, nan_ok=True)


def test_the_paired_interval_matches_scipys_bootstrap_of_groups():
    rng = np.random.default_rng(0)
    photos = rng.integers(1, 6, 500)
    gains = photos * rng.choice([-1, 0, 1], 500, p=[0.1, 0.7, 0.2])
    wanted = stats.bootstrap(
        (gains, photos),
        lambda gains, photos, axis: gains.sum(axis) / photos.sum(axis),
        paired=True,
        method="percentile",
        rng=rng,
    ).confidence_interval
    difference, *bounds = paired_bootstrap(gains[None], photos[None])
    assert difference == gains.sum() / photos.sum()
    assert bounds == pytest.approx(tuple(wanted), abs=0.004)


@pytest.mark.parametrize("groups", [1, 10, 300])
def test_equal_methods_are_seldom_told_apart(groups):
    gains = np.random.default_rng(0).choice([-4, 0, 4], (200, 1, groups), p=[0.1, 0.8, 0.1])
    bounds = np.array([paired_bootstrap(own, np.full(own.shape, 4))[1:] for own in gains])
    assert ((bounds[:, 0] > 0) | (bounds[:, 1] < 0)).mean() <= 0.075


def test_one_lucky_seed_is_not_significant():
    gains = np.zeros((3, 1000))
    gains[0, :300] = 1
    assert paired_bootstrap(gains, np.ones_like(gains))[1] <= 0
    assert paired_bootstrap(gains[[0, 0, 0]], np.ones_like(gains))[1] > 0.25
