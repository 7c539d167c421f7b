"""The photos that a table, an export or a DataFrame lists, with their boxes and observations."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
from PIL import Image

from hrn.data.collection import BOX_COLUMNS, as_boxes
from hrn.data.exports import Export, adapt, read_export
from hrn.data.problems import Problems, some
from hrn.data.readers.columns import find_column, header_key
from hrn.data.sheets.reading import read_sheet
from hrn.errors import HrnError
from hrn.images.finding import is_photo_name, locate
from hrn.images.photo import IN_MEMORY, Photo, valid_unicode
from hrn.limits import enforce
from hrn.taxonomy import SEPARATOR

_PHOTO_HEADERS = [
    f"{noun}{gap}{detail}".strip()
    for noun in ("image", "photo", "img", "picture", "file", "")
    for detail in ("", "path", "file", "filename", "name")
    for gap in ("", " ")
    if noun or detail not in ("", "name")
]
"""Likeliest first."""

_SUBJECTS = "observation obs event sequence seq burst series occurrence encounter specimen"
_SUBJECTS += " individual track"
_OBSERVATION_HEADERS = [
    subject + detail
    for subject in _SUBJECTS.split()
    for detail in ("", "id", "uuid", "key", "no", "nr", "num", "number")
] + ["gbifid", "objectid", "catalognumber", "processid"]
_WEB_ADDRESS = r"(?i)(https?|ftp|gs|s3)://"
_PICTURES = (Image.Image, np.ndarray, bytes)
_BOX_SLACK = 0.05
"""Detectors' boxes reach a little beyond the frame."""


@dataclass(frozen=True, eq=False)
class PhotoTable:
    """A table as text, with its photos found."""

    table: pd.DataFrame
    """The input as a plain table; an export's has only the columns that hrn reads."""
    own_columns: pd.DataFrame
    """The same rows as the user has them."""
    column: str
    """The one that names the photos."""
    sources: np.ndarray
    """What `Photo` opens for each row; None where a row names no photo."""
    problems: Problems
    levels: list[str] | None = None
    """The columns that hold labels, if the input is an export."""

    @classmethod
    def from_path(cls, path: Path, levels: Sequence[str] = ()) -> Self | None:
        """A table or an export, whose paths are relative to it; None for any other folder."""
        if export := read_export(path):
            return cls._from_export(export, levels)
        if path.is_dir():
            return None
        table = read_sheet(path, _PHOTO_HEADERS)
        if export := adapt(table, path):
            return cls._from_export(export, levels)
        problems = Problems(valid_unicode(str(path)), table.index.to_numpy())
        return cls._located(table, table, path.absolute().parent, problems)

    @classmethod
    def from_file(cls, path: Path) -> Self:
        found = cls.from_path(path)
        assert found is not None
        return found

    @classmethod
    def from_frame(cls, frame: pd.DataFrame, levels: Sequence[str] = ()) -> Self:
        """Paths are relative to the working folder."""
        problems = Problems("The DataFrame", np.arange(len(frame)))
        if frame.empty:
            raise HrnError("The DataFrame is empty. It needs a row for each photo.")
        enforce("rows", len(frame), problems.file)
        cells = {at: list(map(_as_text, frame.iloc[:, at])) for at in range(frame.shape[1])}
        table = pd.DataFrame(cells, dtype="str").set_axis(frame.columns.map(str), axis=1)
        if export := adapt(table, Path.cwd() / "DataFrame"):
            return cls._from_export(export, levels)
        found = cls._located(table, table, Path.cwd(), problems)
        for position, cell in enumerate(frame.iloc[:, table.columns.get_loc(found.column)]):
            if isinstance(cell, _PICTURES):
                found.sources[position] = cell
        return found

    @classmethod
    def _from_export(cls, export: Export, levels: Sequence[str]) -> Self:
        export = export.with_levels(list(levels)) if levels else export
        problems = Problems(valid_unicode(str(export.file)), export.table.index.to_numpy())
        return cls._located(export.table, export.columns, export.base, problems, export.levels)

    @classmethod
    def _located(
        cls,
        table: pd.DataFrame,
        own_columns: pd.DataFrame,
        base: Path,
        problems: Problems,
        levels: list[str] | None = None,
    ) -> Self:
        column = _photo_column(table, problems.file)
        if (remote := np.flatnonzero(table[column].str.match(_WEB_ADDRESS))).size:
            raise HrnError(
                f"{problems.file}, row {problems.places[remote[0]]}: the photo is a web address. "
                "Download the photos with `hrn fetch`, and use the table that it writes."
            )
        sources = locate(table[column].tolist(), base.absolute())
        return cls(table, own_columns, column, sources, problems, levels)

    def photos(self) -> Iterator[Photo]:
        """A photo per row, under the name that the table gives it."""
        rows = zip(self.sources, self.table[self.column], as_boxes(self.boxes()), strict=True)
        return (Photo("" if at is None else at, alias=name, box=box) for at, name, box in rows)

    def box_columns(self) -> list[str]:
        """All four, or none."""
        found = {name: find_column(self.table, name, self.problems.file) for name in BOX_COLUMNS}
        if any(found.values()) and (missing := [name for name in found if not found[name]]):
            raise HrnError(f"{self.problems.file} has boxes, but no {some(missing)}. Add them.")
        return list(filter(None, found.values()))

    def boxes(self) -> np.ndarray:
        """[P, 4] each row's box, cut to the frame, or NaN. One that is no box is an error."""
        if not (columns := self.box_columns()):
            return np.full((len(self.table), 4), np.nan)
        text = self.table[columns].astype("str")
        numbers = text.apply(lambda c: pd.to_numeric(c.str.replace(",", "."), errors="coerce"))
        corner, size = np.hsplit(numbers.to_numpy(float), 2)
        start, end = corner.clip(0, 1), (corner + size).clip(0, 1)
        inside = (corner >= -_BOX_SLACK) & (corner + size <= 1 + _BOX_SLACK) & (end > start)
        valid = inside.all(axis=1)
        for at in np.flatnonzero(~valid & ~text.isin(["", "NA", "NaN", "nan"]).all(axis=1)):
            message = (
                f"'{', '.join(text.iloc[at])}' is not a box inside the photo. Give "
                f"{', '.join(BOX_COLUMNS)} as fractions from 0 to 1, or leave all four blank."
            )
            self.problems.error("bad-box", message, [int(at)])
        return np.where(valid[:, None], np.c_[start, end - start].round(6), np.nan)

    def observation_columns(self) -> list[str]:
        """The columns that say which photos show one subject, likeliest first."""
        file, names = self.problems.file, set(map(header_key, self.table.columns))
        found = [find_column(self.table, key, file) for key in _OBSERVATION_HEADERS if key in names]
        return [column for column in filter(None, found) if _names_subjects(self.table[column])]

    def names_in(self, column: str) -> np.ndarray:
        """A column of identifiers, with a blank for R's `NA`."""
        cells = self.table[column]
        return cells.where(~cells.isin(["NA", "N/A", "NaN", "NULL", "None"]), "").to_numpy(object)


