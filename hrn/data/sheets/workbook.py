"""The text that Excel shows in a workbook's cells."""

import re
import warnings
from contextlib import closing
from datetime import datetime
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import ZipFile

import openpyxl
from openpyxl.utils import range_boundaries

from hrn.data.problems import some
from hrn.errors import HrnError
from hrn.limits import enforce

_STRICT = b"http://purl.oclc.org/ooxml/"
_TRANSITIONAL = {
    b"spreadsheetml/main": b"spreadsheetml/2006/main",
    b"officeDocument/relationships": b"officeDocument/2006/relationships",
}
_FORMULA = re.compile(rb"<c ([^>]*)>\s*<f\b[^>]*?(?:/>|>[^<]*</f>)\s*(?:<v>([^<]*)</v>)?(<is>)?")


class Sheet(NamedTuple):
    records: list[tuple[int, str]]
    """The rows that hold something: each one's number, and its cells joined by NUL."""
    uncomputed: list[str]
    """The cells whose formula has no saved value, as in `C2`."""

    def require_values(self, path: Path) -> None:
        if self.uncomputed:
            raise HrnError(
                f"{path}: the formulas in {some(self.uncomputed)} have no saved value. Open the "
                "workbook in Excel or LibreOffice, and save it again."
            )


def read_workbook(path: Path) -> dict[str, Sheet]:
    """Every visible sheet."""
    try:
        with ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
            enforce("bytes when unpacked", size, path)
            about = archive.read("xl/workbook.xml")
            file = _as_transitional(archive) if _STRICT in about else path
        # Programs that cannot compute formulas save a zero, and ask Excel to compute them all.
        unsaved = (b"", b"0") if b'fullCalcOnLoad="1"' in about else (b"",)
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # about styles
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            with closing(book):
                visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
                if not visible:
                    raise ValueError("it shows no sheet")
                return {sheet.title: _read(path, sheet, unsaved) for sheet in visible}
    except (HrnError, PermissionError, MemoryError):
        raise
    except Exception as error:  # Damage shows as zip, XML, key and value errors alike.
        raise HrnError(
            f"{path} is not a workbook that hrn can open ({error}). Save it again as .xlsx, "
            "without a password."
        ) from error


def _as_transitional(archive: ZipFile) -> BytesIO:
    """A Strict Open XML workbook under the usual namespaces, which are all that openpyxl knows."""
    with ZipFile(file := BytesIO(), "w") as copy:
        for name in archive.namelist():
            content = archive.read(name)
            for strict, usual in _TRANSITIONAL.items():
                usual = b"http://schemas.openxmlformats.org/" + usual
                content = content.replace(_STRICT + strict, usual)
            copy.writestr(name, content)
    return file


def _read(path: Path, sheet: Any, unsaved: tuple[bytes, ...]) -> Sheet:
    # openpyxl shows merged cells, and formulas beside their values, only at many times the cost.
    with sheet._get_source() as source:
        xml = source.read()
    enforce("rows", max(map(int, re.findall(rb'row [^>]*?\br="(\d+)"', xml)), default=0) - 1, path)
    uncomputed = [
        b"".join(re.findall(rb'\br="(\w+)"', cell)).decode()
        for cell, value, inline in _FORMULA.findall(xml)
        if value in unsaved and not inline and b't="str"' not in cell  # which may be empty
    ]
    sheet.reset_dimensions()  # Some programs record a wrong size, which would cut rows off.
    rows = {
        number: filled
        for number, row in enumerate(sheet.iter_rows(), 1)
        if (filled := {cell.column: _text(cell) for cell in row if cell.value is not None})
    }
    for cells in re.findall(rb'mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"', xml):
        # A name merged down a column belongs to every row beside it.
        column, top, _, bottom = range_boundaries(cells.decode())
        enforce("rows", bottom - 1, path)
        for number in filter(rows.__contains__, range(top + 1, bottom + 1)):
            rows[number][column] = rows.get(top, {}).get(column, "")
    used = sorted(set().union(*rows.values()))
    records = [(at, "\0".join(row.get(column, "") for column in used)) for at, row in rows.items()]
    return Sheet(records, uncomputed)


def _text(cell: Any) -> str:
    value = cell.value
    if isinstance(value, datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if type(value) in (int, float) and value == int(value):
        # A format such as 0000000 is how a spreadsheet keeps an identifier's leading zeros.
        padded = re.fullmatch("0+", cell.number_format)
        return str(int(value)).zfill(len(padded[0]) if padded else 0)
    return str(value).strip()
