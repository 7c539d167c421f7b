"""Sorting results into sets of figures that may be compared: same photos, recipe and backbone."""

from collections import defaultdict
from typing import Any, NamedTuple

import pandas as pd

from .grid import in_words
from .results import Result

AUPRC = "AU(PRC)"
COLUMNS = ["figure", "method", "variant", "column", "value"]

_SECTION = ("dataset", "recipe", "backbone", "image_size", "degrade")
_SHOWN_ELSEWHERE = (*_SECTION, "method", "relabel", "seed", "device", "self_training")
_PATHS = ("data", "taxonomy", "levels")
"""These tell rows apart if they must, but say nothing that a caption needs."""


class Section(NamedTuple):
    data: str
    """What the metrics call the photos, such as `cub-50` for a part of `cub`."""
    settings: dict[str, Any]
    """Those of its first cell."""
    conditions: list[str]
    """The settings that all its cells share, in words."""
    figures: pd.DataFrame
    """`COLUMNS`, with a row per cell and figure, leaf level first. `column` is the ratio."""

    @property
    def title(self) -> str:
        # A folder that is called `cars` must not pass for the benchmark.
        origin = "" if self.settings["dataset"] else " (own photos)"
        degraded = ", degraded" if self.settings["degrade"] else ""
        return f"{self.data}{origin}{degraded}, {self.settings['recipe']} recipe"


def sections_of(results: list[Result]) -> list[Section]:
    """A sweep that scored no photo has none."""
    groups: dict[tuple[Any, ...], list[Result]] = defaultdict(list)
    for result in results:
        settings = result.settings
        groups[result.metrics["data"], *(settings[name] for name in _SECTION)].append(result)
    return [section for group in groups.values() if len((section := _section(group)).figures)]


def accuracy_name(level: str) -> str:
    return f"{level} OA"


def row_name(method: str, variant: str) -> str:
    return f"{method} ({variant})" if variant else method


def _section(results: list[Result]) -> Section:
    choices = [_choices(result) for result in results]
    shared = dict(set.intersection(*(set(chosen.items()) for chosen in choices)))
    rows = []
    for result, chosen in zip(results, choices, strict=True):
        config, metrics = result.cell.config, result.metrics
        variant = ", ".join(words for key, words in chosen.items() if key not in shared)
        values = {accuracy_name(level["name"]): level["oa"] for level in metrics["levels"][::-1]}
        for figure, value in (values | {AUPRC: metrics["auprc"]}).items():
            rows.append((figure, config.method, variant, config.relabel, value))
    first = results[0]
    conditions = [f"{first.cell.config.backbone} at {first.cell.config.image_size} px"]
    if not any("self_training" in chosen for chosen in choices):
        conditions.append("no self-training")
    conditions += [shared[key] for key in choices[0] if key in shared and key not in _PATHS]
    figures = pd.DataFrame(rows, columns=COLUMNS).dropna()
    return Section(first.metrics["data"], first.settings, conditions, figures)


def _choices(result: Result) -> dict[str, str]:
    """What sets a cell apart, in words. Self-training is named even where it is a default."""
    asked, settings = result.cell.asked, result.settings
    chosen = {"self_training": "self-training"} if settings["self_training"] else {}
    others = [key for key in asked if key not in _SHOWN_ELSEWHERE]
    return chosen | {key: in_words(key, settings[key]) for key in others}
