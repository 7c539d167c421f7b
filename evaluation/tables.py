"""Finished cells as the paper's tables: a row per metric and method, a column per ratio."""

from collections import Counter, defaultdict
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from .differences import differences
from .grid import PHOTO_SETTINGS, Cell, Experiment, in_words

AUPRC, MEAN_OA, MEAN = "AU(PRC)", "OA", "mean"

_COLUMNS = ["metric", "method", "variant", "column", "value"]
_ALWAYS = ("recipe", "backbone", "method", "relabel", "degrade", "self_training", "coarse_policy")
_SECTION = ("dataset", "recipe", "backbone", "image_size", "degrade")
_SHOWN_ELSEWHERE = (*_SECTION, "method", "relabel", "seed", "device", "self_training")
_UNCAPTIONED = ("data", "taxonomy", "levels", "boxes", "letterbox", "averaging", "second_look")
"""These tell rows apart if they must. A caption needs no paths, and has the views already."""

_DATA_SETS = {"cub": "CUB-200-2011", "aircraft": "FGVC-Aircraft", "cars": "Stanford Cars"}
_AVERAGES_TABLE, _BEST_REPORTED_TABLE = 7, 8
_SOURCE = "From Chen et al. (2022)"
_PROTOCOL = "ResNet-50 at 448 px. The authors' code keeps the epoch that is best on the test split."
_BOLD = "Bold: higher than every other method, by a 95% paired bootstrap interval."
_INTERVALS = (
    "Points of OA below the highest mean, over the seeds that both have. In brackets, the 95% "
    "paired bootstrap interval, which resamples seeds and groups of test photos."
)
_FROM_THE_WEB = ("dinov2", "dinov3", "siglip", "clip")
_FLATTERED = "Web pre-training may have included these photos."


class Result(NamedTuple):
    cell: Cell
    folder: str
    metrics: dict[str, Any]
    outcomes: dict[str, pd.Series]
    """By level, which test photos it got right."""
    encoder: str
    """In words. Under `auto`, it is what this cell chose."""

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
    differences: pd.DataFrame
    """Between each two of its methods, with their intervals."""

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
    """Whether an entry is significantly higher than every other of its metric and column."""

    def rows(self, bold: str) -> list[list[str]]:
        """The header, then the body, which names each metric once. `bold` is a format string."""
        flat = self.text.mask(self.bold.to_numpy(bool), self.text.map(bold.format)).reset_index()
        flat["metric"] = flat["metric"].mask(flat["metric"].duplicated(), "")
        return [list(flat.columns), *flat.to_numpy().tolist()]


def tidy(results: list[Result]) -> pd.DataFrame:
    """A row per cell, level and metric, with a column for each setting that the sweep gives."""
    asked = [key for result in results for key in result.cell.asked if key not in PHOTO_SETTINGS]
    names = list(dict.fromkeys(["dataset", *_ALWAYS, *asked, "seed"]))
    rows = [
        [metrics["data"], *settings, result.encoder, level, name, value, result.folder]
        for result in results
        for metrics, settings in [(result.metrics, list(map(result.settings.get, names)))]
        for level, group in [*((own["name"], own) for own in metrics["levels"]), ("all", metrics)]
        for name, value in group.items()
        if isinstance(value, float)  # neither a count, nor a metric that no photo could measure
    ]
    columns = ["data", *names, "encoder", "level", "metric", "value", "cell"]
    return pd.DataFrame(rows, columns=columns)


def sections_of(results: list[Result]) -> list[Section]:
    """A sweep that scored no photo has none."""
    groups: dict[tuple[Any, ...], list[Result]] = defaultdict(list)
    for result in results:
        groups[result.metrics["data"], *map(result.settings.get, _SECTION)].append(result)
    return [section for group in groups.values() if len((section := _section(group)).values)]


def tables_of(sections: list[Section], experiment: Experiment) -> list[Table]:
    """Ours, each followed by its differences and by the published one for the same benchmark."""
    tables = []
    for section in sections:
        tables += _measured(section)
        tables += _published_beside(section, experiment.best_reported)
    return tables + (_averages(sections) if experiment.averages and sections else [])


def summary(values: pd.DataFrame) -> pd.DataFrame:
    """The `mean`, `std` and `count` over the seeds, in the order in which things first appear."""
    seeds = values.groupby(_COLUMNS[:-1], sort=False)["value"]
    return _with_row_names(seeds.agg(["mean", "std", "count"]).reset_index())


def _with_row_names(values: pd.DataFrame) -> pd.DataFrame:
    names = zip(values["method"], values["variant"], strict=True)
    return values.assign(
        row=[f"{name} ({variant})" if variant else name for name, variant in names]
    )


