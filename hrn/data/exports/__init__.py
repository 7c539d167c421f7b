"""Other programs' exports, as they come. An adaptor per format yields the same `Export`."""

import re
from pathlib import Path

import pandas as pd

from hrn.data.exports import (
    camtrap_dp,
    coco,
    ecotaxa,
    gbif,
    inaturalist,
    label_studio,
    megadetector,
    wildlife_insights,
)
from hrn.data.exports.containers import read_json, unpack
from hrn.data.exports.export import CREDITS, RANKS, Export, Sheet, assemble, is_web_address
from hrn.data.sheets.reading import read_sheet
from hrn.errors import HrnError, printable
from hrn.images.finding import is_photo_name
from hrn.progress import log

FETCHED, SOURCE_URL = "labels.csv", "source_url"
"""The table that `fetch` writes, and its column of addresses."""

_LEVEL = re.compile(
    "|".join([*RANKS, "type", "(super)?category", "label|scientific_name", r"level\d+"])
)
_IN_FOLDERS = {
    FETCHED: SOURCE_URL,
    camtrap_dp.DESCRIPTOR: "{",
    gbif.OCCURRENCES: "gbifID",
    "images.csv": "is_blank",
    "images_*.csv": "is_blank",
    "_annotations.coco.json": "{",
    "*.tsv": "img_file_name",
    "*/ecotaxa*.tsv": "img_file_name",
}
"""The files by which a folder is an export, each with what its start must hold."""


def read_export(path: Path) -> Export | None:
    """The export in a JSON file, a zip, a folder or `occurrence.txt`; None for anything else.

    It logs what it has recognised, and refuses photos that are still web addresses.
    """
    return _accept(_read(path), path)


def adapt(table: pd.DataFrame, path: Path) -> Export | None:
    """As `read_export`, for a table that was read from `path`. None for a plain label table."""
    return _accept(_adapt(Sheet(table, path, path.absolute().parent)), path)


def open_source(path: Path) -> Export | Sheet | None:
    """An export, wherever its photos are, or else a plain table; None for plain photos."""
    if (export := _read(path)) or path.is_dir() or is_photo_name(path.name):
        return export
    sheet = Sheet(read_sheet(path), path, path.absolute().parent)
    return _adapt(sheet) or sheet


def announce(export: Export, path: Path) -> None:
    """Log what was recognised."""
    ties = [role + "s" for role in ("observation", "group") if role in export.samples]
    kept = f"; it names {' and '.join(ties)}" if ties else ""
    labelled = (export.samples[export.levels] != "").any(axis=None)
    levels = f"by {', '.join(export.levels)}" if labelled else "with no labels"
    line = f"{path} is {export.format}: {len(export.samples):,} samples, {levels}{kept}."
    for message in (line, *export.notes):
        log.info("%s", printable(message))


def _read(path: Path) -> Export | None:
    if path.is_dir():
        return _read_folder(path, path.absolute())
    if path.name == "meta.xml":
        return _read_folder(path.parent, path.absolute().parent)
    if path.suffix.lower() == ".zip":
        return _read_zip(path)
    if path.suffix.lower() == ".json" or path.name in (gbif.OCCURRENCES, gbif.MULTIMEDIA):
        return _read_file(path, path.absolute().parent)
    return None


def _adapt(sheet: Sheet) -> Export | None:
    if sheet.has("proposed") or sheet.has("label", "level", "confidence"):
        return None  # hrn's own tables carry an export's columns along.
    modules = (gbif, inaturalist, camtrap_dp, wildlife_insights, ecotaxa, label_studio)
    adaptors = [_fetched, *(module.adapt for module in modules)]
    return next(filter(None, (adaptor(sheet) for adaptor in adaptors)), None)


def _fetched(sheet: Sheet) -> Export | None:
    """What `fetch` makes of an export: its label table, the credits, and then its own columns."""
    if not sheet.has("image", *CREDITS, SOURCE_URL):
        return None
    headers = [name.lower() for name in sheet.cells]
    first = headers[: headers.index(SOURCE_URL)] if SOURCE_URL in headers else []
    if not (levels := list(filter(_LEVEL.fullmatch, first))) or first[-2:] != CREDITS:
        return None
    samples = pd.DataFrame({name: sheet[name] for name in ("image", *levels, *CREDITS)})
    return assemble("a table from hrn fetch", sheet, samples, levels)


def _read_file(path: Path, base: Path) -> Export | None:
    if path.suffix.lower() != ".json":
        return _adapt(Sheet(read_sheet(path), path, base))
    document = read_json(path)
    if megadetector.recognises(document):
        raise megadetector.no_labels(document, path)
    for adaptor in (coco.adapt, camtrap_dp.adapt_json, label_studio.adapt_json):
        if export := adaptor(document, path, base):
            return export
    raise HrnError(
        f"{path} is JSON, but none that hrn reads: COCO (images, annotations and categories), "
        "Camtrap DP's datapackage.json or Label Studio's list of tasks. Give one, or a table."
    )


def _read_folder(folder: Path, base: Path) -> Export | None:
    for pattern, marker in _IN_FOLDERS.items():
        files = [file for file in sorted(folder.glob(pattern)) if _starts_with(file, marker)]
        if files and marker == "img_file_name" and (len(files) > 1 or files[0].parent != folder):
            return ecotaxa.adapt(ecotaxa.join(files, folder, base))
        if len(files) > 1:
            names = ", ".join(file.name for file in files)
            raise HrnError(f"{folder} holds several exports: {names}. Give one of these files.")
        if files and (export := _read_file(files[0], base)):
            return export
    return None


def _starts_with(file: Path, marker: str) -> bool:
    if file.name.startswith(".") or not file.is_file():
        return False
    with file.open("rb") as stream:
        return marker.encode() in stream.read(20_000)


def _read_zip(path: Path) -> Export:
    folder, has_photos = unpack(path)
    base = folder if has_photos else path.absolute().parent
    export = _read_folder(folder, base)
    tables = [file for file in folder.iterdir() if file.suffix in (".json", ".csv", ".tsv")]
    if export is None and len(tables) == 1:
        export = _read_file(tables[0], base)
    if export is None:
        raise HrnError(f"{path} holds no export that hrn knows. Unpack it, and give what it holds.")
    return export


def _accept(export: Export | None, path: Path) -> Export | None:
    if export is None:
        return None
    if len(remote := export.samples["image"][is_web_address(export.samples["image"])]):
        row = export.columns.iloc[remote.index[0]]
        column = next(iter(row.index[row == remote.iloc[0]]), "it")
        raise HrnError(
            f"{path} is {export.format}, and {column} holds web addresses ({len(remote):,}, from "
            f"row {row.name}). The photos must be on disk: run `hrn fetch {path} --out photos`, "
            f"and then give photos/{FETCHED}."
        )
    announce(export, path)
    return export
