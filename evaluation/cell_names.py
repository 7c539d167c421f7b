"""A cell's folder is named by all that decides its figures, so a finished one can be trusted."""

import inspect
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import pandas as pd

from hrn.config import Config
from hrn.data.collection import Collection
from hrn.data.sheets.writing import unescaped
from hrn.errors import HrnError
from hrn.images.digests import digest
from hrn.models.method import Method
from hrn.models.methods import method_named
from hrn.runs import Run, read_json

_PLACES = dict.fromkeys(("data", "taxonomy", "boxes", "device"))
_UNUSED_BY_PAPER = {"device", "steps", "shrinkage", "self_training_shrinkage"}
_PAPERS_MODULES = {"flat", "hmc_lmlp", "hmcn", "c_hmcnn", "chang", "hrn", "hrn_ablations"}


def cell_folder(cells: Path, config: Config, collection: Collection, data_digest: str) -> Path:
    label = re.sub(r"[^\w.-]+", "_", f"{collection.name[:40]}-{config.method[:40]}")
    stem = f"{label}-r{config.relabel:g}-seed{config.seed}"
    source = "".join(_sources(method_named(config.method)))
    identity = json.dumps([config.to_dict() | _PLACES, data_digest, source], sort_keys=True)
    folder = cells / f"{stem}-{digest(identity.encode()).hex()[:8]}"
    if config.recipe != "paper" or folder.exists():
        return folder
    earlier = (Run(other) for other in sorted(cells.glob(f"{stem}-*")))
    return next((run.folder for run in earlier if _still_holds(run, config, collection)), folder)


def _sources(method: type[Method]) -> Iterator[str]:
    """The text of the functions that a method's classes define."""
    classes = [kind for kind in method.__mro__ if issubclass(kind, Method) and kind is not Method]
    for member in (member for kind in classes for member in vars(kind).values()):
        with suppress(OSError):  # one typed at a prompt has no text
            yield inspect.getsource(member) if inspect.isfunction(member) else ""


def _still_holds(run: Run, config: Config, collection: Collection) -> bool:
    """Whether hrn 0.1 or 0.2 made this cell from the same settings and photos.

    It took hours, and the paper recipe is still the same. Its name covers source text and groups
    of photos that have changed since, so the files' dates stand in for that.
    """
    try:
        stored, settings = read_json(run.config), config.to_dict()
        return (
            "boxes" not in stored
            and not (config.boxes or config.keep_names or collection.drawn)
            and all(stored[name] == settings[name] for name in stored.keys() - _UNUSED_BY_PAPER)
            and max(_dates(config, collection), default=0) <= run.config.stat().st_mtime
            and (not run.metrics.exists() or _has_test_labels(run, collection.split("test")))
        )
    except (HrnError, OSError, KeyError, TypeError, ValueError):
        return False


def _dates(config: Config, collection: Collection) -> Iterator[float]:
    """When each of the user's own files that a cell depends on was last changed."""
    files = [config.taxonomy] if config.taxonomy and Path(config.taxonomy).is_file() else []
    if config.data:
        photos = collection.table["source"]
        # Where folders are the labels, moving a photo changes the date of its folder alone.
        folders = (
            {str(Path(photo).parent) for photo in photos} if Path(config.data).is_dir() else ()
        )
        files += [config.data, *photos, *folders]
    method = method_named(config.method)
    if method.__module__.removeprefix("hrn.models.methods.") not in _PAPERS_MODULES:
        files.append(inspect.getfile(method))
    return (Path(file).stat().st_mtime for file in files)


def _has_test_labels(run: Run, test: Collection) -> bool:
    truth = pd.read_csv(run.predictions, dtype=str, keep_default_na=False).iloc[:, -1]
    return list(map(unescaped, truth)) == list(map(test.tree.full_name, test.nodes))
