"""From an experiment's grids to its cells, each checked before any of them trains."""

from collections.abc import Iterator
from dataclasses import fields
from itertools import product
from typing import Any, NamedTuple

import torch

from hrn.config import Config
from hrn.errors import HrnError
from hrn.training.setup import resolve

from .experiment import PHOTO_SETTINGS, Experiment, Grid

_FLOATS = [field.name for field in fields(Config) if field.type is float]


class Cell(NamedTuple):
    """One run of `hrn train`."""

    asked: dict[str, Any]
    """The settings that the experiment gives, by which the tables tell cells apart."""
    config: Config
    device: torch.device


def cells_of(experiment: Experiment) -> list[Cell]:
    """Seed by seed, so that a sweep that is cut short still fills its tables."""
    cells: dict[tuple[Config, bool], Cell] = {}
    problems: list[str] = []
    for grid in experiment.grids:
        for asked in _combinations(grid):
            try:
                cell = Cell(asked, *resolve(**_effective(asked, grid)))
            except HrnError as error:
                problems += str(error).split("\n")
            else:
                cells.setdefault((cell.config, asked.get("degrade", False)), cell)
    if problems:
        raise HrnError("\n".join(dict.fromkeys(problems)))
    return sorted(cells.values(), key=lambda cell: cell.config.seed)


def in_words(key: str, value: Any) -> str:
    """A setting, named as its flag is."""
    name = key.replace("_", "-")
    if isinstance(value, bool):
        return name if value else f"no {name}"
    return f"{name} {value:g}" if isinstance(value, float) else f"{name} {value}"


def _combinations(grid: Grid) -> Iterator[dict[str, Any]]:
    photos = [{key: value} for key in PHOTO_SETTINGS for value in grid.get(key, [])]
    if not photos:
        raise HrnError("A sweep needs photos. Give --dataset, --data, or an experiment with one.")
    axes = {key: values for key, values in grid.items() if key not in PHOTO_SETTINGS}
    for source, *values in product(photos, *axes.values()):
        yield source | {key: _typed(key, value) for key, value in zip(axes, values, strict=True)}


def _typed(key: str, value: Any) -> Any:
    """0 and 0.0 must name the same cell."""
    return float(value) if key in _FLOATS and type(value) is int else value


def _effective(asked: dict[str, Any], grid: Grid) -> dict[str, Any]:
    """Beside higher ratios, 0 is the plain run: it has no relabelled photo to degrade."""
    untouched = asked.get("relabel") == 0 and any(grid["relabel"])
    return asked | {"degrade": False} if untouched and asked.get("degrade") is True else asked