def _names_subjects(column: pd.Series) -> bool:
    """A `sequence` may instead count a burst's frames, and an `event` say what set it off."""
    key, cells = header_key(str(column.name)), column[column != ""]
    is_certain = key == "observation" or key.endswith("id")
    return len(cells) > 0 and (is_certain or cells.nunique() ** 2 > len(cells))


def _as_text(cell: object) -> str:
    if isinstance(cell, str):
        return valid_unicode(cell.strip())
    if isinstance(cell, _PICTURES):
        return Photo(cell).name
    if isinstance(cell, list | tuple):
        return SEPARATOR.join(map(_as_text, cell))
    if pd.isna(cell):
        return ""
    # One missing value turns a column of whole numbers into floats.
    return valid_unicode(str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell))


def _photo_column(table: pd.DataFrame, file: str) -> str:
    if first := next(filter(is_photo_name, table.columns), None):
        raise HrnError(
            f"{file} has no header: its first row is the photo '{first}'. Add a row above it "
            "that names the columns, such as image,order,family,species."
        )
    named = [column for name in _PHOTO_HEADERS if (column := find_column(table, name, file))]
    top = [(str(name), cells.tolist()) for name, cells in table.head(100).items()]
    remote = [name for name, cells in top if any(re.match(_WEB_ADDRESS, cell) for cell in cells)]
    holding = [name for name, cells in top if name not in remote and any(map(_is_photo, cells))]
    if found := [column for column in named if column in holding] or holding or named or remote:
        return found[0]
    raise HrnError(
        f"{file} has no column of photos among {some(list(table.columns), 20)}. Put the photos' "
        "paths in a column named 'image'."
    )


def _is_photo(cell: str) -> bool:
    return is_photo_name(cell) or cell in IN_MEMORY
