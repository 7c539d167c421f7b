"""How CPU time and peak memory grow: each command at CUB's size and at ten times that.

The photos are small synthetic ones and the backbone runs at 32 px, so that what is measured is
hrn's own work and not the backbone's, which is the same for every photo. Downloads and look-ups
go to a server in this process.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import product
from pathlib import Path
from threading import Thread

import numpy as np
import pandas as pd
from PIL import Image

from hrn.taxonomy import Taxonomy

CUB_PHOTOS = 11_788


def measured(*arguments: object, folder: Path, **variables: str) -> dict[str, float]:
    """Run Python with `arguments` in `folder`, with an empty cache."""
    shutil.rmtree(cache := folder / "cache", ignore_errors=True)
    environment = os.environ | {"HRN_CACHE_DIR": str(cache)} | variables
    command = [sys.executable, *map(str, arguments)]
    with (folder / "output").open("w") as output:
        child = subprocess.Popen(command, cwd=folder, env=environment, stdout=output, stderr=output)
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise RuntimeError((folder / "output").read_text())
    return {"CPU seconds": usage.ru_utime + usage.ru_stime, "peak GB": usage.ru_maxrss / 1e6}


class Site(SimpleHTTPRequestHandler):
    """A folder's files, and one genus for any name that is looked up."""

    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def translate_path(self, path: str) -> str:
        return super().translate_path("/match.json" if path.startswith("/v2/") else path)

    def log_message(self, *arguments: object) -> None:
        pass


def write_collection(folder: Path, count: int) -> pd.DataFrame:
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
    return table


def write_exports(folder: Path, table: pd.DataFrame, url: str) -> None:
    """The collection as Camtrap DP, in bursts of three with a box each, and as web addresses."""
    number = table.index.to_series()
    times = pd.to_datetime(number // 3 * 600 + number % 3, unit="s").dt.strftime("%FT%TZ")
    ids = pd.DataFrame({"mediaID": number, "deploymentID": number // 300})
    tables = {
        "media": ids.assign(timestamp=times, filePath=table["image"], fileMediatype="image/jpeg"),
        "observations": ids.assign(
            eventID=number // 3, observationType="animal", scientificName=table["species"]
        ),
    }
    for name, rows in tables.items():
        rows.to_csv(folder / f"{name}.csv", index=False)
    box, genus = {"category": "1", "conf": 1, "bbox": [0, 0, 0.9, 0.9]}, "Genus"
    documents = {
        "datapackage": {"resources": [{"name": name} for name in tables]},
        "boxes": {
            "detection_categories": {"1": "animal"},
            "images": [{"file": name, "detections": [box]} for name in table["image"]],
        },
        "match": {
            "usage": {"name": genus, "rank": "SPECIES"},
            "classification": [{"name": genus, "rank": "GENUS"}],
            "diagnostics": {"matchType": "EXACT"},
        },
    }
    for name, document in documents.items():
        (folder / f"{name}.json").write_text(json.dumps(document))
    table.assign(image=f"{url}/" + table["image"]).to_csv(folder / "online.csv", index=False)
    (folder / "region.txt").write_text("".join(f"s{leaf}\n" for leaf in range(100)))
    (folder / "names.txt").write_text("".join(f"{genus} s{n}\n" for n in number[::10]))


def commands(backbone: str, model: str) -> dict[str, str]:
    data = f"--data labels.csv --backbone {backbone} --image-size 32"
    season = f"predict datapackage.json --boxes boxes.json --model {model}"
    return {
        "check": "check labels.csv",
        "train": f"train {data} --recipe frozen",
        "evaluate": "evaluate",
        "refine": f"refine {data} --out refined.csv",
        "export": "export --out model.onnx",
        "predict": f"predict photos --model {model} --out answers.csv",
        "only": f"predict labels.csv --model {model} --only region.txt --json",
        "boxes": "check datapackage.json --boxes boxes.json",
        "observations": f"{season} --per observation --out bursts.csv",
        "megadetector": f"{season} --format megadetector --out review.json",
        "camtrap-dp": f"{season} --format camtrap-dp --out package",
        "embed": f"embed labels.csv --model {model} --out features.parquet",
        "fetch": "fetch online.csv --out fetched --allow-private",
        "lookup": "tree names.txt --lookup --out taxonomy.csv",
    }


def fit_large_head(photos: int, leaves: int) -> None:
    """Self-training, the neck and HRN's head on generated features; half the labels are coarse."""
    import torch

    from hrn.fitting.head import HeadFitter
    from hrn.training.setup import resolve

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
    parser.add_argument("commands", nargs="*", choices=list(commands("", "")))
    parser.add_argument("--model", type=os.path.abspath, help="in place of train and export's")
    parser.add_argument("--photos", type=int, default=CUB_PHOTOS)
    parser.add_argument("--backbone", default="resnet18.a1_in1k")
    parser.add_argument("--times", type=int, nargs="*", default=[1, 10])
    parser.add_argument("--head", type=int, nargs=2, metavar=("PHOTOS", "LEAVES"))
    asked, rows = parser.parse_args(), []
    lines = commands(asked.backbone, asked.model or "model.onnx")
    for count in (times * asked.photos for times in asked.times):
        with (
            tempfile.TemporaryDirectory() as name,
            ThreadingHTTPServer(("127.0.0.1", 0), partial(Site, directory=name)) as site,
        ):
            Thread(target=site.serve_forever, daemon=True).start()
            folder, url = Path(name), f"http://127.0.0.1:{site.server_port}"
            write_exports(folder, write_collection(folder, count), url)
            local = {"HRN_GBIF_URL": url, "no_proxy": "127.0.0.1"}
            for work in asked.commands or lines:
                figures = measured("-m", "hrn_cli", *lines[work].split(), folder=folder, **local)
                rows.append({"work": work, "photos": count} | figures)
            site.shutdown()
    if asked.head:
        code = f"from {__package__}.scale import fit_large_head as fit; fit(*{asked.head})"
        with tempfile.TemporaryDirectory() as name:
            figures = measured("-c", code, folder=Path(name))
        rows.append({"work": f"head, {asked.head[1]} leaves", "photos": asked.head[0]} | figures)
    from .common import show  # Last, as a child's peak starts at its parent's, torch included.

    show(rows, by=["work", "photos"], decimals=2)


if __name__ == "__main__":
    main()
