"""A cell's folder is named by all that decides its figures, so a finished one can be trusted."""

import inspect
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from hrn.config import Config
from hrn.errors import HrnError
from hrn.images.digests import digest
from hrn.models.method import Method
from hrn.models.methods import method_named
from hrn.runs import Run, read_json

_PLACES = dict.fromkeys(("data", "taxonomy", "device"))
_UNUSED_BY_PAPER = dict.fromkeys(("steps", "shrinkage", "self_training_shrinkage"))


def cell_folder(cells: Path, config: Config, data_name: str, data_digest: str) -> Path:
    label = re.sub(r"[^\w.-]+", "_", f"{data_name[:40]}-{config.method[:40]}")
    stem, settings = f"{label}-r{config.relabel:g}-seed{config.seed}", config.to_dict()
    if config.spatial:
        for folder in cells.glob(f"{stem}-*"):
            if _is_from_first_release(Run(folder), settings, data_digest):
                return folder
    return cells / f"{stem}-{_code(settings, data_digest, _source(method_named(config.method)))}"


def _code(settings: dict[str, Any], *others: str) -> str:
    identity = json.dumps([settings | _PLACES, *others], sort_keys=True)
    return digest(identity.encode()).hex()[:8]


def _source(method: type[Method]) -> str:
    """The text of the functions that a method's classes define."""
    classes = [kind for kind in method.__mro__ if issubclass(kind, Method) and kind is not Method]
    texts = []
    for member in (member for kind in classes for member in vars(kind).values()):
        with suppress(OSError):  # one typed at a prompt has no text
            texts.append(inspect.getsource(member) if inspect.isfunction(member) else "")
    return "".join(texts)


def _is_from_first_release(run: Run, settings: dict[str, Any], data_digest: str) -> bool:
    """Whether hrn 0.1 made this cell. It took hours, and the paper recipe is still the same."""
    with suppress(HrnError, OSError):
        stored, ignored = read_json(run.config), _PLACES | _UNUSED_BY_PAPER
        same_photos = run.folder.name.endswith(_code(stored, data_digest))
        return same_photos and stored | ignored == settings | ignored
    return False
