"""The feature store: one SQLite file of vectors by key, which every command and process shares.

It can always be computed again, so a store that is damaged or cannot be written only costs time.
"""

import os
import sqlite3
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from threading import Lock

import numpy as np

from hrn.errors import HrnError
from hrn.files import cache_dir
from hrn.progress import log

DEFAULT_GIGABYTES = 10

_SCHEMA = """
    PRAGMA page_size = 16384;
    PRAGMA journal_mode = TRUNCATE;
    PRAGMA synchronous = OFF;
    CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, used INT, checksum INT, vector BLOB);
    CREATE INDEX IF NOT EXISTS by_use ON vectors (used);
"""
_SECONDS_PER_USE = 3600
"""Reading a vector renews it at most this often, so that most reads write nothing."""
_lock = Lock()  # SQLite would make a process's threads poll for each other


class FeatureStore:
    """float32 vectors by key. Past `HRN_CACHE_GB`, the least recently used are dropped."""

    def __init__(self) -> None:
        self.path = cache_dir() / "features.sqlite"
        self._usable = True
        cap = os.environ.get("HRN_CACHE_GB") or DEFAULT_GIGABYTES
        try:
            self._most_bytes = float(cap) * 2**30
        except ValueError:
            raise HrnError(f"HRN_CACHE_GB is a number of gigabytes, not '{cap}'.") from None

    def get(self, keys: Sequence[bytes]) -> dict[bytes, np.ndarray]:
        """The vectors that are stored whole, by key."""
        rows, now, marks = [], int(time.time()), ",".join("?" * len(keys))
        with self._transaction() as store:
            rows = store.execute(f"SELECT * FROM vectors WHERE key IN ({marks})", keys).fetchall()
            stale = [(now, key) for key, used, *_ in rows if used < now - _SECONDS_PER_USE]
            store.executemany("UPDATE vectors SET used = ? WHERE key = ?", stale)
        return {
            key: np.frombuffer(vector, np.float32)
            for key, _, checksum, vector in rows
            if isinstance(vector, bytes) and zlib.crc32(key + vector) == checksum
        }

    def put(self, vectors: Mapping[bytes, np.ndarray]) -> None:
        blobs = {key: vector.astype(np.float32).tobytes() for key, vector in vectors.items()}
        rows = [
            (key, int(time.time()), zlib.crc32(key + blob), blob) for key, blob in blobs.items()
        ]
        with self._transaction() as store:
            store.executemany("REPLACE INTO vectors VALUES (?, ?, ?, ?)", rows)
            oldest = "SELECT rowid FROM vectors ORDER BY used, rowid LIMIT 64"
            while _bytes_in_use(store) > self._most_bytes:
                if not store.execute(f"DELETE FROM vectors WHERE rowid IN ({oldest})").rowcount:
                    break

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        """A connection whose failures are swallowed; one to an empty store after the first."""
        with _lock, closing(self._connect()) as store:
            try:
                with store:
                    yield store
            except sqlite3.Error as error:
                self._recover(error)

    def _connect(self) -> sqlite3.Connection:
        if self._usable:
            try:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                return _with_schema(sqlite3.connect(self.path, timeout=60))
            except (OSError, sqlite3.Error) as error:
                self._recover(error)
        return _with_schema(sqlite3.connect(":memory:"))

    def _recover(self, error: Exception) -> None:
        damaged = getattr(error, "sqlite_errorname", "").startswith(("SQLITE_CORR", "SQLITE_NOTA"))
        if damaged and os.access(self.path.parent, os.W_OK):
            self.path.unlink(missing_ok=True)
        else:
            self._usable = False
            log.warning(f"Features are not being cached ({error}). Set HRN_CACHE_DIR.")


def _with_schema(store: sqlite3.Connection) -> sqlite3.Connection:
    try:
        store.executescript(_SCHEMA)
    except sqlite3.Error:
        store.close()
        raise
    return store


def _bytes_in_use(store: sqlite3.Connection) -> int:
    pages, free, size = (
        store.execute(f"PRAGMA {name}").fetchone()[0]
        for name in ("page_count", "freelist_count", "page_size")
    )
    return (pages - free) * size
