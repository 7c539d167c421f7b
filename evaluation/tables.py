"""The paper's tables: a row per figure and method, a column per ratio, as mean and spread."""

from typing import NamedTuple

import pandas as pd

from .experiment import Experiment
from .published import MEAN, MEAN_OA, Published, published_averages, published_beside
from .results import Result
from .sections import AUPRC, Section, row_name, sections_of

TEXT_COLUMNS = 2
"""A table's first columns name the figure and the method. The others hold figures."""

_FLATTERED = "DINOv2's pre-training flatters it on this data set."


class Entry(NamedTuple):
    text: str
    best: bool = False
    """Whether no other method has a higher mean in this figure and column."""


class Table(NamedTuple):
    title: str
    note: str
    header: list[str]
    groups: list[list[list[Entry]]]
    """The rows of each figure."""


def tables_of(results: list[Result], experiment: Experiment) -> list[Table]:
    """Ours, each followed by the published one for the same benchmark."""
    sections, tables = sections_of(results), []
    for section in sections:
        tables.append(_table(section.title, _note(section), section.figures))
        tables += _published(published_beside(section, experiment.best_reported))
    if experiment.averages and sections:
        averages = _averages(sections)
        title = f"Mean over: {'; '.join(section.title for section in sections)}"
        note = "The mean of each table's mean over its levels, ratios and seeds."
        tables += [_table(title, note, averages), *_published(published_averages(averages))]
    return tables


def summary(figures: pd.DataFrame) -> pd.DataFrame:
    """The `mean`, `std` and `count` over the seeds, in the order in which things first appear."""
    keys = ["figure", "method", "variant", "column"]
    return figures.groupby(keys, sort=False)["value"].agg(["mean", "std", "count"]).reset_index()


def _published(published: Published) -> list[Table]:
    return [_table(*published, decimals=2)] if len(published.figures) else []


def _note(section: Section) -> str:
    seeds = summary(section.figures)["count"].max()
    spread = f"Mean ± standard deviation of {seeds} seeds." if seeds > 1 else "One seed."
    flattered = section.settings["dataset"] and "dinov2" in section.settings["backbone"]
    return f"{', '.join(section.conditions)}. {spread}" + (f" {_FLATTERED}" if flattered else "")


def _averages(sections: list[Section]) -> pd.DataFrame:
    """Only for the methods that have a figure wherever another has one."""
    means = pd.concat(summary(s.figures).assign(table=at) for at, s in enumerate(sections))
    count = means.groupby(["method", "variant"])["mean"].transform("size")
    means = means[count == count.max()]
    means = means.assign(figure=means["figure"].where(means["figure"] == AUPRC, MEAN_OA))
    keys = ["figure", "method", "variant"]
    per_table = means.groupby([*keys, "table"], sort=False)["mean"].mean()
    return per_table.groupby(keys, sort=False).mean().reset_index(name="value").assign(column=MEAN)


def _table(title: str, note: str, figures: pd.DataFrame, decimals: int = 1) -> Table:
    stats = summary(figures)
    stats[["mean", "std"]] = (100 * stats[["mean", "std"]]).round(decimals)
    rivals = stats.groupby(["figure", "column"])["mean"]
    best = (stats["mean"] == rivals.transform("max")) & (rivals.transform("size") > 1)
    seeds, columns = stats["count"].max(), sorted(stats["column"].unique())
    texts = (
        _mean_and_spread(mean, spread, count, seeds, decimals)
        for mean, spread, count in stats[["mean", "std", "count"]].itertuples(index=False)
    )
    stats["entry"] = list(map(Entry, texts, best))
    groups = [_rows(name, group, columns) for name, group in stats.groupby("figure", sort=False)]
    header = ["%", "method", *(name if name == MEAN else f"r={name:g}" for name in columns)]
    return Table(title, note, header, groups)


def _rows(figure: str, stats: pd.DataFrame, columns: list[float | str]) -> list[list[Entry]]:
    rows: list[list[Entry]] = []
    for (method, variant), own in stats.groupby(["method", "variant"], sort=False):
        entries = dict(zip(own["column"], own["entry"], strict=True))
        names = [Entry("" if rows else figure), Entry(row_name(method, variant))]
        rows.append(names + [entries.get(column, Entry("-")) for column in columns])
    return rows


def _mean_and_spread(mean: float, spread: float, count: int, seeds: int, decimals: int) -> str:
    text = f"{mean:.{decimals}f}" + (f"±{spread:.{decimals}f}" if count > 1 else "")
    return text if count == seeds else f"{text} (n={count})"
