"""Writing a model as one ONNX file, in the layout that `hrn.inference.exported` describes."""

import base64
import copy
import json
import logging
import warnings
from collections.abc import Callable
from dataclasses import asdict
from importlib.util import find_spec
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hrn.encoders.backbone import Backbone
from hrn.errors import HrnError
from hrn.files import replacing
from hrn.images.digests import digest
from hrn.images.preprocessing import TRANSFORMS
from hrn.inference import exported
from hrn.inference.assessment import REPORTED_ACCURACIES
from hrn.inference.decisions import DEFAULT_ACCURACY, shortfall, thresholds_for
from hrn.inference.exported_file import OPENING, checksum
from hrn.models.model import Model
from hrn.progress import log, task

MOST_BYTES = 2_000_000_000
"""Of weights. Protocol Buffers end at 2 GiB."""
_ALIGNMENT = 64
_SHARED_BYTES = 1024
"""Smaller tensors stay in their stage, where the runtime needs some to infer shapes."""


def export(model: Model, out: Path) -> None:
    """The input is `pixels` [B, 3, S, S] float32 in 0 to 255; the output `probabilities` [B, N]."""
    if not (find_spec("onnx") and find_spec("onnxscript")):
        raise HrnError("Export needs more packages. Install them with: pip install 'hrn[export]'")
    if out.suffix != ".onnx":
        raise HrnError(f"Cannot export to {out}. End its name in .onnx.")
    if (size := sum(tensor.nbytes for tensor in model.state_dict().values())) > MOST_BYTES:
        raise HrnError(
            f"The model's weights take {size / 1e9:.1f} GB, and an ONNX file holds "
            f"{MOST_BYTES / 1e9:g}. Train with a smaller --backbone, or deploy the run itself."
        )
    model = copy.deepcopy(model).cpu().to(memory_format=torch.contiguous_format)
    views, side = model.encoder.views, model.encoder.backbones[0].view.size
    with replacing(out) as partial, partial.open("wb") as file:
        whole = _graph(model, _probabilities, "pixels", (3, side, side), ["probabilities"])
        about = _description(model, _Weights(whole))
        for name, value in _public_metadata(model).items():
            whole.metadata_props.add(key=name, value=json.dumps(value))
        whole.metadata_props.add(key="hrn", value=f'{OPENING}00000000", {about[1:]}')
        content = bytearray(whole.SerializeToString())
        start = content.rfind(OPENING.encode()) + len(OPENING)
        content[start : start + 8] = checksum(content, start)
        file.write(content)
    if views.second_look:
        log.info(
            "This model finds the subject and crops to it. hrn does that with the file too; in "
            "another runtime, give it photos that are cropped already."
        )


def _probabilities(model: Model, pixels: Tensor) -> Tensor:
    """[B, N] from the first backbone's view of the subject, for runtimes without `Encoder`."""
    encoder, parts = model.encoder, []
    for at, backbone in enumerate(encoder.backbones):
        own, sides = pixels, (backbone.view.size,) * 2
        if own.shape[2:] != sides:
            own = F.interpolate(own, sides, mode="bilinear", antialias=True)
        transforms = TRANSFORMS[encoder.views.averaging]
        views = [(own.flip(3) if flip else own).rot90(turns, (2, 3)) for turns, flip in transforms]
        features = backbone.pool(backbone(torch.cat(views)))
        scale = encoder.scales[at] if encoder.scales else 1
        parts.append(scale * features.unflatten(0, (len(views), -1)).mean(dim=0))
    return model.probabilities(torch.cat(parts, dim=1))


