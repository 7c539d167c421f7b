"""How time and peak memory grow: each command at CUB's size and at ten times that.

The photos are small synthetic ones and the backbone runs at 32 px, so that what is measured is
hrn's own work and not the backbone's, which is the same for every photo.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image

from hrn.fitting.head import HeadFitter
from hrn.taxonomy import Taxonomy
from hrn.training.setup import resolve

from .common import show

CUB_PHOTOS = 11_788


def measured(*arguments: object, folder: Path) -> dict[str, float]:
    """Run Python with `arguments` in `folder`, with a cache of its own there."""
    start, environment = time.perf_counter(), os.environ | {"HRN_CACHE_DIR": str(folder / "cache")}
    command = [sys.executable, *map(str, arguments)]
    with (folder / "output").open("w") as output:
        child = subprocess.Popen(command, cwd=folder, env=environment, stdout=output, stderr=output)
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise RuntimeError((folder / "output").read_text())
    return {"seconds": time.perf_counter() - start, "peak GB": usage.ru_maxrss / 1e6}


def write_collection(folder: Path, count: int) -> None:
    """200 species as noisy patterns, half of them labelled only with their family."""
    rng, rows = np.random.default_rng(0), []
    patterns = rng.integers(256, size=(200, 8, 8, 3))
    (folder / "photos").mkdir()
    for number, leaf in enumerate(rng.integers(200, size=count)):
        pixels = (patterns[leaf] + rng.normal(0, 60, (8, 8, 3))).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).resize((32, 32)).save(folder / f"photos/{number}.jpg")
        split, species = ("test", "train", "train", "test")[number % 4], f"s{leaf}"
        names = f"o{leaf // 20}", f"f{leaf // 5}", "" if number % 4 == 1 else species
        rows.append((f"photos/{number}.jpg", *names, split))
    table = pd.DataFrame(rows, columns=["image", "order", "family", "species", "split"])
    table.to_csv(folder / "labels.csv", index=False)


def commands(backbone: str) -> dict[str, str]:
    data = f"--data labels.csv --backbone {backbone} --image-size 32"
    return {
        "check": "labels.csv",
        "train": f"{data} --recipe frozen",
        "evaluate": "",
        "predict": "photos --out answers.csv",
        "refine": f"{data} --out refined.csv",
    }


def fit_large_head(photos: int, leaves: int) -> None:
    """Self-training, the neck and HRN's head on generated features; half the labels are coarse."""
    digits = map(str, range(leaves // 100)), "0123456789", "0123456789"
    tree, (config, device) = Taxonomy("abc", product(*digits)), resolve(recipe="frozen")
    columns, means = torch.randint(leaves, (photos,)), torch.randn(leaves, 768)
    features = torch.empty(photos, 768, dtype=torch.float16)
    for place, some in zip(features.split(10_000), columns.split(10_000), strict=True):
        place.copy_(means[some] + 3 * torch.randn(len(some), 768))
    labels = torch.from_numpy(tree.leaves)[columns]
    labels[::2] = torch.from_numpy(tree.parent)[labels[::2]]
    HeadFitter(tree, features, labels, False, config, device).fit()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backbone", default="resnet18.a1_in1k")
    parser.add_argument("--times", type=int, nargs="*", default=[1, 10])
    parser.add_argument("--head", type=int, nargs=2, metavar=("PHOTOS", "LEAVES"))
    asked, rows = parser.parse_args(), []
    for times in asked.times:
        with tempfile.TemporaryDirectory() as name:
            write_collection(folder := Path(name), times * CUB_PHOTOS)
            for verb, flags in commands(asked.backbone).items():
                figures = measured("-m", "hrn_cli", verb, *flags.split(), folder=folder)
                rows.append({"work": verb, "photos": times * CUB_PHOTOS} | figures)
    if asked.head:
        code = f"from {__package__}.scale import fit_large_head as fit; fit(*{asked.head})"
        with tempfile.TemporaryDirectory() as name:
            figures = measured("-c", code, folder=Path(name))
        rows.append({"work": f"head, {asked.head[1]} leaves", "photos": asked.head[0]} | figures)
    show(rows, by=["work", "photos"], decimals=2)


if __name__ == "__main__":
    main()
