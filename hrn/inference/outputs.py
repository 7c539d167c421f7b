"""The files that `predict` writes: the result, and the progress that survives a crash."""

import json
import pickle
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np
import pandas as pd

from hrn.data.exports import results
from hrn.data.outputs import replacing_own, require_replaceable
from hrn.data.sheets.writing import write_csv
from hrn.errors import HrnError, unknown
from hrn.inference.answers import Ranking
from hrn.progress import log
from hrn.taxonomy import Taxonomy

FORMATS = ("csv", "megadetector", "camtrap-dp")


def writer(
    out: Path, format: str | None, tree: Taxonomy, source: Any, boxes: str | Path | None
) -> Callable[[Iterable[pd.DataFrame]], None]:
    """What writes tables of answers to `out`. It checks `out` before it asks for the first."""
    source = source if isinstance(source, str | Path) else None
    if format == "megadetector":
        return partial(results.write_megadetector, tree=tree, out=out, source=source, boxes=boxes)
    if format == "camtrap-dp":
        return partial(results.write_camtrap_dp, tree=tree, out=out, source=source)
    if format != "csv":
        raise unknown("format", str(format), FORMATS)
    if out.suffix.lower() != ".csv":
        raise HrnError(f"Cannot write answers to {out}. End its name in .csv, or give --format.")
    return partial(_write_csv, out=out)


def _write_csv(tables: Iterable[pd.DataFrame], out: Path) -> None:
    require_replaceable(out)
    with aligned(tables, out.parent) as whole, replacing_own(out) as unfinished:
        write_csv(whole, unfinished)


@contextmanager
def aligned(tables: Iterable[pd.DataFrame], folder: Path) -> Iterator[Iterator[pd.DataFrame]]:
    """`tables` with the columns of all, once the last has come. They wait on disk in `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    columns: dict[str, None] = {}
    with TemporaryFile(dir=folder) as spool:
        count = 0
        for count, table in enumerate(tables, 1):  # noqa: B007
            columns |= dict.fromkeys(table)
            pickle.dump(table, spool)
        spool.seek(0)
        yield (pickle.load(spool).reindex(columns=list(columns)) for _ in range(count))


class Checkpoint:
    """The finished blocks of a job, by a digest of all that they depend on.

    It is a hidden file beside the result, and goes once that is whole. A damaged one starts anew.
    """

    def __init__(self, out: Path) -> None:
        self.path = out.absolute().with_name(f".{out.absolute().name}.hrn-progress")

    def get(self, key: bytes) -> Ranking | None:
        rows = self.path.exists() and self._run("SELECT ranking FROM blocks WHERE key = ?", key)
        return Ranking(*map(np.array, json.loads(rows[0][0]))) if rows else None

    def put(self, key: bytes, ranking: Ranking) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        text = json.dumps([part.tolist() for part in ranking])
        self._run("REPLACE INTO blocks VALUES (?, ?)", key, text)

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)

    def _run(self, statement: str, *values: Any) -> list[tuple]:
        try:
            with closing(sqlite3.connect(self.path, timeout=60)) as store, store:
                store.execute("CREATE TABLE IF NOT EXISTS blocks (key BLOB PRIMARY KEY, ranking)")
                return store.execute(statement, values).fetchall()
        except sqlite3.OperationalError as error:
            raise HrnError(f"Cannot write in {self.path.parent}: {error}.") from error
        except sqlite3.DatabaseError:
            log.warning(f"{self.path} is damaged, so the work starts again.")
            self.remove()
            return []
