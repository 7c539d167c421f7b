"""Features on disk, found again by the photo's content.

The cache is a folder of shards that are written once and named by their checksum. Runs can
therefore share it without locks, and a damaged shard is noticed and computed again.
"""

import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np

from hrn import progress
from hrn.files import cache_dir, replacing


class FeatureCache:
    """The features of one backbone, preprocessing and precision, which `name` stands for."""

    def __init__(self, name: str, width: int) -> None:
        self.folder = cache_dir() / "features" / name
        self._record = np.dtype([("key", "V16"), ("features", np.float16, (width,))])
        self._writable = True

    def fill(self, keys: list[bytes], features: np.ndarray) -> np.ndarray:
        """Copy what is cached for distinct `keys` into `features`; return the rows not found."""
        wanted = {key: row for row, key in enumerate(keys)}
        for path in sorted(self.folder.glob("[!.]*.shard")):
            if not wanted:
                break
            shard = self._read(path, wanted)
            rows = np.array([wanted.pop(key, -1) for key in shard["key"].tolist()], dtype=int)
            features[rows[rows >= 0]] = shard["features"][rows >= 0]
        return np.fromiter(wanted.values(), dtype=np.int64)

    def add(self, keys: list[bytes], features: np.ndarray) -> None:
        """Keep `features` [P, F]. A cache that cannot be written only costs time."""
        if not self._writable:
            return
        shard = np.empty(len(keys), self._record)
        shard["key"], shard["features"] = keys, features
        name = f"{keys[0].hex()}-{zlib.crc32(shard.data):08x}.shard"
        try:
            with replacing(self.folder / name) as partial:
                partial.write_bytes(shard.tobytes())
        except OSError as error:
            self._writable = False
            progress.log.warning(f"Features are not being cached ({error}). Set HRN_CACHE_DIR.")

    def _read(self, path: Path, wanted: dict[bytes, int]) -> np.ndarray:
        """A shard's records; none if it is damaged or holds nothing that is wanted."""
        nothing = np.empty(0, self._record)
        with suppress(OSError, ValueError):
            shard = np.memmap(path, self._record, mode="r")
            if wanted.keys().isdisjoint(shard["key"].tolist()):
                return nothing
            if path.stem.endswith(f"{zlib.crc32(shard.data):08x}"):
                return shard
        with suppress(OSError):
            path.unlink()
        return nothing