def _description(model: Model, weights: "_Weights") -> str:
    """All that `ExportedClassifier` needs, as JSON."""
    encoder = model.encoder

    def stage(backbone: Backbone, run: Callable[..., Any], *outputs: str) -> dict[str, Any]:
        side = backbone.view.size
        graph = weights.shared(_graph(backbone, run, "pixels", (3, side, side), [*outputs]))
        return {"graph": graph, "view": asdict(backbone.view), "width": backbone.width}

    def classify(model: Model, features: Tensor) -> tuple[Tensor, Tensor]:
        return model.probabilities(features), model.head.neck(features).clone()

    head = _graph(model, classify, "features", (encoder.width,), ["probabilities", "whitened"])
    state, wish = model.calibration.held_out(), DEFAULT_ACCURACY
    np.savez_compressed(held_out := BytesIO(), **state)  # type: ignore[arg-type]
    about = {
        "version": exported.VERSION,
        "tree": model.tree.to_dict(),
        "views": asdict(encoder.views),
        "scales": list(encoder.scales),
        "held_out": base64.b64encode(held_out.getvalue()).decode(),
        "rules": [[wish, thresholds_for(state, wish), shortfall(state, wish)]],
        "head": weights.shared(head),
        "backbones": [
            stage(backbone, lambda one, pixels: one.pool(one(pixels)), "features")
            for backbone in encoder.backbones
        ],
    }
    if encoder.views.second_look:
        glance = encoder.backbones[0].resized(encoder.views.glance)
        about["glance"] = stage(glance, Backbone.attend, "features", "attention")
    return json.dumps(about)


def _public_metadata(model: Model) -> dict[str, Any]:
    """What a program needs to use the graph alone."""
    tree, view, views = model.tree, model.encoder.backbones[0].view, model.encoder.views
    held_out = model.calibration.held_out()
    return {
        "levels": tree.levels,
        "nodes": [tree.full_name(node) for node in range(len(tree))],
        "parents": tree.parent.tolist(),
        "preprocessing": {
            "resize": [view.resize, view.resize],
            "interpolation": "bilinear",
            "centre_crop": [view.size, view.size],
            "layout": "NCHW, upright RGB, float32 from 0 to 255; the model normalises",
            "letterbox": views.letterbox,
            "second_look": views.second_look,
        },
        "thresholds": {
            wish: thresholds_for(held_out, wish)._asdict() for wish in REPORTED_ACCURACIES
        },
    }


class _Bound(nn.Module):
    """A function of a module and a tensor, in the form that torch exports."""

    def __init__(self, part: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.part, self.function = part, function

    def forward(self, inputs: Tensor) -> Any:
        return self.function(self.part, inputs)


def _graph(
    part: nn.Module, run: Callable[..., Any], name: str, shape: tuple[int, ...], outputs: list[str]
) -> Any:
    """The `ModelProto` of `run(part, inputs)`, for batches of any size."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    # The warnings are about torch's own deprecations.
    with task("Exporting", None), warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            _Bound(part, run).eval(),
            (torch.zeros(2, *shape),),
            input_names=[name],
            output_names=outputs,
            dynamic_shapes=({0: "batch"},),
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    return program.model_proto


class _Weights:
    """Where the main graph's tensors lie in the file. Metadata comes after them, and moves none."""

    def __init__(self, whole: Any) -> None:
        """The runtime copies a tensor that is not aligned, so each one's comment pads the next."""
        tensors = [one for one in whole.graph.initializer if len(one.raw_data) >= _SHARED_BYTES]
        for tensor in tensors:
            tensor.doc_string = " "
        moved = 0
        for before, start in zip(tensors, _starts(whole, tensors)[1:], strict=False):
            before.doc_string += " " * (padding := -(start + moved) % _ALIGNMENT)
            moved += padding
        digests = (digest(tensor.raw_data) for tensor in tensors)
        self._starts = dict(zip(digests, _starts(whole, tensors), strict=True))

    def shared(self, stage: Any) -> str:
        """`stage` in base64, with references in place of the tensors that the file has."""
        from onnx.external_data_helper import set_external_data

        for tensor in stage.graph.initializer:
            if (start := self._starts.get(digest(data := tensor.raw_data))) is not None:
                set_external_data(tensor, exported.THIS_FILE, start, len(data))
                tensor.ClearField("raw_data")
        return base64.b64encode(stage.SerializeToString()).decode()


def _starts(whole: Any, tensors: list[Any]) -> list[int]:
    content, end, starts = whole.SerializeToString(), 0, []
    for tensor in tensors:
        starts.append(content.index(data := tensor.raw_data, end))
        end = starts[-1] + len(data)
    return starts
