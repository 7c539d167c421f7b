"""The samples in whatever a user hands over, whether or not it has labels."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, repeat
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pandas as pd

from hrn.data.collection import BOX_COLUMNS, sample_id
from hrn.data.problems import some
from hrn.data.sheets.reading import TABLE_SUFFIXES
from hrn.errors import HrnError
from hrn.files import user_path
from hrn.images.finding import file_key, find_photos, is_photo_name, locate
from hrn.images.photo import Box, Photo, Source
from hrn.progress import log

type Photos = Source | IO[bytes] | pd.DataFrame | Iterable[Photos]
"""Photos as paths, bytes, open files, PIL images or arrays; folders; tables and exports."""

_LISTING_SUFFIXES = (*TABLE_SUFFIXES, ".txt", ".json", ".zip")
_ROWS_AT_ONCE = 1_000


class Sample(NamedTuple):
    """A photo, or a box in one."""

    photo: Photo
    id: str
    """The photo's name, with its box and, if that comes again, a number."""
    observation: str
    """What the input calls the subject that it shows; empty if it does not say."""
    columns: dict[str, Any]
    """The cells of its row in a table."""
    row: int | None
    """That row's position."""
    detected: str = ""
    """What a detector took its box for: `animal`, `person` or `vehicle`."""


def list_samples(items: Photos, boxes: str | Path | None = None) -> Iterator[Sample]:
    """The samples in `items`, in order. No photo is decoded, and folders are read as it goes.

    `boxes` is MegaDetector's JSON: each of its detections is a sample, and a frame without any is
    one. A box in a table's own columns comes first.
    """
    detections = None if boxes is None else Detections(boxes)
    seen: Counter[str] = Counter()
    for item in _flatten(items):
        # A folder names no photo twice, and may hold more than are worth remembering.
        forgets = item is items and isinstance(item, str | os.PathLike)
        samples, folder = _samples_in(item)
        for sample in samples:
            source, box = sample.photo.source, sample.photo.box
            found = detections.find(source, folder) if detections and not box else []
            if forgets and sample.row is None:
                seen.clear()
            for category, each in found or [Detection("", box)]:
                photo = Photo(source, alias=sample.photo.alias, box=each)
                name = sample_id(photo.name, each, seen)
                yield sample._replace(photo=photo, id=name, detected=category)
    if detections:
        detections.report()


def _flatten(items: Any) -> Iterator[Any]:
    whole = (str, bytes, bytearray, memoryview, np.ndarray, pd.DataFrame)
    if isinstance(items, Iterable) and not isinstance(items, whole) and not hasattr(items, "read"):
        yield from chain.from_iterable(map(_flatten, items))
    else:
        yield items


def _samples_in(item: Any) -> tuple[Iterable[Sample], Path | None]:
    """One item's samples, without ids, and the folder that holds their photos."""
    path = user_path(item) if isinstance(item, str | os.PathLike) else None
    table, folder = None, path if path and path.is_dir() else None
    if path and (listed := _listed_in_text(path)):
        samples = [Sample(photo, "", "", {}, row) for row, photo in enumerate(listed)]
        return samples, common_folder([photo.source for photo in listed])
    is_listing = folder or (path and path.name.lower().endswith(_LISTING_SUFFIXES))
    if is_listing or isinstance(item, pd.DataFrame):
        from hrn.data.readers.tables import PhotoTable  # A single photo need not wait for this.

        table = PhotoTable.from_path(path) if path else PhotoTable.from_frame(item)
    if table is None:
        return (Sample(photo, "", "", {}, None) for photo in find_photos(item)), folder
    photos = table.photos()
    table.problems.settle()
    named = table.observation_columns()
    observations = table.names_in(named[0]) if named else repeat("")
    columns = table.own_columns
    if isinstance(item, pd.DataFrame) and table.levels is None:  # Its numbers stay numbers.
        columns = item.set_axis(columns.columns, axis=1)
        columns[table.column] = table.table[table.column].to_numpy()
    rows = enumerate(zip(photos, observations, _records(columns), strict=False))
    found = (Sample(photo, "", name, cells, row) for row, (photo, name, cells) in rows)
    return found, common_folder(table.sources)


