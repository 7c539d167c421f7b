"""`fetch`: download an export's photos, and write the label table that goes with them."""

import hashlib
import io
import os
from collections import Counter
from pathlib import Path

import pandas as pd
from PIL import Image

from hrn.data.exports import FETCHED, SOURCE_URL, announce, open_source
from hrn.data.exports.camtrap_dp import DESCRIPTOR, Package
from hrn.data.exports.export import CREDITS, Export, Sheet, is_web_address
from hrn.data.network import Client, NetworkError
from hrn.data.outputs import replacing_own, require_replaceable, write_table
from hrn.data.readers.columns import header_key
from hrn.errors import HrnError, printable
from hrn.files import replacing, user_path
from hrn.images.finding import SUFFIXES, is_photo_name, locate
from hrn.progress import log, track

FAILED = "failed.csv"
MAX_MEGABYTES = 50.0

_PHOTOS = "photos"


def fetch(
    export: str | Path,
    out: str | Path,
    *,
    allow_private: bool = False,
    max_megabytes: float = MAX_MEGABYTES,
) -> Path:
    """Download the photos of an export, or of any table of web addresses, to the folder `out`.

    Returns the path of the label table, which lists the photos that arrived, with their licences
    and authors. The others are in `failed.csv` beside it, and a second call tries only those.
    Addresses that lead to a private network are refused unless `allow_private`.
    """
    path, folder = user_path(export), user_path(out)
    if not 0 < max_megabytes < 10_000:
        raise HrnError(f"--max-megabytes is above 0 and below 10,000, not {max_megabytes}.")
    if folder.exists() and not folder.is_dir():
        raise HrnError(f"{folder} is a file. Give --out a folder.")
    if folder.resolve() == path.resolve():
        raise HrnError(f"{folder} is the export itself. Give --out a folder of its own.")
    for name in (FETCHED, FAILED):
        require_replaceable(folder / name)
    source = open_source(path)
    if source is None:
        raise HrnError(f"{path} holds no export that hrn knows. Give the export's own file.")
    if isinstance(source, Export):
        announce(source, path)
    table = _export_table(source) if isinstance(source, Export) else _plain_table(source)
    online = is_web_address(table["image"]).to_numpy()
    if not online.any():
        raise HrnError(f"{path} has no web addresses of photos. Give it to --data as it is.")
    if isinstance(source, Export) and source.sheet.has("mediaID"):
        _copy_package(Package.around(source.sheet), folder)

    urls = table["image"].where(online, "")
    files, errors = _download(urls[online].unique(), folder, allow_private, max_megabytes)
    on_disk = locate(table["image"][~online].tolist(), source.base)
    table["image"] = urls.map(files).astype(object)
    table.loc[~online, "image"] = [os.path.relpath(file, folder.resolve()) for file in on_disk]
    table[SOURCE_URL] = urls
    failed = table["image"].isna().to_numpy()
    if errors:
        reasons = {"row": urls.index, SOURCE_URL: urls.array, "error": urls.map(errors).array}
        write_table(pd.DataFrame(reasons)[failed].drop_duplicates(), folder / FAILED)
    else:
        (folder / FAILED).unlink(missing_ok=True)
    if not files:
        raise HrnError(_summary(errors, len(errors), folder))
    write_table(table[~failed], folder / FETCHED)
    log.info("%s", printable(f"{len(files):,} photos are in {folder}, listed in {FETCHED}."))
    if errors:
        log.warning("%s", _summary(errors, len(errors) + len(files), folder))
    return folder / FETCHED


def _copy_package(package: Package, folder: Path) -> None:
    """A Camtrap DP package goes along, so that `predict` can add its answers to it."""
    if package.descriptor and package.folder.resolve() != folder.resolve():
        package.copy(folder)
        with replacing_own(folder / DESCRIPTOR) as partial:
            partial.write_bytes(package.file.read_bytes())


