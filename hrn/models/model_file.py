"""`model.safetensors`: tensors and JSON metadata, enough to predict offline on any machine."""

import json
import zlib
from dataclasses import asdict, replace
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from hrn.config import Config
from hrn.errors import HrnError
from hrn.files import replacing
from hrn.models.backbone import BackboneSpec, stored_backbone
from hrn.models.calibration import Calibration
from hrn.models.model import Experience, Model
from hrn.models.network import Network
from hrn.taxonomy import Taxonomy

FORMAT_VERSION = 1


def save_model(model: Model, path: Path) -> None:
    network = model.network
    parts = {
        "backbone": network.backbone.model.state_dict(),
        "head": network.head.state_dict(),
        "calibration": model.calibration.state_dict(),
        "experience": model.experience._asdict(),
    }
    tensors = {
        f"{part}.{name}": tensor.cpu().contiguous()
        for part, named in parts.items()
        for name, tensor in named.items()
    }
    metadata = {
        "format": "hrn",
        "format_version": str(FORMAT_VERSION),
        "tree": json.dumps(model.tree.to_dict()),
        "backbone": json.dumps(asdict(network.backbone.spec)),
        "config": json.dumps(_without_paths(model.config, network.backbone.spec).to_dict()),
        "checksum": _checksum(tensors),
    }
    with replacing(path) as partial:
        partial.write_bytes(save(tensors, metadata))


def load_model(path: Path) -> Model:
    """The model in a file, on the CPU."""
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            _check_format(path, metadata)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if _checksum(tensors) != metadata["checksum"]:
            raise ValueError("its checksum does not match")
        return _assemble(metadata, tensors)
    except (SafetensorError, KeyError, ValueError, TypeError, RuntimeError) as error:
        raise HrnError(
            f"{path} is damaged or is no model file ({error}). Copy it again, or train anew."
        ) from error


def _check_format(path: Path, metadata: dict[str, str]) -> None:
    if metadata.get("format") != "hrn":
        raise HrnError(f"{path} was not written by hrn. Give a run folder or its model file.")
    if (version := int(metadata["format_version"])) > FORMAT_VERSION:
        raise HrnError(
            f"{path} has format version {version}, and this hrn reads up to version "
            f"{FORMAT_VERSION}. Upgrade hrn to open it."
        )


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
    return Model(network, calibration, Experience(**part("experience")))


def _without_paths(config: Config, spec: BackboneSpec) -> Config:
    backbone = spec.architecture if config.backbone.startswith("local") else config.backbone
    return replace(config, data=None, taxonomy=None, backbone=backbone)


def _checksum(tensors: dict[str, Tensor]) -> str:
    """safetensors checks a file's layout, but would not notice changed weights."""
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].numpy().reshape(-1).data, checksum)
    return f"{checksum:08x}"
