"""Which differences between methods are more than chance, from their cells' predictions."""

from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hrn.data.collection import Collection
from hrn.data.sheets.writing import unescaped
from hrn.metrics.intervals import paired_bootstrap
from hrn.taxonomy import ROOT

COLUMNS = ["metric", "column", "method", "versus", "seeds", "difference", "low", "high"]


def read_outcomes(path: Path, test: Collection, metrics: dict[str, Any]) -> dict[str, pd.Series]:
    """By level, whether each test photo that reaches it was right, indexed by photo and group.

    Empty unless the predictions at `path` give the accuracies in `metrics`.
    """
    tree, truth = test.tree, test.tree.ancestors[test.nodes]
    names = np.array([*(nodes[-1] for nodes in tree.paths), ""], dtype=object)
    try:
        table = pd.read_csv(path, dtype=str, keep_default_na=False).rename(columns=unescaped)
        right = table[list(tree.levels)].map(unescaped).to_numpy() == names[truth]
    except (OSError, ValueError, KeyError):
        right = np.zeros(truth.shape, dtype=bool)
    if metrics["scored_on"] == "probabilities":  # one path, so a namesake elsewhere is wrong
        right = np.logical_and.accumulate(right, axis=1)
    index = pd.MultiIndex.from_frame(test.table[["image", "node", "group"]])
    outcomes = {}
    for at, level in enumerate(metrics["levels"]):
        outcomes[level["name"]] = own = pd.Series(right[:, at], index)[truth[:, at] != ROOT]
        if len(own) and not np.isclose(own.mean(), level["oa"], rtol=0):
            return {}
    return outcomes


def differences(values: pd.DataFrame) -> pd.DataFrame:
    """`COLUMNS`, with a row for each ordered pair of methods that were scored on the same photos.

    `values` has a row per cell and metric, with its `row` name, `column`, `seed` and `outcomes`.
    """
    found = []
    for place, rivals in values.dropna(subset="outcomes").groupby(["metric", "column"], sort=False):
        methods = {
            name: dict(zip(own["seed"], own["outcomes"], strict=True))
            for name, own in rivals.groupby("row", sort=False)
        }
        for (first, ours), (second, theirs) in combinations(methods.items(), 2):
            pairs = [(ours[seed], theirs[seed]) for seed in sorted(ours.keys() & theirs.keys())]
            if pairs and all(a.index.equals(b.index) for a, b in pairs):
                difference, low, high = paired_bootstrap(*_per_group(pairs))
                found.append((*place, first, second, len(pairs), difference, low, high))
                found.append((*place, second, first, len(pairs), -difference, -high, -low))
    return pd.DataFrame(found, columns=COLUMNS)


def _per_group(pairs: list[tuple[pd.Series, pd.Series]]) -> tuple[np.ndarray, np.ndarray]:
    """The first method's gain and the number of photos, each [seeds, groups]."""
    seeds = np.repeat(np.arange(len(pairs)), [len(a) for a, _ in pairs])
    groups, names = pd.factorize(
        np.concatenate([a.index.get_level_values("group") for a, _ in pairs])
    )
    gains, photos = np.zeros((2, len(pairs), len(names)))
    np.add.at(
        gains,
        (seeds, groups),
        np.concatenate([a.to_numpy(int) - b.to_numpy(int) for a, b in pairs]),
    )
    np.add.at(photos, (seeds, groups), 1)
    return gains, photos
