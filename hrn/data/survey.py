"""Opening every photo once, to learn whether it is sound, and what and when it shows."""

import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from PIL.ExifTags import Base as Tag

from hrn.data.problems import MOST_SHOWN, Problems
from hrn.data.samples import common_folder
from hrn.errors import HrnError
from hrn.files import cache_dir, replacing
from hrn.images.digests import DIGEST_BYTES, digest, remember, stamp
from hrn.images.photo import Photo, box_text
from hrn.progress import log, task

THUMBNAIL_SIDE = 12

_RECORD = np.dtype(
    [
        ("digest", f"V{DIGEST_BYTES}"),
        ("thumbnail", np.uint8, (THUMBNAIL_SIDE, THUMBNAIL_SIDE, 3)),
        ("camera", "<u8"),
        ("time", "<f8"),
        ("truncated", bool),
    ]
)
_CAMERA_TAGS = (Tag.Make, Tag.Model, Tag.BodySerialNumber)
_BATCH = 64
_MOST_THREADS = 8  # Each may hold a whole decoded photo.


@dataclass(frozen=True, eq=False)
class Survey:
    sound: np.ndarray
    """[P] bool, which photos can be read. The other arrays describe only those."""
    digests: np.ndarray
    """[S] uint64, equal where the whole photo's content is."""
    thumbnails: np.ndarray
    """[S, side, side, 3] uint8, of the box if there is one."""
    cameras: np.ndarray
    """[S] uint64, equal where EXIF names the same camera."""
    times: np.ndarray
    """[S] seconds by the camera's clock, or NaN."""


def survey(
    photos: Sequence[Photo],
    problems: Problems,
    needed: np.ndarray | None = None,
    skip_unreadable: bool = False,
) -> Survey:
    """Look at the photos that have changed since the last time.

    One that cannot be read is an error, or with `skip_unreadable` a warning. Those that the mask
    `needed` leaves out are not reported.
    """
    stamps, missing = _stamp_files(photos)
    if missing == len(photos) > MOST_SHOWN:
        problems.error(
            "unreadable-photo",
            f"None of the {len(photos):,} photos exists; the first would be {photos[0].name}. "
            "Paths must be absolute, or relative to the table.",
        )
        return _gather([None] * len(photos))
    keys = [
        digest(key + box_text(photo.box).encode()) if key and photo.box else key
        for key, photo in zip(stamps, photos, strict=True)
    ]
    cache = _cache_file(photos)
    known = _load(cache)
    records = [known.get(key) if key else None for key in keys]
    before, failures = len(known), {}
    try:
        unseen = [position for position, record in enumerate(records) if record is None]
        for position, result in _look_at_all(photos, unseen):
            if isinstance(result, HrnError):
                failures[position] = str(result)
                continue
            records[position] = result
            if key := keys[position]:
                known[key] = result
    finally:  # An interrupted survey goes on where it stopped.
        if len(known) > before:
            _save(cache, known)
    skips = skip_unreadable and len(failures) < len(photos)
    for position, record in enumerate(records):
        if record and (key := stamps[position]):
            remember(key, record[:DIGEST_BYTES])
        if needed is not None and not needed[position]:
            continue
        if record is None and skips:
            problems.warn("skipped-photo", f"Left out. {failures[position]}", [position])
        elif record is None:
            problems.error("unreadable-photo", failures[position], [position])
        elif record[-1]:
            message = f"{photos[position].name} is cut short. It is read as far as it goes."
            problems.warn("truncated-photo", message, [position])
    return _gather(records)


def _stamp_files(photos: Sequence[Photo]) -> tuple[list[bytes | None], int]:
    """Each photo's stamp, if it has one, and how many files are not there."""
    stamps: list[bytes | None] = []
    missing = 0
    for photo in photos:
        try:
            stamps.append(stamp(photo.source) if isinstance(photo.source, str) else None)
        except (OSError, ValueError):
            stamps.append(None)
            missing += 1
    return stamps, missing


def _look_at_all(
    photos: Sequence[Photo], positions: list[int]
) -> Iterator[tuple[int, bytes | HrnError]]:
    if not positions:
        return
    threads = min(_MOST_THREADS, os.cpu_count() or 1)
    with ThreadPoolExecutor(threads) as pool, task("Checking photos", len(positions)) as advance:
        for batch in batched(positions, _BATCH * threads):
            yield from zip(batch, pool.map(_look_at, [photos[at] for at in batch]), strict=True)
            advance(len(batch))


def _look_at(photo: Photo) -> bytes | HrnError:
    """A photo's record, or why there is none."""
    try:
        picture, exif, truncated = Photo(photo.source, box=photo.box).decode(2 * THUMBNAIL_SIDE)
        content = Photo(photo.source).fingerprint()
    except HrnError as error:
        return error
    thumbnail = picture.resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.BILINEAR)
    camera = int.from_bytes(digest(ascii([exif.get(tag) for tag in _CAMERA_TAGS]).encode())[:8])
    record = content, np.asarray(thumbnail), camera, _time_taken(exif), truncated
    return np.array(record, _RECORD).tobytes()


def _time_taken(exif: dict[int, Any]) -> float:
    """Seconds since 1970, or NaN. `DateTime` will not do: editors set it when they save."""
    try:
        year, month, day, hour, minute, second = map(
            int, re.findall(r"\d+", str(exif[Tag.DateTimeOriginal]))[:6]
        )
        taken = datetime(year, month, day, hour, minute, second, tzinfo=UTC).timestamp()
    except (KeyError, ValueError, OverflowError):
        return np.nan
    return taken if hour or minute or second else np.nan  # Midnight stands for a mere date.


def _gather(records: list[bytes | None]) -> Survey:
    found = np.frombuffer(b"".join(filter(None, records)), _RECORD)
    digests = np.frombuffer(found["digest"].tobytes(), "<u8")[::2]
    sound = np.array(list(map(bool, records)), bool)
    return Survey(sound, digests, found["thumbnail"], found["camera"], found["time"])


def _cache_file(photos: Sequence[Photo]) -> Path:
    """One file per folder of photos, so that every table about them shares it."""
    folder = common_folder([photo.source for photo in photos])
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
