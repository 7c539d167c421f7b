"""EcoTaxa's TSV export: a row per picture of an object, most of them labelled by a machine."""

from dataclasses import replace
from pathlib import Path

import pandas as pd

from hrn.data.exports.export import Export, Sheet, assemble, numbered
from hrn.data.sheets.reading import read_sheet
from hrn.limits import enforce

_STATUS, _HIERARCHY, _CATEGORY = (
    f"object_annotation_{name}" for name in ("status", "hierarchy", "category")
)


def adapt(sheet: Sheet) -> Export | None:
    """Only `validated` rows are a person's labels."""
    if not (sheet.has("img_file_name", "object_id") or sheet.has("object_id", _STATUS)):
        return None
    types = sheet["object_id"].isin(["[t]", "[f]"])
    if not (types.any() or any(map(sheet.has, (_STATUS, _HIERARCHY, _CATEGORY)))):
        return None  # A table of the user's own, with labels in other columns.
    if types.any():
        # A slice copies nothing, and the row of types is first unless files were joined.
        sheet = sheet.select(~types if types.iloc[1:].any() else slice(1, None))
    origin = _HIERARCHY if sheet.has(_HIERARCHY) else _CATEGORY
    codes, distinct = pd.factorize(sheet[origin])
    paths = [[name.strip() for name in path.split(">")] for path in distinct]
    enforce("levels", max(map(len, paths), default=0), sheet.file)
    labels = numbered(paths).iloc[codes].set_axis(sheet.cells.index)
    unchecked = ~sheet[_STATUS].str.lower().isin(["validated", "v"])
    samples = labels.assign(
        image=sheet.photos("img_file_name"),
        observation=sheet["object_id"],
        guess=unchecked & (sheet[origin] != "") & sheet.has(_STATUS),
    )
    return assemble("an EcoTaxa export", sheet, samples, list(labels), origin=origin)


def join(files: list[Path], folder: Path, base: Path) -> Sheet:
    """An export that has a table per sample, each beside its pictures, as one table."""
    tables = []
    for file in files:
        part = Sheet(read_sheet(file), file, base)
        part.require("img_file_name")
        name, inside = part["img_file_name"], file.parent.relative_to(folder).parts
        paths = name.mask(name != "", "".join(f"{step}/" for step in inside) + name)
        tables.append(part.cells.assign(img_file_name=paths))
    return replace(part, cells=pd.concat(tables, ignore_index=True).fillna(""), file=folder)
