"""Label Studio's exports: JSON, a list of tasks; CSV and JSON-MIN, a row per annotation."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NotRequired, TypedDict
from urllib.parse import unquote

import numpy as np
import pandas as pd
from pydantic import TypeAdapter, ValidationError, with_config

from hrn.data.exports.containers import LENIENT, entries, plain_fields
from hrn.data.exports.export import BOX, RANKS, Export, Sheet, assemble, box_cells, numbered
from hrn.images.finding import is_photo_name
from hrn.limits import enforce

_BOOKKEEPING = {"annotation_id", "annotator", "agreement", "id", "lead_time"}
_BOOKKEEPING |= {"created_at", "updated_at", "observation", "group", "split"}
_CONTROLS = ["taxonomy", "rectanglelabels", "choices"]
"""The kinds of answer that are labels, the most telling first."""
_USUAL_NAMES = ["choice", "label", "class", "category", "species"]


@with_config(LENIENT)
class _Region(TypedDict, total=False):
    taxonomy: list[list[str]]
    rectanglelabels: list[str]
    choices: list[str]
    x: float
    y: float
    width: float
    height: float
    rotation: float
    original_width: float
    original_height: float


class _Result(TypedDict, total=False):
    from_name: str
    value: dict[str, Any]
    original_width: float | None
    original_height: float | None


class _Annotation(TypedDict):
    result: list[_Result]
    was_cancelled: NotRequired[bool]


class _Task(TypedDict):
    id: NotRequired[int | str]
    data: dict[str, Any]
    annotations: NotRequired[list[_Annotation]]


_REGIONS = TypeAdapter(list[_Region | str] | _Region)


def adapt_json(document: Any, file: Path, base: Path) -> Export | None:
    """Put the tasks in the form of the CSV. Their `predictions` are a machine's, and unread."""
    if not (isinstance(document, list) and document and isinstance(document[0], dict)):
        return None
    if "data" in document[0]:
        rows = [row for task in entries(document, _Task, str(file)) for row in _rows(task)]
    else:
        rows = list(entries(document, dict[str, Any], str(file)))
    nested = list | dict
    rows = [{k: json.dumps(v) if isinstance(v, nested) else v for k, v in r.items()} for r in rows]
    return adapt(Sheet(plain_fields(rows), file, base))


def _rows(task: _Task) -> Iterator[dict[str, Any]]:
    done = [entry for entry in task.get("annotations", []) if not entry.get("was_cancelled")]
    for results in [entry["result"] for entry in done] or [[]]:
        answers = defaultdict(list)
        for result in results:
            size = {key: value for key, value in result.items() if "original" in key and value}
            answers[result.get("from_name", "label")].append(result.get("value", {}) | size)
        # An empty answer marks the task's own fields as no labels, even if nobody has answered.
        own = {"id": task.get("id"), **task["data"], "annotation_id": "", "lead_time": ""}
        yield own | (answers or {"choices": [{"choices": []}]})


def adapt(sheet: Sheet) -> Export | None:
    """A sample per rectangle, or per photo. Annotators who disagree leave what they share."""
    if not sheet.has("annotation_id", "lead_time"):
        return None
    head = sheet.cells.head(100)
    holding = (str(name) for name, cells in head.items() if any(map(is_photo_name, cells)))
    photos = "image" if sheet.has("image") else next(holding, "image")
    sheet.require(photos)
    others = [name for name in sheet.cells if name.lower() not in _BOOKKEEPING | {photos.lower()}]
    controls = [
        name
        for control in _CONTROLS
        for name in others
        if sheet[name].str.contains(rf'"{control}": *\[[^\]]').any()
        and sheet[name].str.match(r"[\[{]|$").all()
    ]
    ranks = [rank for rank in RANKS if sheet.has(rank)]
    if len(ranks) > 1 and not any("taxonomy" in "".join(head[name]) for name in controls[:1]):
        # A choice for each rank. Several choices for one leave it open.
        origin, samples = "", pd.DataFrame({rank: _only_choice(sheet, rank) for rank in ranks})
        levels = ranks
    else:
        origin = next(
            iter([*controls, *filter(sheet.has, ["choices", *_USUAL_NAMES]), *others]), ""
        )
        samples = _samples(sheet, origin)
        levels = [name for name in samples if name not in BOX]
    samples = _photos(sheet, photos).to_frame("image").join(samples)
    notes = [f"Labels come from '{origin}'; --levels picks other columns."] * (len(others) > 1)
    name = "a Label Studio export"
    return assemble(name, sheet, samples, levels, origin=origin, notes=notes if origin else [])


def _only_choice(sheet: Sheet, column: str) -> pd.Series:
    names = _samples(sheet, column).iloc[:, 0]
    return names[~names.index.duplicated(keep=False)].reindex(sheet.cells.index, fill_value="")


def _samples(sheet: Sheet, column: str) -> pd.DataFrame:
    """A row for each label in a column's cells, with its box."""
    codes, distinct = pd.factorize(sheet[column])
    owners, paths, boxes = [], [], []
    for code, cell in enumerate(distinct):
        try:
            answer = (
                _REGIONS.validate_json(cell) if cell.startswith(("[{", '["', "{", "[]")) else cell
            )
        except ValidationError:
            reason = "is not an answer as Label Studio writes them. Export the project again."
            sheet.refuse(sheet[column] == cell, column, reason)
        for region in answer if isinstance(answer, list) else [answer]:
            found: _Region = {"choices": [region]} if isinstance(region, str) else region
            names = found.get("rectanglelabels") or found.get("choices", [])
            for path in found.get("taxonomy") or [[name] for name in names]:
                owners.append(code)
                paths.append(path)
                boxes.append(_box(found))
    enforce("levels", max(map(len, paths), default=0), sheet.file)
    labels = numbered(paths).set_axis(pd.Index(owners, dtype=int))
    labels[BOX] = box_cells(np.array(boxes).reshape(-1, 4), labels.index)
    rows = pd.DataFrame({"code": codes}, sheet.cells.index)
    return rows.join(labels, on="code", how="inner").drop(columns="code")


def _box(region: _Region) -> list[float]:
    """A rectangle, in percent and turned about its first corner, as the upright box around it."""
    if not {"x", "y", "width", "height"} <= region.keys():
        return [math.nan] * 4
    aspect = (region.get("original_width") or 1) / (region.get("original_height") or 1)
    corners = np.array([0, 1, 1j, 1 + 1j])
    corners = corners.real * region["width"] * aspect + 1j * corners.imag * region["height"]
    corners *= np.exp(1j * math.radians(region.get("rotation", 0)))
    x, y = region["x"] + corners.real / aspect, region["y"] + corners.imag
    return [x.min() / 100, y.min() / 100, np.ptp(x) / 100, np.ptp(y) / 100]


def _photos(sheet: Sheet, column: str) -> pd.Series:
    """Label Studio names a photo by where its own server shows it."""
    served = sheet[column]
    prefix = r"^(https?://[^/]+)?/data/(local-files/?\?d=)?"
    if not (inside := served.str.match(prefix)).any():
        return served
    path = served.mask(inside, served.str.replace(prefix, "", regex=True).map(unquote))
    name = path.str.replace(".*/", "", regex=True)
    original = name.str.replace("^[0-9a-f]{8}-", "", regex=True)  # An upload gains a prefix.
    names = [folder + file for file in (name, original) for folder in ("", "images/", "photos/")]
    distinct = [paths for paths in names if paths.nunique() == path.nunique()]
    return sheet.layout(served, path, "media/" + path, *distinct)
