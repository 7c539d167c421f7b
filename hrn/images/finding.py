"""Finding photos among files, folders, objects in memory and the paths that tables write."""

# A million Path objects would take longer to make than the rest of a table takes to read.
# ruff: noqa: PTH111, PTH112, PTH118, PTH120

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from io import TextIOBase
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image

from hrn.errors import HrnError
from hrn.files import user_path
from hrn.images.photo import Photo, Source, valid_unicode

SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff"),
    *(".heic", ".heif", ".avif", ".bmp", ".gif"),
)

_JUNK = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"}


def is_photo_name(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def walk(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """The files under `folder` in order of name, without what systems and tools leave there."""
    real = folder.resolve()
    if real in above:  # a link back up
        return
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.startswith(".") or entry.name.lower() in _JUNK:
            continue
        if entry.is_dir():
            yield from walk(folder / entry.name, above | {real})
        else:
            yield folder / entry.name


def no_photos(folder: Path) -> HrnError:
    return HrnError(f"{folder} holds no photos. hrn looks for {', '.join(SUFFIXES)}.")


def find_photos(items: Source | IO[bytes] | Iterable[Source]) -> Iterator[Photo]:
    """The photos among paths, bytes, open files, PIL images and arrays. None is decoded yet."""
    if isinstance(items, str | os.PathLike):
        yield from _photos_at(user_path(items))
    elif isinstance(items, bytes | bytearray | memoryview):
        yield Photo(bytes(items))
    elif hasattr(items, "read"):
        yield _read_open_file(items)
    elif isinstance(items, Image.Image) or (isinstance(items, np.ndarray) and _is_picture(items)):
        yield Photo(items)
    elif isinstance(items, Iterable):
        for item in items:
            yield from find_photos(item)
    else:
        raise HrnError(f"{items!r} is not a photo. Give a path, bytes, a PIL image or an array.")


def one_photo(item: Source) -> Photo:
    """The photo that `item` is. A folder or a list will do if it holds no other."""
    found = list(islice(find_photos(item), 2))
    if len(found) != 1:
        name = item if isinstance(item, str | Path) else "What was given"
        raise HrnError(f"{name} is not a single photo. Give one at a time.")
    return found[0]


def _read_open_file(file: Any) -> Photo:
    name = getattr(file, "name", None)
    name = valid_unicode(name) if isinstance(name, str) else None
    if isinstance(file, TextIOBase):
        raise HrnError(f"{name or 'The file'} is open as text. Open a photo with mode 'rb'.")
    with suppress(AttributeError, OSError):
        file.seek(0)  # as Pillow does, since a buffer that was just written stands at its end
    return Photo(file.read(), alias=name)


def _is_picture(array: np.ndarray) -> bool:
    """Whether an array is one picture, and not a batch of them or a list of paths."""
    return array.ndim < 4 and array.dtype.kind in "buif"


def _photos_at(path: Path) -> Iterator[Photo]:
    if not path.is_dir():
        yield Photo(path)
        return
    photos = (Photo(file) for file in walk(path) if is_photo_name(file.name))
    if (first := next(photos, None)) is None:
        raise no_photos(path)
    yield first
    yield from photos


def locate(names: list[str], base: Path) -> np.ndarray:
    """The absolute path of each name, or None for a blank.

    A table made on Windows or macOS may differ from the disk in its slashes, case and accents.
    """

    @cache
    def entries(folder: str) -> dict[str, str]:
        try:
            return {file_key(entry.name): entry.name for entry in os.scandir(folder)}
        except (OSError, ValueError):
            return {}

    def respell(folder: str, name: str) -> str:
        path = os.path.join(folder, name)
        if not name or os.path.lexists(path):
            return path
        return os.path.join(folder, entries(folder).get(file_key(name), name))

    @cache
    def respell_folder(path: str) -> str:
        above, name = os.path.split(path)
        return respell(respell_folder(above), name) if name and not os.path.lexists(path) else path

    @cache
    def place(folder: str) -> tuple[str, bool]:
        """A folder as a table writes it: its path on the disk, and whether it is there."""
        path = respell_folder(os.path.dirname(os.path.join(base, os.path.expanduser(folder), "")))
        return os.path.join(path, ""), os.path.isdir(path)

    def find(name: str) -> str | None:
        if "\\" in name:  # Undo `valid_unicode`; any other backslash is Windows' separator.
            name = re.sub(r"\\u(dc[89a-f][0-9a-f])", lambda byte: chr(int(byte[1], 16)), name)
            name = name.replace("\\", "/")
        cut = name.rfind("/") + 1
        folder, exists = place(name[:cut])
        if exists and not os.path.lexists(folder + name[cut:]):
            return respell(folder, name[cut:])
        return folder + name[cut:] if name else None

    return np.fromiter(map(find, names), dtype=object, count=len(names))


def file_key(name: str) -> str:
    """A file name without the differences in case and accents that systems bring."""
    return unicodedata.normalize("NFC", name).casefold()
