"""The figures of the HRN paper, always with the data set and the protocol that they come from."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from .sections import AUPRC, COLUMNS, Section, accuracy_name

MEAN_OA, MEAN = "OA", "mean"
"""The figure and the column of a table of averages."""

_DATA_SETS = {"cub": "CUB-200-2011", "aircraft": "FGVC-Aircraft", "cars": "Stanford Cars"}
_AVERAGES, _BEST_REPORTED = 7, 8
_SOURCE = "From Chen et al. (2022)"
_PROTOCOL = "ResNet-50 at 448 px. The authors' code keeps the epoch that is best on the test split."


class Published(NamedTuple):
    title: str
    note: str
    figures: pd.DataFrame


def published_beside(section: Section, best_reported: bool) -> Published:
    """The figures for the benchmark, methods and ratios of `section`. There may be none."""
    dataset, degraded = section.settings["dataset"], section.settings["degrade"]
    rows, name = _published(), _DATA_SETS.get(dataset)
    rows = rows[(rows["dataset"] == dataset) & (rows["degrade"] == degraded)]
    rows = rows[rows["column"].isin(section.figures["column"])]
    title = f"Published: the whole of {name}{', degraded' if degraded else ''}"
    if best_reported:
        rows, title = rows[rows["table"] == _BEST_REPORTED], f"{title}, each paper's own recipe"
        note = f"{_SOURCE}, who quote the others."
    else:
        rows, title = rows[rows["table"] < _AVERAGES], f"{title}, paper recipe"
        rows, note = _in_order_of(section.figures, rows), f"{_SOURCE}: {_PROTOCOL}"
    if section.data != dataset:
        note += f" {section.data} is only a part of it, so the figures are not comparable."
    return Published(title, note, rows[COLUMNS].drop_duplicates())


def published_averages(ours: pd.DataFrame) -> Published:
    rows = _published()
    rows = rows[rows["table"] == _AVERAGES].assign(column=MEAN)
    rows = rows.replace({"figure": {accuracy_name("all"): MEAN_OA}})
    title = f"Published: mean over {', '.join(_DATA_SETS.values())} and degraded CUB, paper recipe"
    return Published(title, f"{_SOURCE}: {_PROTOCOL}", _in_order_of(ours, rows)[COLUMNS])


def _in_order_of(ours: pd.DataFrame, rows: pd.DataFrame) -> pd.DataFrame:
    """The `rows` whose figure and method `ours` has too."""
    return ours[["figure", "method"]].drop_duplicates().merge(rows)


@cache
def _published() -> pd.DataFrame:
    rows = pd.read_csv(Path(__file__).with_name("published.csv"))
    figure = rows["level"].map(accuracy_name).where(rows["metric"] == "oa", AUPRC)
    return rows.assign(figure=figure, variant="", column=rows["relabel"])
