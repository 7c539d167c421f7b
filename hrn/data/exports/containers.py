"""Opening the JSON files and zip archives that exports come in, within limits."""

import hashlib
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile, ZipInfo

import pandas as pd
from pydantic import ConfigDict, TypeAdapter, ValidationError
from pydantic_core import from_json

from hrn.data.readers.download import building
from hrn.errors import HrnError
from hrn.files import cache_dir
from hrn.images.finding import is_photo_name
from hrn.limits import enforce
from hrn.progress import track

MOST_JSON_BYTES = 2 * 10**9
MOST_UNPACKED_BYTES = 200 * 10**9
MOST_EXPANSION = 200
"""How many times its own size an archive may unpack to. Tables reach about 50."""

LENIENT = ConfigDict(coerce_numbers_to_str=True, str_strip_whitespace=True, allow_inf_nan=False)
"""For the entries of a JSON export, whose ids may be numbers or text."""

_SMALL_BYTES = 10**8
_UNREAD = "verbatim.txt"  # half of a GBIF download


def read_json(path: Path) -> Any:
    """A JSON file's content. The parser refuses nesting past 200 levels."""
    if not path.is_file():
        raise HrnError(f"There is no file {path}. Check the path.")
    if path.stat().st_size > MOST_JSON_BYTES:
        raise HrnError(
            f"{path} is over {MOST_JSON_BYTES / 1e9:g} GB, which is the most JSON that hrn "
            "accepts. Export it in parts."
        )
    try:
        return from_json(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise HrnError(f"{path}: the file's encoding is not UTF-8. Save it as UTF-8.") from error
    except ValueError as error:
        cause = str(error).replace("recursion limit exceeded", "it is nested over 200 deep")
        raise HrnError(f"{path} cannot be read as JSON: {cause}. Export it again.") from error


def entries[T](items: object, shape: type[T], where: str) -> Iterator[T]:
    """The entries of a JSON list, checked against `shape`, and with only its fields."""
    if not isinstance(items, list):
        raise HrnError(f"{where}: this should be a list. Export the file again.")
    enforce("rows", len(items), where)
    validate = TypeAdapter(shape).validator.validate_python
    for number, item in enumerate(items, 1):
        try:
            yield validate(item)
        except ValidationError as error:
            first = error.errors()[0]
            field = ".".join(str(step) for step in first["loc"] if "[" not in str(step))
            cause = f"{field}: {first['msg']}" if field else first["msg"]
            raise HrnError(f"{where}, entry {number}: {cause}. Correct it.") from error


def plain_fields(records: list[dict[str, Any]]) -> pd.DataFrame:
    """The records' fields that hold text or numbers, as a table of text indexed from 1."""
    names = dict.fromkeys(name for keys in dict.fromkeys(map(tuple, records)) for name in keys)
    index, columns = pd.RangeIndex(1, len(records) + 1), {}
    for name in names:
        cells = [record.get(name) for record in records]
        if {list, dict}.isdisjoint(map(type, cells)):
            text = ["" if cell is None else str(cell).strip() for cell in cells]
            columns[name] = pd.Series(text, index, dtype="str")
    return pd.DataFrame(columns, index)


def unpack(path: Path) -> tuple[Path, bool]:
    """A zip's content as a folder in the cache, and whether it holds photos."""
    if not path.is_file():
        raise HrnError(f"There is no file {path}. Check the path.")
    try:
        with ZipFile(path) as archive:
            members = [member for member in archive.infolist() if _is_wanted(member)]
            listing = repr([(member.filename, member.file_size, member.CRC) for member in members])
            digest = hashlib.sha256(listing.encode()).hexdigest()[:24]
            folder = cache_dir() / "exports" / digest
            with building(folder) as scratch:
                if scratch:
                    _check(members, path, scratch)
                    for member in track(members, f"Unpacking {path.name}", len(members)):
                        archive.extract(member, scratch)
    # zipfile raises RuntimeError for a password.
    except (BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise HrnError(
            f"Could not unpack {path}: {error}. Download it again, or unpack it yourself and "
            "give the folder."
        ) from error
    while len(inside := list(folder.iterdir())) == 1 and inside[0].is_dir():
        folder = inside[0]
    return folder, any(is_photo_name(member.filename) for member in members)


def _is_wanted(member: ZipInfo) -> bool:
    name = PureWindowsPath(member.filename)
    junk = "__MACOSX" in name.parts or name.name in (_UNREAD, ".DS_Store")
    return not junk and not member.is_dir()


def _check(members: list[ZipInfo], path: Path, folder: Path) -> None:
    """Go by the declared sizes, past which zipfile never reads."""
    enforce("rows", len(members), path)
    for member in members:
        name = PureWindowsPath(member.filename)
        if name.anchor or ".." in name.parts:
            raise HrnError(
                f"{path} holds '{member.filename}', which would be written outside its folder. "
                "No export does that: get the archive again from its source."
            )
        if member.compress_type not in (ZIP_STORED, ZIP_DEFLATED):  # Others unpack unbounded.
            raise HrnError(f"{path} uses an unusual compression. Unpack it, and give the folder.")
    size = sum(member.file_size for member in members)
    if size > min(MOST_UNPACKED_BYTES, max(_SMALL_BYTES, MOST_EXPANSION * path.stat().st_size)):
        raise HrnError(
            f"{path} would unpack to {size / 1e9:,.1f} GB. hrn accepts {MOST_EXPANSION} times an "
            f"archive's own size, and {MOST_UNPACKED_BYTES / 1e9:g} GB in all. If you trust it, "
            "unpack it yourself and give the folder."
        )
    if size > shutil.disk_usage(folder).free:
        raise HrnError(
            f"{path} needs {size / 1e9:,.1f} GB in {cache_dir()}, which has less free. Set "
            "HRN_CACHE_DIR to another disk, or unpack it yourself and give the folder."
        )
    if all(is_photo_name(member.filename) for member in members):
        raise HrnError(f"{path} holds no table of labels. Unpack it, and give the folder.")
