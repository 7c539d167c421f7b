"""Samples that are not one photo each, made from the photos of ten leaves of a data set.

boxes:  leaf accuracy on the photos themselves, and on the same photos pasted into large frames
        and given with MegaDetector's JSON.
bursts: how many bursts of four frames, shifted by a tenth and named at random, a drawn split
        parts; and how many of the data set's own photos their features tie to another.
"""

import argparse
import json
import tempfile
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

import hrn
from hrn.data.collection import Collection
from hrn.data.read import read_collection
from hrn.data.splits import tie_near_copies
from hrn.encoders.embedding import embed
from hrn.encoders.pretrained import pretrained_encoder
from hrn.training.setup import resolve

from .common import photos, show

FRAME = np.array([1280, 960])


def some(collection: Collection, per_leaf: int) -> pd.DataFrame:
    """A label table of ten leaves that are neighbours in the tree, from the training photos."""
    tree, table = collection.tree, collection.split("train").table
    counts = table["node"][tree.at_leaf(table["node"].to_numpy())].value_counts().sort_index()
    leaves = counts.index[counts >= per_leaf][:10]
    chosen = table[table["node"].isin(leaves)].groupby("node").head(per_leaf)
    return pd.DataFrame({"image": chosen["source"], "label": chosen["node"].map(tree.full_name)})


def boxes(collection: Collection, folder: Path, settings: dict[str, Any]) -> dict[str, float]:
    crops, rng, frames = some(collection, 15), np.random.default_rng(0), []
    crops["split"] = np.where(crops.groupby("label").cumcount() < 5, "train", "test")
    for number, source in enumerate(crops["image"]):
        crop = Image.open(source)
        frame = Image.fromarray(rng.integers(0, 256, (6, 8, 3), np.uint8)).resize(FRAME)
        frame.paste(crop, tuple(corner := rng.integers(0, FRAME - crop.size)))
        frame.save(file := folder / f"{number}.jpg", quality=90)
        box = np.r_[corner / FRAME, crop.size / FRAME].round(4).tolist()
        frames.append(
            {"file": str(file), "detections": [{"category": "1", "conf": 1, "bbox": box}]}
        )
    detections = folder / "boxes.json"
    detections.write_text(json.dumps({"images": frames, "detection_categories": {"1": "animal"}}))
    boxed = crops.assign(image=[frame["file"] for frame in frames])
    models = {
        "crops": hrn.train(crops, out=folder / "crops", **settings),
        "boxed frames": hrn.train(boxed, boxes=detections, out=folder / "boxed", **settings),
    }
    return {name: 100 * model.evaluate()["leaf_accuracy"] for name, model in models.items()}


def bursts(collection: Collection, folder: Path, settings: dict[str, Any]) -> dict[str, float]:
    originals, rng, rows = some(collection, 6), np.random.default_rng(0), []
    for (source, label), x, y in product(originals.to_numpy(), (0, 0.1), (0, 0.1)):
        photo = Image.open(source).convert("RGB")
        frame = photo.crop(tuple(np.array([x, y, x + 0.9, y + 0.9]) * np.tile(photo.size, 2)))
        frame.save(file := folder / f"{rng.integers(2**62)}.jpg", quality=85)
        rows.append({"image": file, "label": label})
    look = partial(embed, pretrained_encoder(*resolve(**settings)))

    def parted(frames: Collection) -> int:
        return int((frames.table["split"].groupby(np.arange(len(rows)) // 4).nunique() > 1).sum())

    frames, train = read_collection(data=pd.DataFrame(rows)), collection.split("train")
    tied = tie_near_copies(train, look).table["group"]
    return {
        "bursts": len(originals),
        "parted without features": parted(frames),
        "parted": parted(tie_near_copies(frames, look)),
        "own photos": len(train),
        "tied": train.table["group"].nunique() - tied.nunique(),
        "largest group": tied.value_counts().max(),
    }


def main() -> None:
    measures = {"boxes": boxes, "bursts": bursts}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=list(measures))
    parser.add_argument("data", nargs="+", help="label tables or folders")
    parser.add_argument("--backbone", default="vit_small_patch14_reg4_dinov2.lvd142m")
    parser.add_argument("--image-size", type=int, default=224)
    options, rows = parser.parse_args(), []
    settings = {"recipe": "frozen", "backbone": options.backbone, "image_size": options.image_size}
    for collection in map(photos, options.data):
        with tempfile.TemporaryDirectory() as folder:
            figures = measures[options.measure](collection, Path(folder), settings)
        rows.append({"data": collection.name} | figures)
    show(rows, ["data"])


if __name__ == "__main__":
    main()