def _section(results: list[Result]) -> Section:
    asked: dict[str, dict[str, Any]] = defaultdict(dict)
    for result in results:  # a default that one sweep spelled out must not split a method's row
        asked[result.cell.config.method] |= result.cell.asked
    choices = [_choices(result.settings, asked[result.cell.config.method]) for result in results]
    shared = dict(set.intersection(*(set(chosen.items()) for chosen in choices)))
    rows = []
    for result, chosen in zip(results, choices, strict=True):
        config, metrics = result.cell.config, result.metrics
        variant = ", ".join(words for key, words in chosen.items() if key not in shared)
        scored = [
            (f"{level['name']} OA", level["oa"], result.outcomes.get(level["name"]))
            for level in metrics["levels"][::-1]
        ]
        rows += [
            (metric, config.method, variant, config.relabel, value, config.seed, outcomes)
            for metric, value, outcomes in [*scored, (AUPRC, metrics["auprc"], None)]
        ]
    first = results[0]
    conditions = [_encoders(results)]
    if not any("self_training" in chosen for chosen in choices):
        conditions.append("no self-training")
    conditions += [shared[key] for key in choices[0] if key in shared and key not in _UNCAPTIONED]
    table = pd.DataFrame(rows, columns=[*_COLUMNS, "seed", "outcomes"]).dropna(subset="value")
    return Section(
        first.metrics["data"],
        first.settings,
        conditions,
        table,
        differences(_with_row_names(table)),
    )


def _encoders(results: list[Result]) -> str:
    """Cells may differ in their encoder, and a reader must not credit that to their methods."""
    counts = Counter(result.encoder for result in results).most_common()
    if len(counts) == 1:
        return counts[0][0]
    return f"Encoders differ by cell ({'; '.join(f'{count} with {one}' for one, count in counts)})"


def _choices(settings: dict[str, Any], asked: dict[str, Any]) -> dict[str, str]:
    """What sets a cell apart, in words. Self-training is named even where it is a default."""
    chosen = {"self_training": "self-training"} if settings["self_training"] else {}
    others = [key for key in asked if key not in _SHOWN_ELSEWHERE]
    return chosen | {key: in_words(key, settings[key]) for key in others}


def _measured(section: Section) -> list[Table]:
    """Its table of means and, if it has rivals, that of their differences from the highest."""
    stats, place = summary(section.values), ["metric", "column"]
    rivals = stats.groupby(place)
    leaders = stats.loc[rivals["mean"].idxmax(), [*place, "row"]].rename(columns={"row": "versus"})
    gaps = section.differences.merge(leaders).rename(columns={"method": "row"})
    stats = stats.merge(leaders).merge(gaps, how="left")
    leads, beaten = stats["row"] == stats["versus"], stats["high"].astype(float) < 0
    rivals = stats.assign(settled=leads | beaten, beaten=beaten).groupby(place)
    bold = leads & rivals["settled"].transform("all") & rivals["beaten"].transform("any")

    seeds = stats["count"].max()
    notes = [f"{', '.join(section.conditions)}."]
    notes += [f"Mean ± standard deviation of {seeds} seeds." if seeds > 1 else "One seed."]
    notes += [_BOLD] if len(gaps) else []
    if section.settings["dataset"] and any(word in notes[0].lower() for word in _FROM_THE_WEB):
        notes.append(_FLATTERED)
    means = _table(section.title, " ".join(notes), stats.assign(bold=bold))
    if not len(gaps):
        return [means]
    stats["text"] = [
        "highest" if lead else "-" if pd.isna(gap) else f"{gap:+z.1f} [{low:+.1f}, {high:+.1f}]"
        for lead, (gap, low, high) in zip(
            leads, 100 * stats[["difference", "low", "high"]].to_numpy(float), strict=True
        )
    ]
    text = _pivot(stats[stats["metric"] != AUPRC], "text", "-")
    return [means, Table(f"Differences: {section.title}", _INTERVALS, text, text.isna())]


def _table(title: str, note: str, stats: pd.DataFrame, decimals: int = 1) -> Table:
    """`stats` is a `summary`, which may have a column `bold`."""
    seeds = stats["count"].max()

    def entry(metric: str, mean: float, spread: float, count: int) -> str:
        scale, digits = (1, 3) if metric == AUPRC else (100, decimals)
        figures = (mean, spread) if count > 1 else (mean,)
        text = "±".join(f"{scale * figure:.{digits}f}" for figure in figures)
        return text if count == seeds else f"{text} (n={count})"

    texts = list(map(entry, stats["metric"], stats["mean"], stats["std"], stats["count"]))
    stats = stats.assign(text=texts, bold=stats.get("bold", False))
    note += " OA is in percent."
    return Table(title, note, _pivot(stats, "text", "-"), _pivot(stats, "bold", False))


def _pivot(stats: pd.DataFrame, name: str, missing: object) -> pd.DataFrame:
    """The column `name` with a row per metric and method, in order of appearance."""
    rows = pd.MultiIndex.from_product([stats[key].unique() for key in ("metric", "row")])
    wide = stats.pivot(index=["metric", "row"], columns="column", values=name)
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
    return [_table(title, note, summary(ours)), *_quoted(heading, f"{_SOURCE}: {_PROTOCOL}", rows)]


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
    return [_table(f"Published: {title}", note, summary(values), decimals=2)] if len(values) else []


def _matching(ours: pd.DataFrame, rows: pd.DataFrame) -> pd.DataFrame:
    """The `rows` whose metric and method `ours` has too, in its order."""
    return ours[["metric", "method"]].drop_duplicates().merge(rows)


@cache
def _published() -> pd.DataFrame:
    rows = pd.read_csv(Path(__file__).with_name("published.csv"))
    metric = (rows["level"] + " OA").where(rows["metric"] == "oa", AUPRC)
    return rows.assign(metric=metric, variant="", column=rows["relabel"])
