"""Finished cells as one tidy table."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import pandas as pd

from .experiment import PHOTO_SETTINGS
from .grid import Cell

WHOLE_TREE = "all"
"""The `level` of a metric that belongs to no single level."""

_ALWAYS = ("recipe", "backbone", "method", "relabel", "degrade", "self_training", "coarse_policy")


class Result(NamedTuple):
    cell: Cell
    folder: str
    metrics: dict[str, Any]

    @property
    def settings(self) -> dict[str, Any]:
        """The config, in which a degradation experiment's plain run counts as one of its own."""
        return self.cell.config.to_dict() | {"degrade": self.cell.asked.get("degrade", False)}


def tidy(results: list[Result]) -> pd.DataFrame:
    """A row per cell, level and metric, with a column for each setting that the sweep gives."""
    asked = [key for result in results for key in result.cell.asked if key not in PHOTO_SETTINGS]
    names = list(dict.fromkeys(["dataset", *_ALWAYS, *asked, "seed"]))
    rows = []
    for result in results:
        settings = result.settings
        cell = [result.metrics["data"], *(settings[name] for name in names)]
        rows += [[*cell, *figure, result.folder] for figure in _figures(result.metrics)]
    return pd.DataFrame(rows, columns=["data", *names, "level", "metric", "value", "cell"])


def _figures(metrics: dict[str, Any]) -> Iterator[tuple[str, str, float]]:
    """Counts are left out, and so are the figures that no photo could measure."""
    groups = [(level["name"], level) for level in metrics["levels"]] + [(WHOLE_TREE, metrics)]
    for level, figures in groups:
        yield from ((level, name, v) for name, v in figures.items() if isinstance(v, float))
