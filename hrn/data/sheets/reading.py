"""Reading tables as people save them, into columns of Arrow text.

Between the file and the columns, a row is a record: one string, its cells joined by NUL. Arrow
splits records in bulk, so no Python object is kept per cell.
"""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import batched, chain, islice
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from hrn.data.sheets.writing import unescaped
from hrn.errors import HrnError, printable
from hrn.limits import LIMITS, enforce
from hrn.progress import log
from hrn.taxonomy import name_key

_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
TABLE_SUFFIXES = (".csv", ".tsv", *_WORKBOOK_SUFFIXES)
UNNAMED = "unnamed"
"""A column with no header is called this, followed by its number."""

_DELIMITERS = ",\t;|"
_TOP_ROWS = 100  # enough to see a table's layout
_BATCH_CELLS = 1_000_000
_MANY_CELLS = 50_000_000
_NOT_A_CELL = re.compile(r'"(?:(?<=[^\0]")|(?=[^\0\n]))')

Record = tuple[int, str]
"""A row's number and its cells."""


class _StrayQuoteError(HrnError):
    pass


def read_sheet(path: Path, headers: Collection[str] = ()) -> pd.DataFrame:
    """A CSV, TSV or Excel table as trimmed text, indexed by the row numbers that Excel shows.

    Titles above the header and empty rows are left out. `headers` are column names to expect,
    as `name_key` gives them; they help to find the right sheet and row.
    """
    if not path.is_file():
        raise HrnError(f"There is no file {path}. Check the path.")
    if path.suffix.lower() in (".xls", ".xlsb", ".ods", ".numbers"):
        raise HrnError(f"{path}: hrn does not read {path.suffix} files. Save it as .xlsx or CSV.")
    if path.suffix.lower() in _WORKBOOK_SUFFIXES:
        return _read_workbook(path, headers)
    _require_text(path)
    with path.open(encoding="utf-8-sig") as file:
        top = file.read(1_000_000).splitlines()[:_TOP_ROWS]
        delimiter = max(_DELIMITERS, key=lambda delimiter: _regularity(top, delimiter))
        theirs = csv.field_size_limit(LIMITS["characters in a cell"])
        try:
            file.seek(0)
            return _to_frame(path, _quoted_records(path, file, delimiter), headers)
        except _StrayQuoteError:
            if delimiter != "\t":
                raise
        finally:
            csv.field_size_limit(theirs)
        # Biodiversity exports never quote, so a quote in them is just a character.
        file.seek(0)
        return _to_frame(path, enumerate(map(_literal_record, file), 1), headers)


def _read_workbook(path: Path, headers: Collection[str]) -> pd.DataFrame:
    """The sheet with the expected headers or, failing that, the longest one."""
    from hrn.data.sheets.workbook import read_workbook

    sheets = read_workbook(path)
    fitting = [
        name
        for name, sheet in sheets.items()
        if any(_holds(_cells(record), headers) for _, record in sheet.records[:_TOP_ROWS])
    ]
    chosen = max(fitting or sheets, key=lambda name: len(sheets[name].records))
    if others := [name for name in fitting if name != chosen]:
        message = f"{path}: only the sheet '{chosen}' is read, not {', '.join(others)}."
        log.warning("%s", printable(message))
    sheets[chosen].require_values(path)
    return _to_frame(path, sheets[chosen].records, headers)


def _require_text(path: Path) -> None:
    """Refuse a file with too many lines, or that is not UTF-8, before any of it is parsed."""
    fix = "Save it as 'CSV UTF-8' or as .xlsx."
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                text = line.decode()
            except UnicodeDecodeError as error:
                message = f"{path}, line {number}: the file's encoding is not UTF-8. {fix}"
                raise HrnError(message) from error
            if "\0" in text:
                raise HrnError(
                    f"{path}, line {number}: there is a NUL byte, so the file is damaged or its "
                    f"encoding is not UTF-8. {fix}"
                )
            enforce("rows", number - 1, path)


def _regularity(lines: list[str], delimiter: str) -> int:
    """How well `delimiter` explains some lines: it should split most, and into equal numbers."""
    counts = [re.sub(r'"[^"]*"', "", line).count(delimiter) for line in lines if line.strip()]
    split = Counter(filter(None, counts))
    return split.total() + max(split.values()) if 4 * split.total() > len(counts) else 0


def _quoted_records(path: Path, file: Iterable[str], delimiter: str) -> Iterator[Record]:
    lines = (line.rstrip(" \n") + "\n" for line in file)
    for number, line in enumerate(lines, 1):
        if (record := _simple_record(line, delimiter)) is not None:
            yield number, record
            continue
        # A quoted cell may go on in the next lines, which the reader then takes from `lines`.
        reader = csv.reader(
            chain([line], lines), delimiter=delimiter, skipinitialspace=True, strict=True
        )
        try:
            cells = next(reader)
            if delimiter == "\t" and any("\n" in cell and "\t" in cell for cell in cells):
                raise csv.Error("it runs rows together")
        except csv.Error as error:
            if "field limit" in str(error) and reader.line_num == 1:
                enforce("characters in a cell", len(line), f"{path}, row {number},")
            raise _StrayQuoteError(
                f'{path}, row {number}: a quote (") does not enclose a whole cell ({error}). '
                "Remove it, or save the table again from a spreadsheet."
            ) from error
        yield number, "\0".join(cells)