def _listed_in_text(path: Path) -> list[Photo]:
    """The photos of a text file that is nothing but a path on each line, as `find` writes it."""
    if path.suffix.lower() != ".txt" or not path.is_file():
        return []
    with path.open(encoding="utf-8-sig", errors="backslashreplace") as file:
        lines = filter(None, map(str.strip, file))
        if not is_photo_name(first := next(lines, "")):
            return []
        names = [first, *lines]
    sources = locate(names, path.absolute().parent)
    return [Photo(source, alias=name) for source, name in zip(sources, names, strict=True)]


def _records(table: pd.DataFrame) -> Iterator[dict[str, Any]]:
    """Each row's cells by column. A header that comes again gets a number, as in `note#2`."""
    seen: Counter[str] = Counter()
    names = [sample_id(str(name), None, seen) for name in table.columns]
    for start in range(0, len(table), _ROWS_AT_ONCE):
        for cells in table.iloc[start : start + _ROWS_AT_ONCE].to_numpy(object).tolist():
            yield dict(zip(names, cells, strict=True))


def common_folder(sources: Sequence[Any] | np.ndarray) -> Path:
    """The deepest folder that holds all the files among `sources`."""
    files = [source for source in sources if isinstance(source, str)]
    # Unlike commonpath, this accepts photos on several drives.
    return Path(os.path.dirname(os.path.commonprefix(files)))  # noqa: PTH120, RUF071


class Detection(NamedTuple):
    category: str
    """`animal`, `person` or `vehicle`."""
    box: Box | None


class Detections:
    """A detector's boxes, found by the photo's place on this disk."""

    def __init__(self, file: str | Path) -> None:
        from hrn.data.exports.megadetector import read_boxes

        self.file = user_path(file)
        self._by_name: dict[str, list[Detection]] = defaultdict(list)
        table = read_boxes(self.file)
        boxes = map(tuple, table[BOX_COLUMNS].to_numpy(float).round(6).tolist())
        for name, category, box in zip(table["image"], table["category"], boxes, strict=True):
            found = self._by_name[self._key(name)]
            if box[2] > 0 and box[3] > 0:
                found.append(Detection(category, box))
        self._prefixes: dict[Path, list[str]] = {}
        self._matched, self._missed, self._example = 0, 0, ""

    @staticmethod
    def _key(path: str | Path) -> str:
        return file_key(os.path.normpath(str(path).replace("\\", "/")).replace("\\", "/"))

    def find(self, source: Source | None, folder: Path | None) -> list[Detection]:
        """A photo's detections. Paths may start at `folder`, above it, or at the boxes file."""
        if not isinstance(source, str | Path):
            return []
        path = os.path.abspath(str(source))  # noqa: PTH100 - which also takes out each ..
        folder = folder or Path(path).parent
        if folder not in self._prefixes:
            near = Path(os.path.abspath(folder))  # noqa: PTH100
            bases = {near, *near.parents, Path(os.path.abspath(self.file.parent))}  # noqa: PTH100
            # The longest match comes first: every camera has an IMG_0001.JPG.
            self._prefixes[folder] = sorted(["", *(self._key(b).rstrip("/") + "/" for b in bases)])
        key = self._key(path)
        for prefix in self._prefixes[folder]:
            if key.startswith(prefix) and (name := key[len(prefix) :]) in self._by_name:
                self._matched += 1
                return self._by_name[name]
        self._missed, self._example = self._missed + 1, self._example or Photo(path).name
        return []

    def report(self) -> None:
        """Say which of the photos that were looked up the file does not list."""
        if self._missed and not self._matched:
            raise HrnError(
                f"{self.file} lists none of the photos: it has {some(list(self._by_name), 1)}, and "
                f"not {self._example}. Its paths must start at the photos' folder, or at its own."
            )
        if self._missed:
            log.warning(
                f"{self.file} does not list {self._missed:,} photos, such as {self._example}. "
                "They are read whole."
            )
