"""COCO's JSON, and its dialects COCO Camera Traps and iNat-2021."""

from pathlib import Path
from typing import Any, NotRequired, TypedDict

import numpy as np
import pandas as pd
from PIL import ExifTags, Image
from pydantic import with_config

from hrn.data.exports.containers import LENIENT, entries, plain_fields
from hrn.data.exports.export import BOX, RANKS, Export, Sheet, assemble, binomials, box_cells
from hrn.errors import HrnError
from hrn.images.finding import locate

type _Box = tuple[float, float, float, float] | tuple[()] | None


@with_config(LENIENT)
class _Image(TypedDict):
    id: str
    file_name: str


@with_config(LENIENT)
class _Category(TypedDict):
    id: str
    name: str


@with_config(LENIENT)
class _Annotation(TypedDict):
    image_id: str
    category_id: NotRequired[str | None]
    bbox: NotRequired[_Box]
    bbox_relative: NotRequired[_Box]
    score: NotRequired[float | None]


def adapt(document: Any, file: Path, base: Path) -> Export | None:
    """A sample per box, or per photo that has none. Rows are numbered as `images` lists them."""
    if not isinstance(document, dict) or not {"images", "categories"} <= document.keys():
        return None
    for name, shape in (("images", _Image), ("categories", _Category)):
        for _ in entries(document[name], shape, f"{file}, {name}"):
            pass
    sheet = Sheet(plain_fields(document["images"]), file, base)
    sheet.refuse(sheet["id"].duplicated(), "id", "is also an earlier image's. Make ids unique.")
    categories = Sheet(plain_fields(document["categories"]), file, base)
    categories.refuse(categories["id"].duplicated(), "id", "is two categories'. Make ids unique.")

    where = f"{file}, annotations"
    found = pd.DataFrame(
        entries(document.get("annotations") or [], _Annotation, where),
        columns=list(_Annotation.__annotations__),
    ).dropna(subset="category_id")
    photo = _positions(found["image_id"], sheet["id"], where)
    category = _positions(found["category_id"], categories["id"], where)
    labels = _labels(categories, np.unique(category))
    paths = _photos(sheet)

    annotated = labels.iloc[category].set_axis(sheet.cells.index[photo])
    annotated[BOX] = box_cells(_boxes(found, photo, sheet, paths), annotated.index)
    annotated["guess"] = (found["score"].astype(float) < 1).to_numpy()
    boxed = annotated[BOX[0]] != ""
    annotated = annotated[boxed | ~annotated.index.isin(annotated.index[boxed])]

    licenses = [entry for entry in document.get("licenses") or [] if isinstance(entry, dict)]
    terms = {str(e.get("id")): str(e.get("url") or e.get("name") or "") for e in licenses}
    photos = pd.DataFrame(
        {
            "image": paths,
            "observation": sheet["seq_id"],
            "group": sheet["location"],
            "license": sheet["license"].replace(terms),
            "author": sheet["rights_holder"],
        }
    )
    return assemble("a COCO file", sheet, photos.join(annotated), list(labels), origin="category")


def _positions(references: pd.Series, ids: pd.Series, where: str) -> np.ndarray:
    positions = pd.Index(ids).get_indexer(references)
    if len(dangling := references[positions < 0]):
        raise HrnError(
            f"{where}, entry {dangling.index[0] + 1}: the file has no such {references.name} as "
            f"'{dangling.iloc[0]}'. Correct or remove the annotation."
        )
    return positions


def _labels(categories: Sheet, used: np.ndarray) -> pd.DataFrame:
    """Each category's label: its ranks if it has any, else its name under its supercategory."""
    name = categories["name"]
    ranks = [rank for rank in RANKS[:-1] if (categories[rank] != "").any()]
    if ranks:
        labels = pd.DataFrame({rank: categories[rank] for rank in ranks})
        unranked = (labels == "").all(axis=1)
        genus, epithet = categories["genus"], categories.first("specific_epithet", "species")
        finer = (labels.iloc[:, -1] != "") & (name.str.lower() != labels.iloc[:, -1].str.lower())
        stated = categories.has("specific_epithet") or categories.has("species")
        labels["species"] = binomials(genus, epithet) if stated else name.where(finer, "")
        labels.loc[unranked, ranks[0]] = name
        return labels
    parent = categories["supercategory"]
    parent = parent.mask(parent.str.lower().isin(["", "none"]), name)
    # Labelling tools fill the field with the project's name, or repeat the category's.
    if 1 < parent.iloc[used].nunique() < len(used):
        return pd.DataFrame({"supercategory": parent, "category": name.mask(name == parent, "")})
    return name.to_frame("label")


def _photos(sheet: Sheet) -> pd.Series:
    """The files, in one of the folders that COCO sets keep them in, or else their addresses."""
    name, subset = sheet["file_name"], sheet.file.stem.rpartition("_")[2]
    folders = ["images", "data", subset, f"images/{subset}"]
    prefixes = ["", *(f"{folder}/" for folder in folders)]
    online = sheet.first("coco_url", "url", "file_name")
    return sheet.layout(online, *(up + prefix + name for up in ("", "../") for prefix in prefixes))


def _boxes(found: pd.DataFrame, photo: np.ndarray, sheet: Sheet, paths: pd.Series) -> np.ndarray:
    """[A, 4] each annotation's box in fractions, or NaN."""

    def array(boxes: pd.Series) -> np.ndarray:
        filled = [box if isinstance(box, tuple) and box else (np.nan,) * 4 for box in boxes]
        return np.array(filled, dtype=float).reshape(-1, 4)

    pixels, fractions = array(found["bbox"]), array(found["bbox_relative"])
    in_pixels = ~np.isnan(pixels[:, 0]) & np.isnan(fractions[:, 0])
    sizes = np.column_stack([sheet.numbers("width"), sheet.numbers("height")])
    for at in np.intersect1d(photo[in_pixels], np.flatnonzero(~(sizes > 0).all(axis=1))):
        sizes[at] = _upright_size(sheet, paths.iloc[at], at)
    frames = sizes[photo[in_pixels]]
    fractions[in_pixels] = pixels[in_pixels] / np.tile(frames, 2)
    return fractions


def _upright_size(sheet: Sheet, path: str, position: int) -> tuple[int, int]:
    try:
        with Image.open(locate([path], sheet.base)[0] or "") as image:
            on_its_side = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            return (image.height, image.width) if on_its_side else image.size
    except (OSError, Image.DecompressionBombError) as error:
        raise HrnError(
            f"{sheet.file}, images, entry {position + 1}: '{path}' has a box in pixels, but no "
            f"width and height, and cannot be measured ({error}). Add them, or the photo."
        ) from error
