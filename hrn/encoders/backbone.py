"""Any timm model, from pixels to a map and from the map to features."""

import hashlib
import inspect
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import timm
import torch
from torch import Tensor, nn

from hrn.config import Config
from hrn.errors import HrnError, unknown
from hrn.images.preprocessing import View

_PATCH_WEIGHT = 0.5
"""How much the mean patch token counts beside the class token."""


@dataclass(frozen=True)
class BackboneSpec:
    """What it takes to build a backbone again and feed it, without a model hub."""

    architecture: str
    arguments: dict[str, Any]
    mean: list[float]
    std: list[float]
    size: int
    resize: int
    """The side that a photo is resized to, before the centre `size` pixels are cut."""
    width: int
    """The length of `Backbone.pool`'s vector."""
    channels: int
    """The depth of the last map."""


class Backbone(nn.Module):
    """A timm model with its preprocessing. Pixels are [B, 3, size, size], in 0 to 255."""

    mean: Tensor
    std: Tensor

    def __init__(self, model: Any, spec: BackboneSpec) -> None:
        super().__init__()
        self.model = model
        self.spec = spec
        self.view = View(spec.size, spec.resize)
        for name, values in (("mean", spec.mean), ("std", spec.std)):
            self.register_buffer(name, 255 * torch.tensor(values).view(3, 1, 1), persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        """The last map: [B, F, H, W] from a convolutional model, [B, T, F] from a ViT."""
        normalised = (pixels - self.mean) / self.std
        return self.model.forward_features(normalised)

    def pool(self, feature_map: Tensor) -> Tensor:
        """[B, width] the model's own pooling; beside a class token, the mean patch token too."""
        return _pool(self.model, feature_map)

    def as_image(self, feature_map: Tensor) -> Tensor:
        """[B, F, H, W] from a map in any of timm's layouts."""
        if feature_map.ndim == 3:
            side = math.isqrt(feature_map.shape[1] - getattr(self.model, "num_prefix_tokens", 0))
            return feature_map[:, -side * side :].unflatten(1, (side, side)).permute(0, 3, 1, 2)
        channels_last = getattr(self.model, "output_fmt", None) == "NHWC"
        return feature_map.permute(0, 3, 1, 2) if channels_last else feature_map

    def to_device(self, device: torch.device) -> Self:
        """Move to `device`, in the form that is fastest there."""
        if device.type == "cpu":
            # On a CPU, plain products in bf16 take half the time of torch's fused attention.
            for module in self.modules():
                if hasattr(module, "fused_attn"):
                    module.fused_attn = False  # type: ignore[assignment]
        return self.to(device)

    def digest(self) -> str:
        """A name for these weights and this preprocessing, from a sample of every tensor."""
        digest = hashlib.blake2b(repr(self.spec).encode(), digest_size=8)
        tensors = self.model.state_dict().values()
        samples = torch.cat([tensor.flatten()[:64].float() for tensor in tensors])
        digest.update(samples.cpu().numpy().tobytes())
        return digest.hexdigest()


def pretrained_backbone(config: Config) -> Backbone:
    """The backbone that `config` names, with its published weights."""
    name, size = config.backbone, config.image_size
    try:
        architecture, arguments = _identify(name)
        arguments |= {"num_classes": 0} | _size_argument(architecture, size)
        regularisation: dict[str, Any] = {"drop_path_rate": config.drop_path or None}
        model: Any = timm.create_model(name, pretrained=True, **arguments, **regularisation)
    except (OSError, RuntimeError, ValueError) as error:
        raise HrnError(
            f"Cannot load the backbone '{name}': {error}\nIts first use needs a connection to "
            "the Hugging Face hub. A folder with its files works too: --backbone local-dir:FOLDER."
        ) from error
    try:
        with torch.no_grad():
            feature_map = model.eval().forward_features(torch.zeros(1, 3, size, size))
            width = _pool(model, feature_map).shape[1]
    except (AssertionError, RuntimeError) as error:
        raise HrnError(f"'{name}' cannot take --image-size {size}: {error}") from error
    data = timm.data.resolve_model_data_config(model)
    mean, std, resize = list(data["mean"]), list(data["std"]), size
    if config.spatial:
        mean, std, resize = [0.5] * 3, [0.5] * 3, round(size * 550 / 448)
    spec = BackboneSpec(architecture, arguments, mean, std, size, resize, width, model.num_features)
    return Backbone(model, spec)


def stored_backbone(spec: BackboneSpec, weights: dict[str, Tensor]) -> Backbone:
    """A backbone from a model file."""
    with torch.device("meta"):  # drawing random weights would take longer than predicting
        model = timm.create_model(spec.architecture, **spec.arguments)
    if any(name not in weights for name, _ in model.named_buffers()):
        model = timm.create_model(spec.architecture, **spec.arguments)
    model.load_state_dict(weights, assign=True)
    return Backbone(model.eval(), spec)


def _pool(model: Any, feature_map: Tensor) -> Tensor:
    pooled = model.forward_head(feature_map, pre_logits=True)
    if getattr(model, "global_pool", None) != "token" or feature_map.ndim != 3:
        return pooled
    patches = feature_map[:, getattr(model, "num_prefix_tokens", 1) :].mean(dim=1)
    return torch.cat([pooled, _PATCH_WEIGHT * patches], dim=1)


def _identify(name: str) -> tuple[str, dict[str, Any]]:
    """A backbone's architecture, and the arguments that its publisher built it with."""
    source, place = timm.models.parse_model_name(name)
    if source == "hf-hub":
        _, architecture, arguments = timm.models.load_model_config_from_hf(place)
        return architecture, arguments
    if source == "local-dir":
        published = json.loads((Path(place) / "config.json").read_bytes())
        return published["architecture"], published.get("model_args", {})
    if not timm.is_model(name):
        raise unknown("backbone", name, timm.list_pretrained())
    return timm.models.get_arch_name(name), {}


def _size_argument(architecture: str, size: int) -> dict[str, int]:
    """`img_size`, for the models that are built for one input size."""
    with torch.device("meta"):
        model = timm.create_model(architecture)
    classes = (kind for kind in type(model).__mro__ if issubclass(kind, nn.Module))
    sized = any("img_size" in inspect.signature(kind).parameters for kind in classes)
    return {"img_size": size} if sized else {}
