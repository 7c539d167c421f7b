"""Finished cells as the paper's tables: a row per metric and method, a column per ratio."""

from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from .grid import PHOTO_SETTINGS, Cell, Experiment, in_words

AUPRC, MEAN_OA, MEAN = "AU(PRC)", "OA", "mean"

_COLUMNS = ["metric", "method", "variant", "column", "value"]
_ALWAYS = ("recipe", "backbone", "method", "relabel", "degrade", "self_training", "coarse_policy")
_SECTION = ("dataset", "recipe", "backbone", "image_size", "degrade")
_SHOWN_ELSEWHERE = (*_SECTION, "method", "relabel", "seed", "device", "self_training")
_PATHS = ("data", "taxonomy", "levels")
"""These tell rows apart if they must, but say nothing that a caption needs."""

_DATA_SETS = {"cub": "CUB-200-2011", "aircraft": "FGVC-Aircraft", "cars": "Stanford Cars"}
_AVERAGES_TABLE, _BEST_REPORTED_TABLE = 7, 8
_SOURCE = "From Chen et al. (2022)"
_PROTOCOL = "ResNet-50 at 448 px. The authors' code keeps the epoch that is best on the test split."
_FLATTERED = "DINOv2's pre-training flatters it on this data set."


class Result(NamedTuple):
    cell: Cell
    folder: str
    metrics: dict[str, Any]

    @property
    def settings(self) -> dict[str, Any]:
        """The config, in which a degradation experiment's plain run counts as one of its own."""
        return self.cell.config.to_dict() | {"degrade": self.cell.asked.get("degrade", False)}


class Section(NamedTuple):
    """Results that may be compared: they share their photos, recipe and backbone."""

    data: str
    """What the metrics call the photos, such as `cub-50` for a part of `cub`."""
    settings: dict[str, Any]
    """Those of its first cell."""
    conditions: list[str]
    """The settings that all its cells share, in words."""
    values: pd.DataFrame
    """`_COLUMNS`, with a row per cell and metric, leaf level first. `column` is the ratio."""

    @property
    def title(self) -> str:
        # A folder that is called `cars` must not pass for the benchmark.
        origin = "" if self.settings["dataset"] else " (own photos)"
        degraded = ", degraded" if self.settings["degrade"] else ""
        return f"{self.data}{origin}{degraded}, {self.settings['recipe']} recipe"


class Table(NamedTuple):
    title: str
    note: str
    text: pd.DataFrame
    """The entries, indexed by metric and method."""
    bold: pd.DataFrame
    """Whether no other method has a higher mean in an entry's metric and column."""

    def rows(self) -> list[list[str]]:
        """The header, then the body, which names each metric once."""
        flat = self.text.reset_index()
        flat["metric"] = flat["metric"].mask(flat["metric"].duplicated(), "")
        return [list(flat.columns), *flat.to_numpy().tolist()]


def tidy(results: list[Result]) -> pd.DataFrame:
    """A row per cell, level and metric, with a column for each setting that the sweep gives."""
    asked = [key for result in results for key in result.cell.asked if key not in PHOTO_SETTINGS]
    names = list(dict.fromkeys(["dataset", *_ALWAYS, *asked, "seed"]))
    rows = [
        [metrics["data"], *map(result.settings.get, names), level, name, value, result.folder]
        for result in results
        for metrics in [result.metrics]
        for level, group in [*((own["name"], own) for own in metrics["levels"]), ("all", metrics)]
        for name, value in group.items()
        if isinstance(value, float)  # neither a count, nor a metric that no photo could measure
    ]
    return pd.DataFrame(rows, columns=["data", *names, "level", "metric", "value", "cell"])


def sections_of(results: list[Result]) -> list[Section]:
    """A sweep that scored no photo has none."""
    groups: dict[tuple[Any, ...], list[Result]] = defaultdict(list)
    for result in results:
        groups[result.metrics["data"], *map(result.settings.get, _SECTION)].append(result)
    return [section for group in groups.values() if len((section := _section(group)).values)]


def tables_of(sections: list[Section], experiment: Experiment) -> list[Table]:
    """Ours, each followed by the published one for the same benchmark."""
    tables = []
    for section in sections:
        tables.append(_table(section.title, _note(section), section.values))
        tables += _published_beside(section, experiment.best_reported)
    return tables + (_averages(sections) if experiment.averages and sections else [])


def summary(values: pd.DataFrame) -> pd.DataFrame:
    """The `mean`, `std` and `count` over the seeds, in the order in which things first appear."""
    seeds = values.groupby(_COLUMNS[:-1], sort=False)["value"]
    return seeds.agg(["mean", "std", "count"]).reset_index()


def row_name(method: str, variant: str) -> str:
    return f"{method} ({variant})" if variant else method


def _section(results: list[Result]) -> Section:
    choices = [_choices(result) for result in results]
    shared = dict(set.intersection(*(set(chosen.items()) for chosen in choices)))
    rows = []
    for result, chosen in zip(results, choices, strict=True):
        config, metrics = result.cell.config, result.metrics
        variant = ", ".join(words for key, words in chosen.items() if key not in shared)
        values = {f"{level['name']} OA": level["oa"] for level in metrics["levels"][::-1]}
        for metric, value in (values | {AUPRC: metrics["auprc"]}).items():
            rows.append((metric, config.method, variant, config.relabel, value))
    first = results[0]
    conditions = [f"{first.cell.config.backbone} at {first.cell.config.image_size} px"]
    if not any("self_training" in chosen for chosen in choices):
        conditions.append("no self-training")
    conditions += [shared[key] for key in choices[0] if key in shared and key not in _PATHS]
    table = pd.DataFrame(rows, columns=_COLUMNS).dropna()
    return Section(first.metrics["data"], first.settings, conditions, table)


