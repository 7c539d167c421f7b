"""Writing tables that are safe to open in a spreadsheet."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import TextIO

import pandas as pd

from hrn.errors import printable
from hrn.files import replacing

# Text that a spreadsheet would run gets an apostrophe in front. So does such text behind its own
# apostrophes, which lets the reader take exactly one off. A signed number runs nothing.
_FORMULA = re.compile(r"(?![+-]?[\d.,]+(?:[eE][+-]?\d+)?$)'*\s*[=+\-@]")


def write_csv(frames: Iterable[pd.DataFrame], out: str | Path | TextIO) -> None:
    """Write `frames` one below another, as they come, so that no text can act as a formula.

    A file appears only once it is whole, and has the byte-order mark by which Excel knows UTF-8.
    """
    if isinstance(out, str | Path):
        with (
            replacing(Path(out)) as partial,
            partial.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file,
        ):
            write_csv(frames, file)
        return
    on_screen = out.isatty()

    def as_text(value: object) -> object:
        if not isinstance(value, str):
            return value
        # A lone carriage return would be written without quotes, and so start a row.
        text = printable(value) if on_screen else re.sub("\r\n?", "\n", value)
        return f"'{text}" if _FORMULA.match(text) else text

    for position, frame in enumerate(frames):
        safe = frame.rename(columns=as_text)
        for column, dtype in enumerate(frame.dtypes):
            if not pd.api.types.is_numeric_dtype(dtype):
                cells = map(as_text, frame.iloc[:, column])
                safe.isetitem(column, pd.Series(cells, index=frame.index, dtype=object))
        safe.to_csv(out, header=position == 0, index=False, lineterminator="\n")
        out.flush()


def unescaped(cell: str) -> str:
    """A cell without the apostrophe that `write_csv` puts before a formula."""
    return cell[1:] if cell[:1] == "'" and _FORMULA.match(cell, 1) else cell
