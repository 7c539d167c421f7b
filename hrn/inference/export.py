"""A model as one ONNX file."""

import copy
import json
import logging
import warnings
from importlib.util import find_spec
from pathlib import Path

import torch

from hrn.errors import HrnError
from hrn.files import replacing
from hrn.inference.assessment import REPORTED_ACCURACIES
from hrn.inference.decisions import thresholds_for
from hrn.models.model import Model


def export(model: Model, out: Path) -> None:
    """The input is `pixels` [B, 3, S, S] float32 in 0 to 255; the output `probabilities` [B, N]."""
    if not (find_spec("onnx") and find_spec("onnxscript")):
        raise HrnError("Export needs more packages. Install them with: pip install 'hrn[export]'")
    if out.suffix != ".onnx":
        raise HrnError(f"Cannot export to {out}. End its name in .onnx.")
    size = model.encoder.backbones[0].spec.size
    plain = copy.deepcopy(model).cpu().to(memory_format=torch.contiguous_format)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # torch's own deprecations
        program = torch.onnx.export(
            plain,
            (torch.zeros(2, 3, size, size),),
            input_names=["pixels"],
            output_names=["probabilities"],
            dynamic_shapes=({0: "batch"},),
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.model.metadata_props.update(_metadata(model))
    with replacing(out) as partial:
        program.save(partial, external_data=False)


def _metadata(model: Model) -> dict[str, str]:
    tree, spec, trials = model.tree, model.encoder.backbones[0].spec, model.calibration.held_out()
    entries = {
        "levels": tree.levels,
        "nodes": [tree.full_name(node) for node in range(len(tree))],
        "parents": tree.parent.tolist(),
        "preprocessing": {
            "resize": [spec.resize, spec.resize],
            "interpolation": "bilinear",
            "centre_crop": [spec.size, spec.size],
            "layout": "NCHW, upright RGB, float32 from 0 to 255; the model normalises",
        },
        "thresholds": {
            wish: thresholds_for(trials, wish)._asdict() for wish in REPORTED_ACCURACIES
        },
    }
    return {name: json.dumps(value) for name, value in entries.items()}
