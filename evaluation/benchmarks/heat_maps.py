"""Whether a heat map depends on its node: two birds side by side, and a map for each species."""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageOps

import hrn
from hrn.files import data_dir

from .common import photos, show

_HEIGHT = 336


def cub_boxes() -> dict[str, np.ndarray]:
    """Each photo's box as left, top, width and height, by its file name."""
    names, boxes = (
        pd.read_csv(data_dir() / "CUB_200_2011" / file, sep=" ", header=None, index_col=0)
        for file in ("images.txt", "bounding_boxes.txt")
    )
    return {Path(name).name: boxes.loc[number].to_numpy() for number, name in names[1].items()}


def pasted(pictures: list[Image.Image], boxes: list[np.ndarray]) -> tuple[Image.Image, np.ndarray]:
    """The pictures at one height, side by side, and [2, 4] their boxes there."""
    scaled = [ImageOps.contain(picture, (10 * _HEIGHT, _HEIGHT)) for picture in pictures]
    both = Image.fromarray(np.hstack([np.asarray(picture) for picture in scaled]))
    moved = np.stack([box * _HEIGHT / p.height for box, p in zip(boxes, pictures, strict=True)])
    moved[1, 0] += scaled[0].width
    return both, moved


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a run trained with --dataset cub")
    parser.add_argument("--pairs", type=int, default=100)
    parser.add_argument("--validate", action="store_true", help="use training photos")
    asked = parser.parse_args()
    classifier, boxes = hrn.load(asked.model), cub_boxes()
    test = photos("cub", validate=asked.validate).split("test")
    tree, rng, hits = test.tree, np.random.default_rng(0), list[bool]()
    while len(hits) < 2 * asked.pairs:
        pair = test.select(rng.choice(len(test), 2))
        if len(set(tree.parent[pair.nodes])) < 2:
            continue
        own = [boxes[Path(photo.name).name] for photo in pair.photos]
        both, places = pasted([photo.open() for photo in pair.photos], own)
        for leaf, box in zip(pair.nodes, places, strict=True):
            heat = classifier.explain(both, tree.name(leaf)).maps[-1]
            peak = (np.unravel_index(heat.argmax(), heat.shape)[::-1] + np.array(0.5)) / len(heat)
            offset = peak * both.size - box[:2]
            hits.append(bool(((offset >= 0) & (offset <= box[2:])).all()))
    show([{"maps": len(hits), "peak inside the bird's box, %": 100 * np.mean(hits)}], by=["maps"])


if __name__ == "__main__":
    main()
