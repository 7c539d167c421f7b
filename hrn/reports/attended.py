"""The training photos that a prediction attended to, and the run's file of their thumbnails.

The file stands apart from the model, so that sharing a model never shares a photo.
"""

import io
import json
import zlib
from pathlib import Path
from zipfile import BadZipFile, ZipFile

import pandas as pd
import torch
from PIL import Image, ImageOps
from torch import Tensor

from hrn.data.collection import Collection
from hrn.errors import printable
from hrn.files import replacing
from hrn.models.method import NO_PHOTO, Attending, References
from hrn.models.model import Model
from hrn.progress import log
from hrn.runs import Run

THUMBNAILS = "anchors.zip"
THUMBNAIL_SIDE = 200
SHOWN = 5

_INDEX = "index.json"


def save_thumbnails(model: Model, train: Collection, run: Run) -> None:
    """Keep a small copy of each training photo that the model attends to, if there is any."""
    if not isinstance(method := model.head.method, Attending):
        return
    references = method.references()
    rows = references.photos[references.photos != NO_PHOTO].tolist()
    photos = dict(zip(rows, train.select(pd.Series(rows)).photos, strict=True))
    names = {row: printable(Path(photo.name).name) for row, photo in photos.items()}
    with replacing(run.folder / THUMBNAILS) as partial, ZipFile(partial, "w") as archive:
        archive.writestr(_INDEX, json.dumps({"model": _mark(references), "names": names}))
        for row, photo in photos.items():
            small = ImageOps.contain(photo.open(THUMBNAIL_SIDE), (THUMBNAIL_SIDE, THUMBNAIL_SIDE))
            small.info.clear()
            with archive.open(f"{row}.jpg", "w") as file:
                small.save(file, "JPEG", quality=85)


@torch.no_grad()
def attended_photos(model: Model, features: Tensor, run: Run | None) -> pd.DataFrame | None:
    """The photos that weigh most for `features` [1, F]; None for a method that attends to none.

    The columns are `node` (the leaf's name), `weight`, `path`, `image` (the file's name) and
    `thumbnail`. The last two are empty without the run's thumbnails.
    """
    head = model.head
    if not isinstance(head.method, Attending):
        return None
    references = head.method.references()
    is_photo = references.photos != NO_PHOTO
    weights = head.method.attention(head.neck(features))[0, is_photo]
    weights, best = weights.topk(min(SHOWN, len(weights)))
    leaves, rows = (field[is_photo][best].tolist() for field in references[1:])
    names, pictures = read_thumbnails(run, references, rows) or ("", None)
    return pd.DataFrame(
        {
            "node": list(map(model.tree.name, leaves)),
            "weight": weights.tolist(),
            "path": list(map(model.tree.full_name, leaves)),
            "image": names,
            "thumbnail": pd.Series(pictures, range(len(rows)), dtype=object),
        }
    )


def read_thumbnails(
    run: Run | None, references: References, rows: list[int]
) -> tuple[list[str], list[Image.Image]] | None:
    """The names and thumbnails of the photos at `rows`. An explanation can do without them."""
    if run is None or not (path := run.folder / THUMBNAILS).is_file():
        log.info(f"The attended photos are not drawn: the model has no {THUMBNAILS} in its run.")
        return None
    try:
        with ZipFile(path) as archive:
            index = json.loads(archive.read(_INDEX))
            if index["model"] != _mark(references):
                raise ValueError("it belongs to another model")
            files = [io.BytesIO(archive.read(f"{row}.jpg")) for row in rows]
        pictures = [Image.open(file, formats=["JPEG"]).convert("RGB") for file in files]
        return [index["names"][str(row)] for row in rows], pictures
    except (BadZipFile, KeyError, OSError, TypeError, ValueError) as error:
        log.warning(f"Cannot use {path} ({error}), so its photos are not drawn. Copy it again.")
        return None


def _mark(references: References) -> int:
    """Ties the thumbnails to one model's photos, on any device."""
    return zlib.crc32(references.vectors[references.photos != NO_PHOTO].cpu().numpy().tobytes())
