"""Fetching a data set's files: resumable, checked, and never half in place."""

import hashlib
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from shutil import rmtree

from filelock import FileLock

from hrn.data.network import Client, NetworkError, content_length
from hrn.errors import HrnError
from hrn.progress import log, task, track

_MEGABYTE = 1 << 20


@dataclass(frozen=True)
class Remote:
    url: str
    algorithm: str
    checksum: str

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    def is_in(self, path: Path) -> bool:
        with path.open("rb") as file:
            return hashlib.file_digest(file, self.algorithm).hexdigest() == self.checksum


def fetch(remote: Remote, folder: Path) -> Path:
    """The file in `folder`, downloaded unless the user or an earlier run has put it there."""
    path = folder / remote.name
    if path.exists():
        if not remote.is_in(path):
            raise HrnError(f"{path} has the wrong checksum. Delete it to download it again.")
        return path
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / f".{remote.name}.lock"):
            if not path.exists():
                _download(remote, path)
    except (OSError, NetworkError) as error:
        raise HrnError(
            f"Could not download {remote.url}: {error}. Run the command again to go on, or put "
            f"a copy at {path}. HRN_DATA_DIR chooses another folder."
        ) from error
    return path


def _download(remote: Remote, path: Path) -> None:
    partial = path.with_name(f"{path.name}.part")
    log.info("Downloading %s to %s", remote.url, path.parent)
    try:
        _append(remote, partial)
    except NetworkError as error:
        # There is no range left to send if the last run stopped just before the rename.
        if error.status != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            raise
    if not remote.is_in(partial):
        partial.unlink()
        raise NetworkError("what arrived has the wrong checksum")
    partial.replace(path)


def _append(remote: Remote, partial: Path) -> None:
    """Add to `partial` what it still lacks."""
    start = partial.stat().st_size if partial.exists() else 0
    headers = {"Range": f"bytes={start}-"} if start else {}
    with Client(allow_private=True) as client, client.open(remote.url, headers) as response:
        if response.headers.get("Content-Type", "").startswith("text/html"):
            raise NetworkError("the server sent a web page in place of the file")
        resumed = response.status_code == HTTPStatus.PARTIAL_CONTENT
        length = content_length(response)
        with (
            partial.open("ab" if resumed else "wb") as file,
            task(f"{remote.name} (MB)", length and length // _MEGABYTE) as advance,
        ):
            for chunk in response.iter_raw():
                before = file.tell() // _MEGABYTE
                file.write(chunk)
                advance(file.tell() // _MEGABYTE - before)


@contextmanager
def building(folder: Path) -> Iterator[Path | None]:
    """Yield a scratch folder in which to make `folder`, or None if another run has made it."""
    scratch = folder.with_name(f".{folder.name}.part")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_name(f".{folder.name}.lock")):
        if folder.exists():
            yield None
            return
        rmtree(scratch, ignore_errors=True)
        (scratch / folder.name).mkdir(parents=True)
        try:
            yield scratch / folder.name
            (scratch / folder.name).replace(folder)
        finally:
            rmtree(scratch, ignore_errors=True)


def fetch_folder(remote: Remote, folder: Path) -> None:
    """Make sure of `folder`, which is the top folder of the archive `remote`."""
    if folder.exists():
        return
    path = fetch(remote, folder.parent)
    with building(folder) as scratch:
        if scratch:
            try:
                with tarfile.open(path) as archive:
                    # The filter refuses members and links that lead out of the folder.
                    members = track(archive, f"Unpacking {path.name}", None)
                    archive.extractall(scratch.parent, members, filter="data")
            except tarfile.TarError as error:
                raise HrnError(
                    f"Could not unpack {path}: {error}. Put an unpacked copy at {folder}."
                ) from error
