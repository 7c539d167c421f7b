"""Telling files apart by their content, without reading an unchanged file twice."""

import hashlib
import os
import time
from functools import lru_cache
from pathlib import Path

DIGEST_BYTES = 16

_CLOCK_TICK_SECONDS = 2  # FAT's, the coarsest in use
_by_stamp: dict[bytes, bytes] = {}


def digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:DIGEST_BYTES]


def stamp(path: str | Path) -> bytes | None:
    """A key that changes when the file does, or None if the file is too fresh to promise that."""
    status = os.stat(path)  # noqa: PTH116 - making a Path would take longer than the call
    if abs(time.time() - status.st_mtime) < _CLOCK_TICK_SECONDS:
        return None
    return digest(os.fsencode(f"{path} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"))


def file_digest(path: str | Path) -> bytes:
    """The digest of a file's whole content."""
    if (key := stamp(path)) is None:
        return digest(Path(path).read_bytes())
    return _by_stamp.get(key) or _recent_digest(path, key)


@lru_cache(maxsize=4096)  # Bounded, since any number of files may stream by.
def _recent_digest(path: str | Path, key: bytes) -> bytes:
    return digest(Path(path).read_bytes())


def remember(key: bytes, content: bytes) -> None:
    """Take over the digest that an earlier process computed for the file with this stamp."""
    _by_stamp[key] = content