def _export_table(export: Export) -> pd.DataFrame:
    credits = {
        name: export.samples.get(name, pd.Series("", export.samples.index)) for name in CREDITS
    }
    table = export.table.assign(**{name: cells.array for name, cells in credits.items()})
    return _followed_by(table.assign(**{SOURCE_URL: ""}), export.columns)


def _plain_table(sheet: Sheet) -> pd.DataFrame:
    """The column of addresses is the one that is named as photos are, or whose cells end so."""

    def likelihood(at: int) -> tuple[bool, bool]:
        header, cells = header_key(sheet.cells.columns[at]), sheet.cells.iloc[:, at].head(100)
        named = any(word in header for word in ("image", "photo", "img", "picture", "file"))
        return any(is_photo_name(cell.partition("?")[0]) for cell in cells), named

    positions = range(sheet.cells.shape[1])
    holding = [at for at in positions if is_web_address(sheet.cells.iloc[:, at]).any()]
    if not holding:
        raise HrnError(
            f"{sheet.file} has no column of web addresses, so there is nothing to fetch."
        )
    chosen = max(holding, key=likelihood)
    cells = sheet.cells[sheet.cells.iloc[:, chosen] != ""]
    table = pd.DataFrame({"image": cells.iloc[:, chosen], SOURCE_URL: ""})
    return _followed_by(table, cells.iloc[:, [at for at in positions if at != chosen]])


def _followed_by(table: pd.DataFrame, own: pd.DataFrame) -> pd.DataFrame:
    """Add the input's filled columns. One whose name is taken is renamed, or left out if equal."""
    taken = {header_key(name): name for name in table}
    columns = {}
    for name, cells in own.items():
        twin = taken.get(header_key(name))
        if (cells != "").any() and not (twin and (table[twin].array == cells.array).all()):
            while header_key(name) in taken:
                name = f"source_{name}"
            taken[header_key(name)], columns[name] = "", cells.array
    return pd.concat([table, pd.DataFrame(columns, table.index, copy=False)], axis=1)


def _download(
    urls: pd.api.extensions.ExtensionArray, folder: Path, allow_private: bool, megabytes: float
) -> tuple[dict[str, str], dict[str, str]]:
    """By address, the photos' paths from `folder`, and why the others are missing."""
    (folder / _PHOTOS).mkdir(parents=True, exist_ok=True)
    present = {file.stem: file.name for file in (folder / _PHOTOS).iterdir()}

    def get(url: str) -> str | NetworkError:
        # Nothing in an address or a response has a say in where the file goes.
        stem = hashlib.sha256(url.encode()).hexdigest()[:24]
        if stem in present:
            return present[stem]
        try:
            content = client.read(url, int(megabytes * 1e6))
            name = stem + _suffix(content)
        except NetworkError as error:
            return error
        with replacing(folder / _PHOTOS / name) as partial:
            partial.write_bytes(content)
        return name

    files, errors = {}, {}
    with Client(allow_private=allow_private) as client:
        results = track(client.map(get, urls), "Downloading", len(urls))
        for url, result in zip(urls, results, strict=True):
            if isinstance(result, NetworkError):
                errors[url] = str(result)
            else:
                files[url] = f"{_PHOTOS}/{result}"
    return files, errors


def _suffix(content: bytes) -> str:
    """The suffix for a photo's format."""
    suffixes: dict[str | None, str] = {"MPO": ".jpg"}
    for suffix in reversed(SUFFIXES):
        suffixes[Image.registered_extensions().get(suffix)] = suffix
    try:
        with Image.open(
            io.BytesIO(content), formats=[kind for kind in suffixes if kind in Image.OPEN]
        ) as image:
            return suffixes[image.format]
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise NetworkError("what the server sent is not a photo") from error


def _summary(errors: dict[str, str], total: int, folder: Path) -> str:
    causes = (f"{count:,}: {cause}" for cause, count in Counter(errors.values()).most_common(5))
    first = (
        f"{len(errors):,} of {total:,} photos could not be downloaded. {folder / FAILED} lists "
        "them, and the same command tries them again."
    )
    return "\n  ".join(map(printable, [first, *causes]))
