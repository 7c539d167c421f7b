"""Where files live, and how to write one so that a crash never leaves half of it."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, count
from pathlib import Path
from typing import Any
from uuid import uuid4

from platformdirs import user_cache_path

PARTIAL = ".hrn-partial-"
"""How the name of a file or folder begins while it is being written."""


def user_path(path: str | os.PathLike[str]) -> Path:
    """`path` with `~` expanded. Unlike `Path.expanduser`, this lets a name start with one."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def data_dir() -> Path:
    """The folder of the benchmark data sets."""
    return user_path(os.environ.get("HRN_DATA_DIR") or user_cache_path("hrn") / "data")


def cache_dir() -> Path:
    """The folder of everything that can be computed again."""
    return user_path(os.environ.get("HRN_CACHE_DIR") or user_cache_path("hrn") / "cache")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which takes the place of `path` once it is written whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{PARTIAL}{uuid4().hex}{path.suffix}")
    try:
        yield partial
        partial.replace(path)
    except OSError as error:
        if error.filename in (None, str(partial)):
            error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def all_or_none(*paths: Path) -> Iterator[None]:
    """If the block fails, remove the files that it made at `paths`, or inside those folders."""

    def present() -> set[Path]:
        return {found for path in paths for found in (path, *path.glob("*")) if found.exists()}

    before = present()
    try:
        yield
    except BaseException:
        for made in sorted(present() - before, reverse=True):
            made.rmdir() if made.is_dir() else made.unlink()
        raise


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        # A file name that is not UTF-8 is spelled as JSON spells it, and so is read back as it was.
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def unused_path(path: Path) -> Path:
    """`path`, or with a number added if something is already there."""
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in count(2))
    return next(option for option in chain([path], numbered) if not option.exists())
