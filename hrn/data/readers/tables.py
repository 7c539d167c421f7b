"""Reading a label table: a file or a DataFrame with a row per photo."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from PIL import Image

from hrn.data.problems import Problems
from hrn.data.readers.columns import (
    find_column,
    header_key,
    infer_levels,
    label_candidates,
    named_columns,
    no_such_column,
)
from hrn.data.readers.labels import Labels
from hrn.data.readers.listing import SPLITS, Listing, checked_proposals, report_unchecked
from hrn.data.sheets.reading import read_sheet
from hrn.errors import HrnError
from hrn.images.finding import is_photo_name, locate
from hrn.images.photo import IN_MEMORY, Photo
from hrn.limits import enforce
from hrn.taxonomy import SEPARATOR, Taxonomy, name_key, positions_by_value

_PHOTO_HEADERS = [
    f"{noun}{gap}{detail}".strip()
    for noun in ("image", "photo", "img", "picture", "file", "")
    for detail in ("", "path", "file", "filename", "name")
    for gap in ("", " ")
    if noun or detail not in ("", "name")
]
"""Likeliest first."""


class PhotoTable(NamedTuple):
    """A table as text, with its photos found."""

    table: pd.DataFrame
    column: str
    """The one that names the photos."""
    sources: np.ndarray
    problems: Problems

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """Paths are relative to the file."""
        table = read_sheet(path, _PHOTO_HEADERS)
        column = _photo_column(table, str(path))
        sources = locate(table[column].tolist(), path.absolute().parent)
        return cls(table, column, sources, Problems(str(path), table.index.to_numpy()))

    @classmethod
    def from_frame(cls, frame: pd.DataFrame) -> Self:
        """Paths are relative to the working folder."""
        problems = Problems("The DataFrame", np.arange(len(frame)))
        if frame.empty:
            raise HrnError("The DataFrame is empty. It needs a row for each photo.")
        enforce("rows", len(frame), problems.file)
        cells = {at: list(map(_as_text, frame.iloc[:, at])) for at in range(frame.shape[1])}
        table = pd.DataFrame(cells, dtype=object).set_axis(frame.columns.map(str), axis=1)
        column = _photo_column(table, problems.file)
        sources = locate(table[column].tolist(), Path.cwd())
        for position, cell in enumerate(frame.iloc[:, table.columns.get_loc(column)]):
            if isinstance(cell, Image.Image | np.ndarray):
                sources[position] = cell
        return cls(table, column, sources, problems)

    def photos(self) -> Iterator[Photo]:
        """A photo per row, under the name that the table gives it."""
        for source, name in zip(self.sources, self.table[self.column], strict=True):
            yield Photo("" if source is None else source, alias=name)


def list_file(path: Path, tree: Taxonomy | None, levels: Sequence[str]) -> Listing:
    name = path.absolute().parent.name if path.stem.lower() == "labels" else path.stem
    return _listing(name, PhotoTable.from_file(path), tree, levels)


def list_frame(frame: pd.DataFrame, tree: Taxonomy | None, levels: Sequence[str]) -> Listing:
    return _listing("photos", PhotoTable.from_frame(frame), tree, levels)


def _as_text(cell: object) -> str:
    if isinstance(cell, str):
        return cell.strip()
    if isinstance(cell, Image.Image | np.ndarray):
        return Photo(cell).name
    if isinstance(cell, list | tuple):
        return SEPARATOR.join(map(_as_text, cell))
    if pd.isna(cell):
        return ""
    # One missing value turns a column of whole numbers into floats.
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def _listing(name: str, found: PhotoTable, tree: Taxonomy | None, levels: Sequence[str]) -> Listing:
    table, photos, sources, problems = found
    # `--levels group,species` makes `group` a level.
    claimed = set(map(header_key, [*levels, *(tree.levels if tree else ())]))
    split, group = (
        None if role in claimed else find_column(table, role, problems.file)
        for role in ("split", "group")
    )
    report_unchecked(table, levels, problems)
    checked = checked_proposals(table)
    others = table.drop(columns=[column for column in (photos, split, group) if column])
    return Listing(
        name=name,
        table=table.reset_index(drop=True),
        images=table[photos].to_numpy(),
        sources=sources,
        labels=_read_labels(others, problems.file, tree, levels),
        problems=problems,
        splits=_read_splits(table[split], problems) if split else None,
        groups=table[group].to_numpy() if group else None,
        checked=Labels.from_columns(checked.to_frame()) if checked.any() else None,
    )


def _photo_column(table: pd.DataFrame, file: str) -> str:
    if first := next(filter(is_photo_name, table.columns), None):
        raise HrnError(
            f"{file} has no header: its first row is the photo '{first}'. Add a row above it "
            "that names the columns, such as image,order,family,species."
        )
    named = [column for name in _PHOTO_HEADERS if (column := find_column(table, name, file))]
    holding = [name for name, cells in table.head(100).items() if any(map(_is_photo, cells))]
    if found := [column for column in named if column in holding] or holding or named:
        return found[0]
    raise HrnError(
        f"{file} has no column of photos among {', '.join(table.columns)}. Put the photos' "
        "paths in a column named 'image'."
    )


def _is_photo(cell: str) -> bool:
    return is_photo_name(cell) or cell in IN_MEMORY


def _read_labels(
    table: pd.DataFrame, file: str, tree: Taxonomy | None, levels: Sequence[str]
) -> Labels:
    if levels and not any(find_column(table, level, file) for level in levels):
        return _read_named_paths(table, file, levels)
    if levels:
        columns = named_columns(table, levels, file)
    elif tree and find_column(table, tree.levels[-1], file):
        columns = [column for name in tree.levels if (column := find_column(table, name, file))]
    else:
        columns = infer_levels(table, file)
    return Labels.from_columns(table[columns])


def _read_named_paths(table: pd.DataFrame, file: str, levels: Sequence[str]) -> Labels:
    """`--levels` that names no column names the levels within a table's one column of labels."""
    columns = label_candidates(table, file)
    if len(columns) > 1:
        raise no_such_column(table, levels[0], file)
    return Labels.from_columns(table[columns], levels)


def _read_splits(column: pd.Series, problems: Problems) -> np.ndarray:
    codes, names = pd.factorize(column)
    splits = np.array([SPLITS.get(name_key(name) or "train", "") for name in names], dtype=object)
    for code, positions in positions_by_value(codes, splits[codes] == "").items():
        message = f"Unknown split '{names[code]}'. Write train, val or test; a blank is train."
        problems.error("unknown-split", message, positions)
    return splits[codes]
