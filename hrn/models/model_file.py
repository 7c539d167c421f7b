"""`model.safetensors`: tensors and JSON metadata, enough to predict offline on any machine.

Opening one reads that file alone.
"""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter
from torch import Tensor

from hrn import devices, limits
from hrn.config import Config
from hrn.encoders.backbone import stored_backbone
from hrn.encoders.encoder import Encoder, Views
from hrn.errors import HrnError
from hrn.models.calibration import Calibration
from hrn.models.head import new_head
from hrn.models.model import Exemplars, Model
from hrn.models.tensor_file import TensorFormat
from hrn.taxonomy import Taxonomy

FORMAT = TensorFormat(
    "hrn", 3, "model file", "Give a run folder or its model.safetensors.", sealed_since=3
)

_MOST_TREE_BYTES = 90_000_000
"""safetensors limits a header to 100 MB."""
_RENAMED_IN_3 = {
    "calibration.sharpness": "calibration.inverse_temperature",
    "calibration.sibling_sharpness": "calibration.sibling_scale",
    "experience.trial_scores": "calibration.held_out_scores",
    "experience.trial_right": "calibration.held_out_right",
    "experience.exemplars": "exemplars.features",
    "experience.exemplar_nodes": "exemplars.nodes",
}


def save_model(model: Model, path: Path) -> None:
    encoder = model.encoder
    origins = [backbone.origin or backbone for backbone in encoder.backbones]
    parts = {f"backbone.{at}": origin.model.state_dict() for at, origin in enumerate(origins)}
    parts |= {
        "head": model.head.state_dict(),
        "calibration": model.calibration.state_dict(),
        "exemplars": model.exemplars._asdict(),
    }
    tensors = {
        f"{part}.{name}": tensor for part, named in parts.items() for name, tensor in named.items()
    }
    described = {
        "backbones": [asdict(origin.spec) for origin in origins],
        "sizes": [backbone.view.size for backbone in encoder.backbones],
        "views": asdict(encoder.views),
        "scales": list(encoder.scales),
    }
    metadata = {"tree": model.tree.to_dict(), "encoder": described, "config": _without_paths(model)}
    FORMAT.write(path, tensors, {name: _as_json(value) for name, value in metadata.items()})


def load_model(path: Path) -> Model:
    """The model in a file, on the CPU."""
    with FORMAT.reading(path) as (tensors, metadata), devices.seeded(0):
        if (version := int(metadata["format_version"])) < 2:  # which had one temperature
            tensors["calibration.sibling_sharpness"] = torch.tensor(1.0)
        if version < 3:
            tensors, metadata = _from_format_2(tensors, metadata)
        return _assemble(tensors, metadata)


def require_storable(tree: Taxonomy) -> None:
    """Refuse, before any training, a tree whose names would not fit in the file's header."""
    if len(_as_json(_as_json(tree.to_dict())).encode()) > _MOST_TREE_BYTES:
        raise HrnError(
            f"The nodes' paths take over {_MOST_TREE_BYTES // 10**6} MB, which is more than a "
            "model file holds. Shorten the names, or use fewer levels."
        )


def _from_format_2(
    tensors: dict[str, Tensor], metadata: dict[str, str]
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """It had one backbone, which saw each photo once."""
    names = {name: f"backbone.0{name[8:]}" for name in tensors if name.startswith("backbone.")}
    names |= _RENAMED_IN_3
    spec = json.loads(metadata["backbone"])
    encoder = {"backbones": [spec], "sizes": [spec["size"]], "views": {}, "scales": []}
    renamed = {names.get(name, name): tensor for name, tensor in tensors.items()}
    return renamed, metadata | {"encoder": json.dumps(encoder)}


def _assemble(tensors: dict[str, Tensor], metadata: dict[str, str]) -> Model:
    def part(prefix: str) -> dict[str, Tensor]:
        named = ((name.partition(f"{prefix}."), tensor) for name, tensor in tensors.items())
        return {rest: tensor for (before, _, rest), tensor in named if not before}

    nodes, described, settings = (json.loads(metadata[n]) for n in ("tree", "encoder", "config"))
    limits.enforce("nodes", len(nodes["paths"]), "The model")
    limits.enforce("levels", len(nodes["levels"]), "The model")
    tree, config = Taxonomy(**nodes), Config.from_dict(settings)
    views, specs = TypeAdapter(Views).validate_python(described["views"]), described["backbones"]
    sizes = [*described["sizes"], *[views.glance] * views.second_look]
    if not all(0 < size <= max(spec["size"] for spec in specs) for size in sizes):
        raise ValueError("a backbone is enlarged")
    backbones = [
        stored_backbone(spec, part(f"backbone.{at}")).resized(sizes[at])
        for at, spec in enumerate(specs)
    ]
    encoder = Encoder(
        backbones, views, TypeAdapter(list[float]).validate_python(described["scales"])
    )
    encoder, head = new_head(tree, encoder, config)
    head.load_state_dict(part("head"))
    calibration = Calibration.from_state(part("calibration"))
    return Model(tree, config, encoder, head, calibration, Exemplars(**part("exemplars")))


def _without_paths(model: Model) -> dict[str, Any]:
    names = zip(model.config.backbone.split("+"), model.encoder.backbones, strict=False)
    backbone = "+".join(one.spec.architecture if n.startswith("local") else n for n, one in names)
    return replace(model.config, data=None, taxonomy=None, boxes=None, backbone=backbone).to_dict()


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