def _choices(result: Result) -> dict[str, str]:
    """What sets a cell apart, in words. Self-training is named even where it is a default."""
    asked, settings = result.cell.asked, result.settings
    chosen = {"self_training": "self-training"} if settings["self_training"] else {}
    others = [key for key in asked if key not in _SHOWN_ELSEWHERE]
    return chosen | {key: in_words(key, settings[key]) for key in others}


def _note(section: Section) -> str:
    seeds = summary(section.values)["count"].max()
    spread = f"Mean ± standard deviation of {seeds} seeds." if seeds > 1 else "One seed."
    flattered = section.settings["dataset"] and "dinov2" in section.settings["backbone"]
    return f"{', '.join(section.conditions)}. {spread}" + (f" {_FLATTERED}" if flattered else "")


def _table(title: str, note: str, values: pd.DataFrame, decimals: int = 1) -> Table:
    stats = summary(values)
    stats[["mean", "std"]] = (100 * stats[["mean", "std"]]).round(decimals)
    rivals, seeds = stats.groupby(["metric", "column"])["mean"], int(stats["count"].max())
    stats["bold"] = (stats["mean"] == rivals.transform("max")) & (rivals.transform("size") > 1)
    stats["text"] = [
        f"{mean:.{decimals}f}" + f"±{std:.{decimals}f}" * (n > 1) + f" (n={n})" * (n < seeds)
        for mean, std, n in stats[["mean", "std", "count"]].itertuples(index=False)
    ]
    return Table(title, note, _pivot(stats, "text", "-"), _pivot(stats, "bold", False))


def _pivot(stats: pd.DataFrame, name: str, missing: object) -> pd.DataFrame:
    """The column `name` with a row per metric and method, in order of appearance."""
    stats = stats.assign(method=list(map(row_name, stats["method"], stats["variant"])))
    rows = pd.MultiIndex.from_product([stats[key].unique() for key in ("metric", "method")])
    wide = stats.pivot(index=["metric", "method"], columns="column", values=name)
    wide = wide.reindex(rows).dropna(how="all").fillna(missing).rename_axis(["metric", "method"])
    return wide.set_axis([key if key == MEAN else f"r={key:g}" for key in wide], axis=1)


def _averages(sections: list[Section]) -> list[Table]:
    """The paper's table 7, for the methods that have a value wherever another has one."""
    means = pd.concat(summary(s.values).assign(table=at) for at, s in enumerate(sections))
    count = means.groupby(["method", "variant"])["mean"].transform("size")
    means = means[count == count.max()]
    means = means.assign(metric=means["metric"].where(means["metric"] == AUPRC, MEAN_OA))
    keys = ["metric", "method", "variant"]
    per_table = means.groupby([*keys, "table"], sort=False)["mean"].mean()
    ours = per_table.groupby(keys, sort=False).mean().reset_index(name="value").assign(column=MEAN)
    title = f"Mean over: {'; '.join(section.title for section in sections)}"
    note = "The mean of each table's mean over its levels, ratios and seeds."
    rows = _published().query(f"table == {_AVERAGES_TABLE}").assign(column=MEAN)
    rows = _matching(ours, rows.replace({"metric": {"all OA": MEAN_OA}}))
    heading = f"mean over {', '.join(_DATA_SETS.values())} and degraded CUB, paper recipe"
    return [_table(title, note, ours), *_quoted(heading, f"{_SOURCE}: {_PROTOCOL}", rows)]


def _published_beside(section: Section, best_reported: bool) -> list[Table]:
    """The published table for the benchmark, methods and ratios of `section`, if there is one."""
    dataset, degraded, rows = section.settings["dataset"], section.settings["degrade"], _published()
    rows = rows[(rows["dataset"] == dataset) & (rows["degrade"] == degraded)]
    rows = rows[rows["column"].isin(section.values["column"])]
    title = f"the whole of {_DATA_SETS.get(dataset)}{', degraded' if degraded else ''}"
    if best_reported:
        rows = rows[rows["table"] == _BEST_REPORTED_TABLE]
        title, note = f"{title}, each paper's own recipe", f"{_SOURCE}, who quote the others."
    else:
        rows = _matching(section.values, rows[rows["table"] < _AVERAGES_TABLE])
        title, note = f"{title}, paper recipe", f"{_SOURCE}: {_PROTOCOL}"
    if section.data != dataset:
        note += f" {section.data} is only a part of it, so the figures are not comparable."
    return _quoted(title, note, rows)


def _quoted(title: str, note: str, rows: pd.DataFrame) -> list[Table]:
    values = rows[_COLUMNS].drop_duplicates()
    return [_table(f"Published: {title}", note, values, decimals=2)] if len(values) else []


def _matching(ours: pd.DataFrame, rows: pd.DataFrame) -> pd.DataFrame:
    """The `rows` whose metric and method `ours` has too, in its order."""
    return ours[["metric", "method"]].drop_duplicates().merge(rows)


@cache
def _published() -> pd.DataFrame:
    rows = pd.read_csv(Path(__file__).with_name("published.csv"))
    metric = (rows["level"] + " OA").where(rows["metric"] == "oa", AUPRC)
    return rows.assign(metric=metric, variant="", column=rows["relabel"])
