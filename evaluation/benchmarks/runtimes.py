"""`predict` on a CPU against a plain loop in each runtime, from files, in turns within one run.

The loops run DINOv2 ViT-S at 308 px. OpenVINO joins them if it is installed.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from itertools import batched
from pathlib import Path

import numpy as np
import onnxruntime
import timm
import torch
from PIL import Image

import hrn
from hrn import devices
from hrn.config import SMALL_VIT

from .common import photos, show
from .speed import seconds, twelve_megapixels, uncached

SIDE = 308
BATCH = 16

Runtime = Callable[[np.ndarray], object]
"""Takes pixels [B, 3, SIDE, SIDE]."""


def runtimes(folder: Path) -> dict[str, Runtime]:
    """Each in bf16 where it and the processor have that, unless `HRN_PRECISION` is `fp32`."""
    model, path = timm.create_model(SMALL_VIT, pretrained=True, img_size=SIDE).eval(), folder / "m"
    example = torch.zeros(BATCH, 3, SIDE, SIDE)
    torch.onnx.export(model, (example,), path, input_names=["x"], verbose=False)
    session = onnxruntime.InferenceSession(path)

    @torch.inference_mode()
    def in_torch(pixels: np.ndarray) -> object:
        with devices.autocast(devices.CPU):
            return model(torch.from_numpy(pixels))

    found: dict[str, Runtime] = {
        "torch": in_torch,
        "ONNX Runtime": lambda pixels: session.run(None, {"x": pixels}),
    }
    if find_spec("openvino"):
        # Importing its converter would send telemetry.
        sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]
        import openvino

        half = devices.fast_dtype(devices.CPU) == torch.bfloat16
        precision = {"INFERENCE_PRECISION_HINT": "bf16" if half else "f32"}
        onnx = path.rename(path.with_suffix(".onnx"))
        found["OpenVINO"] = openvino.Core().compile_model(onnx, "CPU", precision)
    return found


def plain_loop(runtime: Runtime, paths: list[Path]) -> None:
    for batch in batched(paths, BATCH):
        pictures = [Image.open(path).convert("RGB").resize((SIDE, SIDE)) for path in batch]
        runtime(np.array(pictures).transpose(0, 3, 1, 2).astype(np.float32, order="C") / 255)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="runs or exported models")
    parser.add_argument("--data", default="cub")
    parser.add_argument("--fp32", action="store_true", help="as on a processor without bf16")
    parser.add_argument("--repeats", type=int, default=3)
    asked, rows = parser.parse_args(), []
    os.environ["HRN_PRECISION"] = "fp32" if asked.fp32 else ""
    sources = photos(asked.data).split("test").table["source"]
    small = [Path(source) for source in sources.sample(4 * BATCH, random_state=0)]
    with tempfile.TemporaryDirectory() as name, uncached():
        large = [twelve_megapixels(path, Path(name)) for path in small[:BATCH]]
        peers = {name: partial(plain_loop, one) for name, one in runtimes(Path(name)).items()}
        loops = peers | {model: hrn.load(model, "cpu").predict for model in asked.models}
        for loop in loops.values():
            loop(small[:BATCH])
        for size, paths in [("small", small), ("12 MP", large)] * asked.repeats:
            rates = {k: len(paths) / seconds(partial(v, paths), 1) for k, v in loops.items()}
            best = max(rates[peer] for peer in peers)
            rows += [
                {"photos": size, "loop": loop, "photos/s": rate, "ratio": rate / best}
                for loop, rate in rates.items()
            ]
    show(rows, by=["photos", "loop"], decimals=2)


if __name__ == "__main__":
    main()
