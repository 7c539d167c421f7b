"""Every GPU figure in the docs: the recipes as whole commands, then `speed`'s comparisons."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import timm
import torch

from hrn.config import BASE_VIT, flag
from hrn.data.synthetic import draw_creatures
from hrn.runs import Run, read_json

from . import speed
from .common import BENCHMARKS, show

RECIPES: dict[str, dict[str, Any]] = {
    "default": {},
    "frozen": {"recipe": "frozen"},
    "one look": {"recipe": "frozen", "backbone": BASE_VIT},
    "ResNet-50": {"recipe": "finetune", "backbone": "resnet50.tv_in1k"},
}
RATIOS = (0.0, 0.9)


def commands(data: str, folder: Path, recipes: dict[str, dict[str, Any]]) -> Iterator[dict]:
    """`hrn train` from the shell, each time with an empty cache."""
    for (name, recipe), ratio in product(recipes.items(), RATIOS):
        run = Run(folder / f"{name}-{ratio}")
        source = "dataset" if data in BENCHMARKS else "data"
        settings = recipe | {source: data, "relabel": ratio, "out": run.folder}
        flags = [f"{flag(key)}={value}" for key, value in settings.items()]
        cache, start = {"HRN_CACHE_DIR": tempfile.mkdtemp(dir=folder)}, time.perf_counter()
        command = [sys.executable, "-m", "hrn_cli", "train", *flags]
        subprocess.run(command, check=True, env=os.environ | cache, stdout=subprocess.DEVNULL)
        metrics = read_json(run.metrics)
        yield {
            "recipe": name,
            "r": ratio,
            "ran as": read_json(run.config)["recipe"],
            "seconds": time.perf_counter() - start,
            "leaf OA": 100 * metrics["leaf_accuracy"],
            "calibration error, %": 100 * metrics["calibration_error"],
        }


def _tiny(architecture: str, folder: Path) -> dict[str, Any]:
    model = timm.create_model(architecture)
    timm.models.save_for_hf(model, str(folder / architecture), safe_serialization=True)
    return {"backbone": f"local-dir:{folder / architecture}", "image_size": 32}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="cub", help="a benchmark's name, a table or a folder")
    parser.add_argument("--rehearse", action="store_true", help="on any device, with tiny inputs")
    parser.set_defaults(only=["training", "predict"], batch_size=[8, 64], compile=True, repeats=3)
    asked, recipes = parser.parse_args(), RECIPES
    if not (asked.rehearse or torch.cuda.is_available()):
        parser.error("torch finds no GPU. Try --rehearse.")
    with tempfile.TemporaryDirectory() as name:
        folder, asked.paper = Path(name), {}
        os.environ["HRN_CACHE_DIR"] = str(folder / "cache")
        if asked.rehearse:
            asked.data = str(draw_creatures(folder / "photos", per_species=6, size=32))
            asked.paper, asked.batch_size, asked.repeats = _tiny("test_resnet", folder), [8], 1
            recipes = {"one look": _tiny("test_vit", folder) | {"recipe": "finetune", "epochs": 1}}
        for row in commands(asked.data, folder, recipes):
            show([row], ["recipe", "r", "ran as"])
        asked.model = folder / f"{next(iter(recipes))}-0.0"
        speed.measure(asked)
        asked.model, asked.only = folder / "one look-0.0", ["predict", "explain"]
        speed.measure(asked)


if __name__ == "__main__":
    main()