def _simple_record(line: str, delimiter: str) -> str | None:
    """What the csv module makes of most lines, but several times as fast.

    None unless every pair of quotes encloses a whole cell.
    """
    if '"' not in line:
        return line.replace(delimiter, "\0")
    parts = line.split('"')
    outside = '"'.join(parts[::2]).replace(delimiter, "\0")  # A quoted cell is now one quote.
    if len(parts) % 2 == 0 or _NOT_A_CELL.search(outside) or len(line) > csv.field_size_limit():
        return None
    parts[::2] = outside.split('"')
    return "".join(parts)


def _literal_record(line: str) -> str:
    """A tab-separated line in which quotes count only around a whole cell."""
    record = line.rstrip("\n").replace("\t", "\0")
    if '"' not in record:
        return record
    quoted = r'"(?<![^\0]")((?:[^"\0]|"")*+)"(?![^\0])'
    return re.sub(quoted, lambda cell: cell[1].replace('""', '"'), record)


def _cells(record: str) -> list[str]:
    return [unescaped(cell.strip()) for cell in record.split("\0")]


def _to_frame(path: Path, records: Iterable[Record], headers: Collection[str]) -> pd.DataFrame:
    filled = (record for record in records if re.search(r"[^\0\s]", record[1]))
    if not (top := list(islice(filled, _TOP_ROWS))):
        raise HrnError(f"{path} is empty. It needs a header row and a row for each entry.")
    start = _find_header([_cells(record) for _, record in top], headers)
    first, header = top[start]
    names = _cells(header)
    enforce("columns", len(names), path)
    # The header comes again where files were joined end to end.
    again = (header, f"\ufeff{header}")
    body = (record for record in chain(top[start + 1 :], filled) if record[1] not in again)
    numbers: list[int] = []
    blocks = []
    for batch in batched(body, max(1, _BATCH_CELLS // len(names))):
        numbers += [number for number, _ in batch]
        blocks.append(_split_records(path, batch, len(names)))
    if not numbers:
        raise HrnError(f"{path} has no rows below its header, row {first}.")
    # pandas' own text type spends eight bytes on each cell's offset, and this one four.
    dtype = pd.ArrowDtype(pa.string()) if len(numbers) * len(names) > _MANY_CELLS else "str"
    columns = {
        at: pd.array(column, dtype)
        for at, column in enumerate(map(pa.chunked_array, zip(*blocks, strict=True)))
        if names[at] or pc.max(column).as_py()
    }
    table = pd.DataFrame(columns, index=np.array(numbers), copy=False)
    table.columns = pd.Index([names[at] or f"{UNNAMED} {at + 1}" for at in columns])
    return table


def _split_records(path: Path, batch: tuple[Record, ...], width: int) -> list[pa.Array]:
    """`width` columns of trimmed cells. Short rows are padded; a long one is refused."""
    rows = pc.split_pattern(pa.array([record for _, record in batch], pa.string()), "\0")
    cells = pc.utf8_trim_whitespace(rows.values)
    if (escaped := pc.starts_with(cells, "'")).true_count:
        plain = list(map(unescaped, cells.filter(escaped).to_pylist()))
        cells = pc.replace_with_mask(cells, escaped, pa.array(plain))
    starts, lengths = rows.offsets.to_numpy()[:-1], np.diff(rows.offsets)
    for at in np.flatnonzero(lengths > width):
        number, record = batch[at]
        if extra := record.split("\0", width)[width].replace("\0", " ").strip():
            raise HrnError(
                f"{path}, row {number}: '{extra[:80]}' lies beyond the {width} columns of the "
                "header. Put quotes around a cell that holds the delimiter, or name the extra "
                "column."
            )
    blank, cells = len(cells), pa.concat_arrays([cells, pa.array([""])])
    column = np.arange(width, dtype=np.int32)[:, None]
    cells = cells.take(np.where(column < lengths, starts + column, blank).ravel())
    # Each column gets memory of its own, which can be freed without the others'.
    return [pa.concat_arrays([cells.slice(at * len(batch), len(batch))]) for at in range(width)]


def _find_header(rows: list[list[str]], headers: Collection[str]) -> int:
    """The position of the header: unlike a title, it names every column that most rows use."""
    body = rows[len(rows) // 2 :]
    use = Counter(column for row in body for column, cell in enumerate(row) if cell)
    # R and pandas leave the first column, their index, without a name.
    used = sorted(column for column, count in use.items() if 2 * count > len(body))[1:]
    full = [at for at, row in enumerate(rows) if all(any(row[c : c + 1]) for c in used)]
    expected = [at for at, row in enumerate(rows) if _holds(row, headers)]
    return ([at for at in expected if at in full] or expected or full or [0])[0]


def _holds(row: list[str], headers: Collection[str]) -> bool:
    return any(name_key(cell) in headers for cell in row)
