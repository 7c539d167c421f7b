"""The text that Excel shows in a workbook's cells."""

import re
import warnings
from contextlib import closing
from datetime import datetime
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.utils import range_boundaries

from hrn.errors import HrnError


def read_workbook(path: Path) -> dict[str, list[tuple[str, ...]]]:
    """The rows of every visible sheet."""
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # about styles
            book = openpyxl.load_workbook(path, read_only=True, data_only=True)
            with closing(book):
                visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
                return {sheet.title: _rows(sheet) for sheet in visible}
    except (PermissionError, MemoryError):
        raise
    except Exception as error:  # Damage shows as zip, XML, key and value errors alike.
        raise HrnError(
            f"{path} is not a workbook that hrn can open ({error}). Save it again as .xlsx, "
            "without a password."
        ) from error


def _rows(sheet: Any) -> list[tuple[str, ...]]:
    sheet.reset_dimensions()  # Some programs record a wrong size, which would cut rows off.
    rows = [[_text(cell) for cell in row] for row in sheet.iter_rows()]
    # A name merged down a column belongs to every row beside it. openpyxl lists merged cells
    # only when it holds the whole sheet as objects, which takes many times the memory.
    with sheet._get_source() as source:
        merged = re.findall(rb'mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"', source.read())
    for cells in merged:
        column, top, _, bottom = range_boundaries(cells.decode())
        for row in rows[top - 1 : bottom]:
            row.extend([""] * (column - len(row)))
            row[column - 1] = rows[top - 1][column - 1]
    return list(map(tuple, rows))


def _text(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if type(value) in (int, float) and value == int(value):
        # A format such as 0000000 is how a spreadsheet keeps an identifier's leading zeros.
        padded = re.fullmatch("0+", cell.number_format)
        return str(int(value)).zfill(len(padded[0]) if padded else 0)
    return str(value).strip()
