"""`model.safetensors`: tensors and JSON metadata, enough to predict offline on any machine."""

import json
from dataclasses import asdict, replace
from pathlib import Path

import torch
from torch import Tensor

from hrn.config import Config
from hrn.encoders.backbone import BackboneSpec, stored_backbone
from hrn.models.calibration import Calibration
from hrn.models.model import Memory, Model
from hrn.models.network import Network
from hrn.models.tensor_file import TensorFormat
from hrn.taxonomy import Taxonomy

FORMAT = TensorFormat("hrn", 2, "model file", "Give a run folder or its model.safetensors.")


def save_model(model: Model, path: Path) -> None:
    network = model.network
    parts = {
        "backbone": network.backbone.model.state_dict(),
        "head": network.head.state_dict(),
        "calibration": model.calibration.state_dict(),
        "experience": model.experience._asdict(),
    }
    tensors = {
        f"{part}.{name}": tensor for part, named in parts.items() for name, tensor in named.items()
    }
    metadata = {
        "tree": json.dumps(model.tree.to_dict()),
        "backbone": json.dumps(asdict(network.backbone.spec)),
        "config": json.dumps(_without_paths(model.config, network.backbone.spec).to_dict()),
    }
    FORMAT.write(path, tensors, metadata)


def load_model(path: Path) -> Model:
    """The model in a file, on the CPU."""
    with FORMAT.reading(path) as (tensors, metadata):
        if metadata["format_version"] == "1":  # which had one temperature
            tensors["calibration.sibling_sharpness"] = torch.tensor(1.0)
        return _assemble(metadata, tensors)


def _assemble(metadata: dict[str, str], tensors: dict[str, Tensor]) -> Model:
    def part(prefix: str) -> dict[str, Tensor]:
        named = ((name.partition("."), tensor) for name, tensor in tensors.items())
        return {rest: tensor for (first, _, rest), tensor in named if first == prefix}

    tree = Taxonomy(**json.loads(metadata["tree"]))
    backbone = stored_backbone(BackboneSpec(**json.loads(metadata["backbone"])), part("backbone"))
    network = Network(tree, Config.from_dict(json.loads(metadata["config"])), backbone)
    network.head.load_state_dict(part("head"))
    calibration = Calibration(len(tree.levels), tensors["calibration.prototypes"])
    calibration.load_state_dict(part("calibration"))
    return Model(network, calibration, Memory(**part("experience")))


def _without_paths(config: Config, spec: BackboneSpec) -> Config:
    backbone = spec.architecture if config.backbone.startswith("local") else config.backbone
    return replace(config, data=None, taxonomy=None, backbone=backbone)
