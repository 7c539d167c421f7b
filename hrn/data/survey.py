"""Opening every photo once, to learn whether it is sound and what it looks like."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from hrn.data.problems import MOST_SHOWN, Problems
from hrn.errors import HrnError
from hrn.files import cache_dir, replacing
from hrn.images.digests import DIGEST_BYTES, digest, remember, stamp
from hrn.images.photo import Photo, Source
from hrn.progress import log, task

THUMBNAIL_SIDE = 12

_RECORD = np.dtype(
    [("digest", f"V{DIGEST_BYTES}"), ("thumbnail", np.uint8, (THUMBNAIL_SIDE, THUMBNAIL_SIDE, 3))]
)
_BATCH = 64
_MOST_THREADS = 8  # Each may hold a whole decoded photo.


@dataclass(frozen=True, eq=False)
class Survey:
    sound: np.ndarray
    """[P] bool, which photos can be read. The other arrays describe only those."""
    digests: np.ndarray
    """[S, 2] uint64, equal where the content is."""
    thumbnails: np.ndarray
    """[S, side, side, 3] uint8."""


def survey(sources: np.ndarray, problems: Problems, needed: np.ndarray | None = None) -> Survey:
    """Look at the photos that have changed since the last time.

    One that cannot be read is an error, unless the mask `needed` leaves it out.
    """
    stamps, missing = _stamp_files(sources)
    if missing == len(sources) > MOST_SHOWN:
        problems.error(
            "unreadable-photo",
            f"None of the {len(sources):,} photos exists; the first would be {sources[0]}. "
            "Paths must be absolute, or relative to the table.",
        )
        return _gather([None] * len(sources))
    cache = _cache_file(sources)
    known = _load(cache)
    records = [known.get(key) if key else None for key in stamps]
    before = len(known)
    try:
        unseen = [position for position, record in enumerate(records) if record is None]
        for position, result in _look_at_all(sources, unseen):
            if isinstance(result, HrnError):
                if needed is None or needed[position]:
                    problems.error("unreadable-photo", str(result), [position])
                continue
            records[position] = result
            if key := stamps[position]:
                known[key] = result
    finally:  # An interrupted survey goes on where it stopped.
        if len(known) > before:
            _save(cache, known)
    remember((key, record[:DIGEST_BYTES]) for key, record in known.items())
    return _gather(records)


def _stamp_files(sources: np.ndarray) -> tuple[list[bytes | None], int]:
    """Each source's stamp, if it has one, and how many files are not there."""
    stamps: list[bytes | None] = []
    missing = 0
    for source in sources:
        try:
            stamps.append(stamp(source) if isinstance(source, str) else None)
        except (OSError, ValueError):
            stamps.append(None)
            missing += 1
    return stamps, missing


def _look_at_all(
    sources: np.ndarray, positions: list[int]
) -> Iterator[tuple[int, bytes | HrnError]]:
    if not positions:
        return
    threads = min(_MOST_THREADS, os.cpu_count() or 1)
    with ThreadPoolExecutor(threads) as pool, task("Checking photos", len(positions)) as advance:
        for start in range(0, len(positions), _BATCH * threads):
            batch = positions[start : start + _BATCH * threads]
            yield from zip(batch, pool.map(_look_at, sources[batch]), strict=True)
            advance(len(batch))


def _look_at(source: Source | None) -> bytes | HrnError:
    """A photo's record, or why there is none."""
    photo = Photo("" if source is None else source)
    try:
        picture = photo.open(2 * THUMBNAIL_SIDE)
        thumbnail = picture.resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.BILINEAR)
        return photo.fingerprint() + thumbnail.tobytes()
    except HrnError as error:
        return error


def _gather(records: list[bytes | None]) -> Survey:
    found = np.frombuffer(b"".join(filter(None, records)), _RECORD)
    digests = np.frombuffer(found["digest"].tobytes(), "<u8").reshape(-1, 2)
    return Survey(np.array(list(map(bool, records))), digests, found["thumbnail"])


def _cache_file(sources: np.ndarray) -> Path:
    """One file per folder of photos, so that every table about them shares it."""
    files = [source for source in sources if isinstance(source, str)]
    # Unlike commonpath, this accepts photos on several drives.
    folder = os.path.dirname(os.path.commonprefix(files))  # noqa: PTH120, RUF071
    return cache_dir() / "surveys" / f"{digest(os.fsencode(f'{folder} {_RECORD}')).hex()}.npz"


def _load(cache: Path) -> dict[bytes, bytes]:
    # The archive's checksums turn any damage into an exception, of many kinds.
    with suppress(Exception), cache.open("rb") as file, np.load(file) as saved:
        return dict(zip(saved["stamps"].tolist(), saved["records"].tolist(), strict=True))
    return {}


def _save(cache: Path, known: dict[bytes, bytes]) -> None:
    stamps = np.frombuffer(b"".join(known), f"V{DIGEST_BYTES}")
    records = np.frombuffer(b"".join(known.values()), f"V{_RECORD.itemsize}")
    try:
        with replacing(cache) as partial:
            np.savez(partial, stamps=stamps, records=records)
    except OSError as error:
        log.warning("The photos will be checked again next time: %s", error)
