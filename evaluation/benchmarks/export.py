"""How often an exported model answers as its run does, and how soon it answers one photo."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
from PIL import Image, ImageOps

import hrn
from hrn.images.photo import Photo

from .common import photos, show


def in_large_frame(photo: Photo, path: Path) -> Path:
    """The photo enlarged to 900 px, in a 1920 x 1440 JPEG whose background is a blur of it."""
    picture = photo.open()
    frame = picture.resize((8, 6)).resize((1920, 1440), Image.Resampling.BICUBIC)
    frame.paste(ImageOps.contain(picture, (900, 900)), (600, 300))
    frame.save(path, quality=90)
    return path


def seconds_for_one(model: Path, photo: Path) -> float:
    """The whole command, with nothing in the feature store."""
    command = [sys.executable, "-m", "hrn_cli", "predict", str(photo), "--model", str(model)]
    with tempfile.TemporaryDirectory() as cache:
        start = time.perf_counter()
        subprocess.run(
            command, check=True, capture_output=True, env=os.environ | {"HRN_CACHE_DIR": cache}
        )
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a run")
    parser.add_argument("data", help="whose test photos to use")
    parser.add_argument("--photos", type=int, default=400)
    asked, rows = parser.parse_args(), []
    test, classifier = photos(asked.data).split("test").photos, hrn.load(asked.model, "cpu")
    some = [test[at] for at in np.random.default_rng(0).permutation(len(test))[: asked.photos]]
    with tempfile.TemporaryDirectory() as folder:
        exported = hrn.load(file := classifier.export(Path(folder, "model.onnx")))
        frames = [in_large_frame(photo, Path(folder, f"{at}.jpg")) for at, photo in enumerate(some)]
        for kind, given in {"test": [photo.source for photo in some], "large": frames}.items():
            found = exported.predict(given)
            for precision in ("fp32", "default"):
                with patch.dict(os.environ, HRN_PRECISION=precision):
                    same = classifier.predict(given)["label"] == found["label"]
                rows.append({"photos": kind, "the run in": precision, "agree": 100 * same.mean()})
        seconds = statistics.median(seconds_for_one(file, frames[0]) for _ in range(5))
    show(rows, by=["photos", "the run in"])
    show([{"command": "one photo", "seconds": seconds}], by=["command"], decimals=2)


if __name__ == "__main__":
    main()
