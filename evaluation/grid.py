"""An experiment's grids of settings, from a TOML file or from flags, and their checked cells."""

import json
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch

from hrn.config import Config, flag
from hrn.errors import HrnError, unknown
from hrn.files import user_path
from hrn.images.digests import digest
from hrn.training.setup import ignored_settings, resolve

Grid = dict[str, list[Any]]
"""Each setting's values. Every combination of them is a cell."""

PHOTO_SETTINGS = ("dataset", "data")
"""The two ways to name photos. Their values add up, where those of other settings multiply."""

_BUILT_IN = Path(__file__).parent / "experiments"
_SETTINGS = Config().to_dict()
_FLOATS = [name for name, default in _SETTINGS.items() if isinstance(default, float)]
_NAME_LISTS = ("levels", "keep_names")
"""A list of these is one value."""
_EXTRAS = {"title": str, "averages": bool, "best_reported": bool}


@dataclass(frozen=True)
class Experiment:
    grids: list[Grid]
    name: str = "results"
    """The stem of the files that report it."""
    title: str = ""
    averages: bool = False
    """Whether the report ends with each method's mean over all its tables."""
    best_reported: bool = False
    """Whether the published figures are the best known, and not those of the same methods."""
    flags: frozenset[str] = frozenset()
    """The settings that were given beside the experiment's own."""

    def overridden(self, settings: dict[str, Any]) -> Self:
        """With `settings` in place of every grid's own. Naming any photos replaces all of them."""
        given = _grid({name: value for name, value in settings.items() if value is not None})
        return replace(
            self, grids=[_merged(grid, given) for grid in self.grids], flags=frozenset(given)
        )

    @property
    def default_folder_name(self) -> str:
        """The same for the same settings, so that a repeated command goes on where it stopped."""
        text = json.dumps(self.grids, sort_keys=True, default=str)
        return f"{self.name}-{digest(text.encode()).hex()[:6]}"


def built_in_names() -> list[str]:
    return sorted(path.stem for path in _BUILT_IN.glob("*.toml"))


def read_experiment(name_or_file: str | Path) -> Experiment:
    """A built-in experiment, or a TOML file. All its wrong keys are named at once."""
    path = _locate(name_or_file)
    try:
        content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise HrnError(f"{path}: the file's encoding is not UTF-8. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise HrnError(f"{path} is not valid TOML: {error}.") from error
    content = _with_underscores(content)
    blocks = content.pop("grid", None) or [{}]
    if not isinstance(blocks, list) or not all(isinstance(block, dict) for block in blocks):
        raise HrnError(f"{path}: start each grid with [[grid]], in double brackets.")
    blocks = list(map(_with_underscores, blocks))
    extras = {key: content.pop(key) for key in _EXTRAS if key in content}
    problems = _wrong_extras(extras) + _wrong_settings(content, "grid", *_EXTRAS)
    problems += [problem for block in blocks for problem in _wrong_settings(block)]
    if problems:
        raise HrnError("\n".join(f"{path}: {problem}" for problem in dict.fromkeys(problems)))
    grids = [_merged(_grid(content), _grid(block)) for block in blocks]
    return Experiment([_anchored(grid, path.parent) for grid in grids], path.stem, **extras)


def _locate(name_or_file: str | Path) -> Path:
    if name_or_file in built_in_names():
        return _BUILT_IN / f"{name_or_file}.toml"
    if (path := user_path(name_or_file)).is_file():
        return path
    if path.suffix:
        raise HrnError(f"There is no file {path}. Check the path.")
    raise HrnError(f"{unknown('experiment', str(path), built_in_names())} Or give a TOML file.")


def _with_underscores(table: dict[str, Any]) -> dict[str, Any]:
    """A key may be spelled as its flag is."""
    return {key.replace("-", "_"): value for key, value in table.items()}


def _wrong_extras(extras: dict[str, Any]) -> list[str]:
    return [
        f"'{key}' takes {_EXTRAS[key].__name__}, not {value!r}."
        for key, value in extras.items()
        if not isinstance(value, _EXTRAS[key])
    ]


def _wrong_settings(settings: dict[str, Any], *also_known: str) -> list[str]:
    known = [*_SETTINGS, *also_known]
    problems = [str(unknown("key", key, known)) for key in settings if key not in _SETTINGS]
    empty = [key for key, value in settings.items() if isinstance(value, list) and not value]
    return problems + [f"'{key}' is an empty list. Give it a value, or remove it." for key in empty]


def _grid(settings: dict[str, Any]) -> Grid:
    if problems := _wrong_settings(settings):
        raise HrnError("\n".join(problems))
    return {
        key: list(value)
        if isinstance(value, list | tuple | range) and key not in _NAME_LISTS
        else [value]
        for key, value in settings.items()
    }


def _merged(base: Grid, over: Grid) -> Grid:
    replaced = PHOTO_SETTINGS if any(key in over for key in PHOTO_SETTINGS) else ()
    return {key: values for key, values in base.items() if key not in replaced} | over


def _anchored(grid: Grid, folder: Path) -> Grid:
    """Paths in a file are relative to it, so that it runs from any working folder."""

    def anchor(key: str, value: Any) -> Any:
        if key not in ("data", "taxonomy", "boxes") or not isinstance(value, str):
            return value
        path = folder / user_path(value)
        return str(path) if key != "taxonomy" or path.is_file() else value

    return {key: [anchor(key, value) for value in values] for key, values in grid.items()}


class Cell(NamedTuple):
    """One run of `hrn train`."""

    asked: dict[str, Any]
    """The settings that the experiment gives, by which the tables tell cells apart."""
    config: Config
    device: torch.device

    @property
    def key(self) -> tuple[Config, bool]:
        """A plain run that stands in a table of degraded ones differs from the same run alone."""
        return self.config, self.asked.get("degrade", False)


def cells_of(experiment: Experiment) -> list[Cell]:
    """Seed by seed, so that a sweep that is cut short still fills its tables.

    A setting is dropped for the cells that would ignore it, and is an error if all would.
    """
    cells: dict[tuple[Config, bool], Cell] = {}
    problems: list[str] = []
    effective: set[str] = set()
    for grid in experiment.grids:
        for asked in _combinations(grid):
            try:
                ignored = ignored_settings(_effective(asked, grid))
                used = {key: value for key, value in asked.items() if key not in ignored}
                cell = Cell(used, *resolve(**_effective(used, grid)))
            except HrnError as error:
                problems += str(error).split("\n")
            else:
                cells.setdefault(cell.key, cell)
                effective |= used.keys()
    if problems:
        raise HrnError("\n".join(dict.fromkeys(problems)))
    # Flags that narrow a file to some of its methods may leave settings that were for the others.
    narrowed = experiment.flags & {"method", "recipe", "self_training", "epochs", *PHOTO_SETTINGS}
    given = experiment.flags if narrowed else {key for grid in experiment.grids for key in grid}
    if idle := given - effective:
        raise HrnError(
            f"{', '.join(map(flag, sorted(idle)))} would have no effect in any cell of this sweep. "
            "Leave it out."
        )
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
