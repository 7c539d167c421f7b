"""One model on one CPU core, in each precision and runtime: its speed, and what that changes."""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnx
import onnxruntime
import torch
from onnxruntime.quantization import quantize_dynamic

import hrn
from hrn.models.model import Model

from .common import photos, show

Runtime = Callable[[np.ndarray], np.ndarray]
"""From pixels [B, 3, S, S] to probabilities [B, N]."""


def in_torch(model: Model, precision: str) -> Runtime:
    def run(pixels: np.ndarray) -> np.ndarray:
        with patch.dict(os.environ, HRN_PRECISION=precision), torch.no_grad():
            return model.probabilities(
                model.encoder.backbones[0].embed(torch.from_numpy(pixels))
            ).numpy()

    return run


def in_onnxruntime(path: Path) -> Runtime:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    return lambda pixels: session.run(None, {"pixels": pixels})[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--data", default="cub")
    asked, rows = parser.parse_args(), []
    torch.set_num_threads(1)
    classifier = hrn.load(asked.model, "cpu")
    model, some = classifier.model, photos(asked.data).split("test").photos[::40][:32]
    pixels = np.stack(list(map(model.encoder.backbones[0].view, some))).transpose(0, 3, 1, 2)
    batches = np.array_split(pixels.astype(np.float32), 8)
    with tempfile.TemporaryDirectory() as folder:
        exported, small = classifier.export(Path(folder, "fp32.onnx")), Path(folder, "int8.onnx")
        graph = onnx.load(exported)
        del graph.graph.value_info[:]  # the quantiser transposes weights, then checks their shapes
        quantize_dynamic(graph, small, op_types_to_quantize=["MatMul"], per_channel=True)
        runtimes = {
            "torch, fp32": in_torch(model, "fp32"),
            "torch, default": in_torch(model, ""),
            "onnxruntime, fp32": in_onnxruntime(exported),
            "onnxruntime, int8": in_onnxruntime(small),
        }
    results = []
    for name, run in runtimes.items():
        run(batches[0])
        start = time.process_time()
        results.append(np.concatenate(list(map(run, batches))))
        rate, change = len(some) / (time.process_time() - start), abs(results[-1] - results[0])
        rows.append({"runtime": name, "photos/s": rate, "largest change": change.max()})
    show(rows, by=["runtime"], decimals=5)


if __name__ == "__main__":
    main()
