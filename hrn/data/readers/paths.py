"""From the paths that users write to the files on this disk."""

# A million Path objects would take longer to make than the rest of a table takes to read.
# ruff: noqa: PTH111, PTH118

import os
import unicodedata
from functools import cache
from pathlib import Path

import numpy as np


def locate(names: list[str], base: Path) -> np.ndarray:
    """The absolute path of each name, or None for a blank.

    A table made on Windows or macOS may differ from the disk in its slashes, case and accents.
    """

    @cache
    def entries(folder: str) -> dict[str, str]:
        try:
            return {_file_key(entry.name): entry.name for entry in os.scandir(folder)}
        except (OSError, ValueError):
            return {}

    def respell(path: str) -> str:
        if os.path.lexists(path):
            return path
        folder, name = os.path.split(path)
        if not name:
            return path
        folder = respell_folder(folder)
        return os.path.join(folder, entries(folder).get(_file_key(name), name))

    def find(name: str) -> str | None:
        path = os.path.join(root, os.path.expanduser(name.replace("\\", "/")))
        return respell(path) if name else None

    root, respell_folder = str(base), cache(respell)
    return np.fromiter(map(find, names), dtype=object, count=len(names))


def _file_key(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
