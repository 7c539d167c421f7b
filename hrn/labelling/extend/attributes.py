"""A table of attributes: a row per leaf, its name first, then a number for each attribute."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from hrn.data.sheets.reading import UNNAMED, read_sheet
from hrn.errors import HrnError
from hrn.files import user_path
from hrn.progress import log
from hrn.taxonomy import SEPARATOR, Taxonomy, name_key

_NAME_HEADERS = ("leaf", "label", "name")
_WORDS = {"yes": "1", "true": "1", "no": "0", "false": "0"}
_MISSING = ("", "na", "n/a", "nan", "null", "#n/a")
_NUMBER_START = re.compile(r"[+\-\u2212]?[.,]?\d")
_DECIMAL_COMMA = re.compile(r"[+-]?\d*,\d+(e[+-]?\d+)?")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


def read_attributes(source: str | Path | pd.DataFrame, tree: Taxonomy) -> dict[int, np.ndarray]:
    """Each described leaf's [A] attributes, by node. Rows for other leaves are passed over.

    An empty cell takes its column's mean over the described leaves.
    """
    headers = [*map(name_key, tree.levels), *_NAME_HEADERS]
    if isinstance(source, pd.DataFrame):
        place, table = "The attributes", _as_sheet(source)
    else:
        place, table = str(source), read_sheet(user_path(source), headers)
    names, cells = _names_and_cells(table, headers)
    rows = _rows_by_leaf(names, tree, place)
    if not rows:
        raise HrnError(
            f"{place}: no row names a leaf of the model, such as '{tree.name(tree.leaves[0])}'. "
            "Put the leaves' names in the first column."
        )
    cells = _without_remarks(cells.loc[list(rows.values())], place)
    numbers = _numbers(cells, place).dropna(axis=1, how="all")
    if not (numbers.nunique() > 1).any():
        raise HrnError(f"{place}: no column tells the leaves apart. Add columns of numbers.")
    values = numbers.fillna(numbers.mean()).to_numpy(np.float32)
    return dict(zip(rows, values, strict=True))


def _as_sheet(frame: pd.DataFrame) -> pd.DataFrame:
    """As `read_sheet` would give it. An index of names counts as the first column."""
    named = not pd.api.types.is_integer_dtype(frame.index)
    frame = frame.reset_index(drop=not named).rename(columns=str).astype(object)
    return frame.where(frame.notna(), "").map(lambda cell: str(cell).strip())


def _names_and_cells(table: pd.DataFrame, headers: list[str]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The columns that name the leaves, coarse to fine, and those that describe them."""
    if str(table.columns[0]).startswith(UNNAMED) and table.iloc[:, 0].str.isdecimal().all():
        table = table.iloc[:, 1:]  # the row numbers that R and pandas write
    keys = [name_key(column) for column in table.columns]
    levels = [keys.index(key) for key in headers if key in keys and key not in _NAME_HEADERS]
    general = [keys.index(key) for key in _NAME_HEADERS if key in keys]
    others = [at for at in range(len(keys)) if at not in (levels + general or [0])]
    return table.iloc[:, general[:1] or levels or [0]], table.iloc[:, others]


def _rows_by_leaf(names: pd.DataFrame, tree: Taxonomy, place: str) -> dict[int, int]:
    rows: dict[int, int] = {}
    for row, cells in zip(names.index, names.to_numpy(), strict=True):
        parts = [part.strip() for cell in cells for part in cell.split(SEPARATOR.strip()) if part]
        leaves = [node for node in tree.matches(parts) if tree.is_leaf[node]] if parts else []
        if len(leaves) > 1:
            options = " or ".join(f"'{tree.full_name(leaf)}'" for leaf in leaves)
            raise HrnError(f"{place}, row {row}: this may be {options}. Give the whole path.")
        if leaves and rows.setdefault(leaves[0], row) != row:
            raise HrnError(
                f"{place}, rows {rows[leaves[0]]} and {row}: both describe "
                f"'{tree.name(leaves[0])}'. Keep one."
            )
    return rows


def _without_remarks(cells: pd.DataFrame, place: str) -> pd.DataFrame:
    """Leave out the columns in which no cell even begins like a number."""
    numeric = cells.map(lambda cell: cell.lower() in _WORDS or bool(_NUMBER_START.match(cell)))
    useful = numeric.any().to_numpy(bool)
    if not useful.all():
        names = ", ".join(f"'{name}'" for name in cells.columns[~useful])
        log.warning(f"{place}: columns without numbers are not used: {names}.")
    return cells.loc[:, useful]


def _numbers(cells: pd.DataFrame, place: str) -> pd.DataFrame:
    """The cells as floats, NaN where missing. A comma is a decimal one if some cell proves it."""
    text = cells.map(lambda cell: _WORDS.get(cell.lower(), cell.lower().replace("\u2212", "-")))
    commas = [cell for cell in text.to_numpy().flat if _DECIMAL_COMMA.fullmatch(cell)]
    if not all(map(_THOUSANDS.fullmatch, commas)):
        text = text.map(lambda cell: cell.replace(",", "."))
    numbers = text.apply(pd.to_numeric, errors="coerce").astype(float)
    wrong = ~(numbers.abs() < np.finfo(np.float32).max) & ~text.isin(_MISSING)
    for row, column in np.argwhere(wrong.to_numpy()):
        raise HrnError(
            f"{place}, row {cells.index[row]}, column '{cells.columns[column]}': "
            f"'{cells.iat[row, column]}' is not a plain number. Write it like 1234.5, yes or no, "
            "or remove the column."
        )
    return numbers
