"""Writing a result over hrn's own earlier one, but never over a user's file or edits.

A hidden file beside the result keeps the checksums of what hrn wrote there.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pandas as pd

from hrn.data.sheets.writing import write_csv
from hrn.errors import HrnError
from hrn.files import replacing

_ROWS_AT_ONCE = 20_000


def require_replaceable(path: Path) -> None:
    """Refuse a file other than one that `replacing_own` wrote and nobody has changed since."""
    known = _checksums(path)
    is_ours = path.is_file() and known.is_file() and _checksum(path) in known.read_text()
    if path.exists() and not is_ours:
        raise HrnError(f"{path} exists, and is not as hrn left it. Move it away, or change --out.")


@contextmanager
def replacing_own(path: Path) -> Iterator[Path]:
    """As `replacing`, for a path that is free or passes `require_replaceable`."""
    require_replaceable(path)
    with replacing(path) as partial:
        yield partial
        # The old checksum stays, as the old file does if the process is killed here.
        with _checksums(path).open("a") as known:
            known.write(_checksum(partial) + "\n")


def write_table(table: pd.DataFrame, path: Path, encoding: str = "utf-8-sig") -> None:
    """Write a CSV through `replacing_own`."""
    starts = range(0, len(table) or 1, _ROWS_AT_ONCE)
    with (
        replacing_own(path) as partial,
        partial.open("w", encoding=encoding, errors="backslashreplace", newline="") as file,
    ):
        write_csv((table.iloc[start : start + _ROWS_AT_ONCE] for start in starts), file)


def _checksums(path: Path) -> Path:
    return path.with_name(f".{path.name}.sha256")


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
