"""95% confidence intervals for accuracies, with groups of photos as the independent trials."""

import numpy as np
import pandas as pd

_Z = 1.959964
_RESAMPLES = 4000


def rates(
    classes: np.ndarray, right: np.ndarray, groups: np.ndarray, class_count: int
) -> pd.DataFrame:
    """A row per class: its number of `groups`, the `share` of its photos that are right, and
    Wilson's bounds `low` and `high`, which are NaN for a class without photos.

    The arrays have an entry per photo. The number of trials is Kish's effective sample size if a
    group's photos are right or wrong together: the number of groups where those are of one size,
    and less where a few large ones dominate.
    """
    pairs, sizes = np.unique(np.stack([classes, groups]), axis=1, return_counts=True)
    distinct, photos, squares = (
        np.bincount(pairs[0], w, class_count) for w in (None, sizes, sizes**2)
    )
    with np.errstate(invalid="ignore"):
        share = np.bincount(classes, right, class_count) / photos
        prior = _Z**2 * squares / photos**2
    margin = np.sqrt(prior * share * (1 - share) + prior**2 / 4)
    low, high = (((share + prior / 2 + side * margin) / (1 + prior)).clip(0, 1) for side in (-1, 1))
    return pd.DataFrame({"groups": distinct, "share": share, "low": low, "high": high})


def paired_bootstrap(gains: np.ndarray, photos: np.ndarray) -> tuple[float, float, float]:
    """One method's mean accuracy minus another's, and the bounds of its percentile interval.

    `photos` [S, G] counts the test photos of each seed and group, and `gains` [S, G] how many more
    of them the first method got right. Seeds and groups are both resampled.
    """
    seeds, rng = len(gains), np.random.default_rng(0)
    columns = np.concatenate([gains, photos]).astype(float)
    # Each method is granted one more group of the mean size. Without that, four photos, or one
    # burst, on which only one method is right would pass for a significant difference.
    size = photos.sum(axis=1) / (photos > 0).sum(axis=1)
    columns = np.column_stack([columns, np.r_[size, size], np.r_[-size, size]])
    # Groups with the same counts are interchangeable, so only their number is drawn.
    kinds, counts = np.unique(columns, axis=1, return_counts=True)
    totals = rng.multinomial(counts.sum(), counts / counts.sum(), _RESAMPLES) @ kinds.T
    per_seed = totals[:, :seeds] / np.maximum(totals[:, seeds:], 1)
    drawn = np.take_along_axis(per_seed, rng.integers(seeds, size=per_seed.shape), axis=1)
    low, high = np.quantile(drawn.mean(axis=1), [0.025, 0.975]).tolist()
    return float((gains.sum(axis=1) / photos.sum(axis=1)).mean()), low, high
