"""Reading tables as people save them."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterable
from itertools import islice
from pathlib import Path

import pandas as pd

from hrn.data.sheets.writing import unescaped
from hrn.errors import HrnError, printable
from hrn.limits import enforce
from hrn.progress import log
from hrn.taxonomy import name_key

Rows = list[tuple[str, ...]]

_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
TABLE_SUFFIXES = (".csv", ".tsv", *_WORKBOOK_SUFFIXES)
UNNAMED = "unnamed"
"""A column with no header is called this, followed by its number."""

_DELIMITERS = ",\t;|"
_TOP_ROWS = 100  # enough to see a table's layout


def read_sheet(path: Path, headers: Collection[str] = ()) -> pd.DataFrame:
    """A CSV, TSV or Excel table as trimmed text, indexed by the row numbers that Excel shows.

    Titles above the header and empty rows are left out. `headers` are column names to expect,
    as `name_key` gives them; they help to find the right sheet and row.
    """
    if not path.is_file():
        raise HrnError(f"There is no file {path}. Check the path.")
    if path.suffix.lower() in (".xls", ".xlsb", ".ods", ".numbers"):
        raise HrnError(f"{path}: hrn does not read {path.suffix} files. Save it as .xlsx or CSV.")
    is_workbook = path.suffix.lower() in _WORKBOOK_SUFFIXES
    rows = _read_workbook(path, headers) if is_workbook else _read_delimited(path)
    start = _find_header(rows, headers)
    if start is None:
        raise HrnError(f"{path} is empty. It needs a header row and a row for each entry.")
    if not is_workbook:
        _refuse_overflow(path, rows, start)
    return _to_frame(path, rows, start)


def _read_workbook(path: Path, headers: Collection[str]) -> Rows:
    """The sheet with the expected headers or, failing that, the longest one."""
    from hrn.data.sheets.workbook import read_workbook

    sheets = read_workbook(path)
    fitting = [
        name
        for name, rows in sheets.items()
        if (start := _find_header(rows, headers)) is not None and _holds(rows[start], headers)
    ]
    chosen = max(fitting or sheets, key=lambda name: sum(map(any, sheets[name])))
    if others := [name for name in fitting if name != chosen]:
        message = f"{path}: only the sheet '{chosen}' is read, not {', '.join(others)}."
        log.warning("%s", printable(message))
    return sheets[chosen]


def _read_delimited(path: Path) -> Rows:
    text = _read_text(path)
    enforce("rows", text.count("\n") - 1, path)
    top = text[:100_000].splitlines()[:_TOP_ROWS]
    delimiter = max(_DELIMITERS, key=lambda delimiter: _regularity(top, delimiter))
    if delimiter == "\t" and _has_stray_quotes(text):
        # Biodiversity exports never quote, so a quote in them is just a character.
        lines = text.split("\n")
        return [tuple(_clean(_unquote(cell)) for cell in line.split("\t")) for line in lines]
    rows: Rows = []
    try:
        for cells in _parse(text, delimiter):
            rows.append(tuple(map(_clean, cells)))
    except csv.Error as error:
        raise HrnError(
            f'{path}, row {len(rows) + 1}: a quote (") does not enclose a whole cell ({error}). '
            "Remove it, or save the table again from a spreadsheet."
        ) from error
    return rows


def _read_text(path: Path) -> str:
    fix = "Save it as 'CSV UTF-8' or as .xlsx."
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise HrnError(f"{path}, line {line}: the file's encoding is not UTF-8. {fix}") from error
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise HrnError(
            f"{path}, line {line}: there is a NUL byte, so the file is damaged or its encoding "
            f"is not UTF-8. {fix}"
        )
    return text


def _parse(text: str, delimiter: str) -> Iterable[list[str]]:
    lines = (line.rstrip(" \n") + "\n" for line in io.StringIO(text))
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)


def _regularity(lines: list[str], delimiter: str) -> int:
    """How well `delimiter` explains some lines: it should split most, and into equal numbers."""
    counts = [re.sub(r'"[^"]*"', "", line).count(delimiter) for line in lines if line.strip()]
    split = Counter(filter(None, counts))
    return split.total() + max(split.values()) if 4 * split.total() > len(counts) else 0


def _has_stray_quotes(text: str) -> bool:
    """Whether reading quotes in tab-separated text fails, or runs rows together."""
    try:
        rows = _parse(text, "\t") if '"' in text else []
        return any("\n" in cell and "\t" in cell for cells in rows for cell in cells)
    except csv.Error:
        return True


def _unquote(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if re.fullmatch(r'"([^"]|"")*"', cell) else cell


def _clean(cell: str) -> str:
    return unescaped(cell.strip())


def _find_header(rows: Rows, headers: Collection[str]) -> int | None:
    """The position of the header: unlike a title, it names every column that most rows use."""
    top = dict(islice(((at, row) for at, row in enumerate(rows) if any(row)), _TOP_ROWS))
    body = list(top.values())[len(top) // 2 :]
    use = Counter(column for row in body for column, cell in enumerate(row) if cell)
    # R and pandas leave the first column, their index, without a name.
    used = sorted(column for column, count in use.items() if 2 * count > len(body))[1:]
    full = [at for at, row in top.items() if all(any(row[c : c + 1]) for c in used)]
    expected = [at for at, row in top.items() if _holds(row, headers)]
    return next(iter([at for at in expected if at in full] or expected or full or top), None)


def _holds(row: tuple[str, ...], headers: Collection[str]) -> bool:
    return any(name_key(cell) in headers for cell in row)


def _refuse_overflow(path: Path, rows: Rows, start: int) -> None:
    """A row that is longer than the header has had its cells shifted by a bare delimiter."""
    width = len(rows[start])
    for number, row in enumerate(rows[start:], start + 1):
        if any(row[width:]):
            raise HrnError(
                f"{path}, row {number}: '{next(filter(None, row[width:]))}' lies beyond the "
                f"{width} columns of the header. Put quotes around a cell that holds the "
                "delimiter, or name the extra column."
            )


def _to_frame(path: Path, rows: Rows, start: int) -> pd.DataFrame:
    header = rows[start]
    # The header comes again where files were joined end to end.
    kept = [at for at in range(start + 1, len(rows)) if any(rows[at]) and rows[at] != header]
    if not kept:
        raise HrnError(f"{path} has no rows below its header, row {start + 1}.")
    width = max(map(len, rows))
    padded = [rows[at] + ("",) * (width - len(rows[at])) for at in [start, *kept]]
    cells = pd.DataFrame(padded, dtype=object)
    cells = cells.loc[:, (cells != "").any()]
    names = [name or f"{UNNAMED} {column + 1}" for column, name in cells.iloc[0].items()]
    return cells.iloc[1:].set_axis(names, axis=1).set_axis(pd.Index(kept) + 1)
