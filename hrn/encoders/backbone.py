"""Any timm model, or the image tower of an open_clip model, from pixels to features."""

import hashlib
import inspect
import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cache
from threading import Lock, RLock
from typing import Annotated, Any, Self

import numpy as np
import timm
import torch
from huggingface_hub import try_to_load_from_cache
from pydantic import Field, TypeAdapter
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from hrn import devices
from hrn.encoders import clip
from hrn.encoders.encoder import Extraction, Schedule
from hrn.encoders.fusion import fused
from hrn.errors import HrnError, unknown
from hrn.images.loading import DECODING_THREADS
from hrn.images.preprocessing import View

_PATCH_WEIGHT = 0.5
"""How much the mean patch token counts beside the class token."""
_GPU_BATCH = 64
_CPU_PIXELS = 400_000
"""A core's batch: small enough for its cache, and large enough to repay reading the weights."""
_MOST_CPU_WORKERS = 8
_gpu = Lock()
_deriving = RLock()

_Size = Annotated[int, Field(ge=1, le=4096)]
_Colour = Annotated[list[float], Field(min_length=3, max_length=3)]


@dataclass(frozen=True)
class BackboneSpec:
    """What it takes to build a backbone again and feed it, without a model hub."""

    architecture: str
    arguments: dict[str, Any]
    mean: _Colour
    std: _Colour
    size: _Size
    resize: _Size
    """The side that a photo is resized to, before the centre `size` pixels are cut."""
    width: Annotated[int, Field(ge=1, le=2**14)]
    """The length of `Backbone.pool`'s vector."""
    channels: Annotated[int, Field(ge=1, le=2**13)]
    """The depth of the last map."""


class Backbone(nn.Module):
    """A timm model with its normalisation. Pixels are [B, 3, size, size], in 0 to 255."""

    mean: Tensor
    std: Tensor
    _threads_per_worker = 1

    def __init__(self, model: Any, spec: BackboneSpec, origin: "Backbone | None" = None) -> None:
        super().__init__()
        self.model = model
        self.origin = origin
        """The backbone that this one was `resized` from, until it is trained."""
        self.spec = spec
        self.view = View(spec.size, spec.resize)
        self.width = spec.width
        self._derived: dict[object, Any] = {}
        for name, values in (("mean", spec.mean), ("std", spec.std)):
            self.register_buffer(name, 255 * torch.tensor(values).view(3, 1, 1), persistent=False)
        self.eval()

    @property
    def device(self) -> torch.device:
        return self.mean.device

    def to_device(self, device: torch.device) -> Self:
        """Move to `device`, in the form that is fastest there."""
        self._derived = {}
        if self.origin:
            self.origin.to_device(device)
        if device.type == "cpu" and devices.fast_dtype(device) == torch.bfloat16:
            # On a CPU, plain products in bf16 take half the time of torch's fused attention.
            for module in self.modules():
                if hasattr(module, "fused_attn"):
                    module.fused_attn = False  # type: ignore[assignment]
        return self.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, pixels: Tensor) -> Tensor:
        """The last map: [B, F, H, W] from a convolutional model, [B, T, F] from a ViT."""
        return self.model.forward_features(self._normalised(pixels))

    def pool(self, feature_map: Tensor) -> Tensor:
        """[B, width] the model's own pooling; beside a class token, the mean patch token too."""
        return _pool(self.model, feature_map)

    def embed(self, pixels: Tensor) -> Tensor:
        """[B, width] float32 features, computed in the device's fast precision."""
        with devices.autocast(pixels.device):
            return self.pool(self(pixels)).float()

    @property
    def attends(self) -> bool:
        """Whether this is a plain ViT, whose class token's attention shows the subject."""
        return self._is_vit and self.model.has_class_token

    def attend(self, pixels: Tensor) -> tuple[Tensor, Tensor | None]:
        """Features [B, width] and the last block's attention [B, H, W], for a model that `attends`.

        It cannot check that itself, as torch's exporter replaces the modules with proxies.
        """
        return _attended(self.model, self._normalised(pixels))

    def resized(self, size: int) -> "Backbone":
        """The same ViT for pictures of another size. The two share their blocks.

        Position embeddings are resampled only once, so a size gives the same features by any route.
        """

        def build() -> Backbone:
            model = deepcopy(self.model, {id(self.model.blocks): self.model.blocks})
            model.set_input_size((size, size))
            arguments = self.spec.arguments | {"img_size": size}
            spec = replace(self.spec, arguments=arguments, size=size, resize=size)
            return Backbone(model, spec, self).to(self.device)

        if size == self.view.size:
            return self
        return self.origin.resized(size) if self.origin else self._derive(size, build)

    @torch.no_grad()
    def extract(self, pictures: Sequence[np.ndarray]) -> Extraction:
        on_cpu, dtype = self.device.type == "cpu", devices.fast_dtype(self.device)
        if on_cpu:
            torch.set_num_threads(self._threads_per_worker)
        pixels = devices.as_pixels(pictures, self.device)
        alone: AbstractContextManager = nullcontext() if on_cpu else _gpu
        with alone:
            if self._is_vit and dtype != torch.float16:  # which overflows without autocast
                model = self._derive(dtype, lambda: fused(self.model, dtype))
                features, attention = _attended(model, self._normalised(pixels).to(dtype))
            else:
                with devices.autocast(self.device):
                    features, attention = (
                        self.attend(pixels) if self.attends else (self.pool(self(pixels)), None)
                    )
        return Extraction(
            features.float().cpu().numpy(), None if attention is None else attention.cpu().numpy()
        )

    @contextmanager
    def scheduled(self) -> Iterator[Schedule]:
        """A core that takes a few photos from file to features on its own keeps them in its cache
        and waits for no other, which beats splitting each product among the cores."""
        if self.device.type != "cpu":
            yield Schedule(_GPU_BATCH, DECODING_THREADS)
            return
        threads = torch.get_num_threads()
        workers = min(threads, _MOST_CPU_WORKERS)
        Backbone._threads_per_worker = threads // workers
        try:
            yield Schedule(min(_GPU_BATCH, max(2, _CPU_PIXELS // self.view.size**2)), workers)
        finally:
            torch.set_num_threads(threads)

    def as_image(self, feature_map: Tensor) -> Tensor:
        """[B, F, H, W] from a map in any of timm's layouts."""
        if feature_map.ndim == 3:
            side = math.isqrt(feature_map.shape[1] - getattr(self.model, "num_prefix_tokens", 0))
            return feature_map[:, -side * side :].unflatten(1, (side, side)).permute(0, 3, 1, 2)
        channels_last = getattr(self.model, "output_fmt", None) == "NHWC"
        return feature_map.permute(0, 3, 1, 2) if channels_last else feature_map

    @property
    def key(self) -> bytes:
        """A digest of the spec, all the weights and the precision."""

        def digest() -> bytes:
            whole = hashlib.sha256(repr(self.spec).encode())
            for tensor in self.weights():
                whole.update(tensor.cpu().contiguous().numpy().reshape(-1).data)
            return whole.digest()

        if self.origin:
            return self.origin.key + b"%d" % self.view.size
        return self._derive("digest", digest) + str(devices.fast_dtype(self.device)).encode()

    def weights(self) -> list[Tensor]:
        """All the tensors on which the features depend."""
        return list(self.model.state_dict().values())

    def train(self, mode: bool = True) -> Self:
        if mode:  # the weights are about to change
            self._derived, self.origin = {}, None
        return super().train(mode)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_derived": {}}

    @property
    def _is_vit(self) -> bool:
        """Whether timm's plain blocks and this class's pooling give the features."""
        return (
            type(self) is Backbone
            and type(self.model) is timm.models.VisionTransformer
            and all(type(block) is Block for block in self.model.blocks)
        )

    def _normalised(self, pixels: Tensor) -> Tensor:
        return (pixels - self.mean) / self.std

    def _derive[T](self, name: object, build: Callable[[], T]) -> T:
        """Something that is built once from the weights as they are now."""
        with _deriving:
            if name not in self._derived:
                self._derived[name] = build()
            return self._derived[name]


def pretrained_backbone(name: str, size: int, drop_path: float = 0.0) -> Backbone:
    """The backbone with this name, with its published weights, for pictures of `size` pixels."""
    with _loading(name), devices.seeded(0):
        architecture, arguments = _identify(name)
        arguments |= {"num_classes": 0} | _size_argument(architecture, size)
        regularised: dict[str, Any] = arguments | (
            {"drop_path_rate": drop_path} if drop_path else {}
        )
        if clip.is_clip(name):
            model, data = clip.image_tower(name, architecture, regularised)
        else:
            model = timm.create_model(name, pretrained=True, **_downloaded(name), **regularised)
            data = timm.data.resolve_model_data_config(model)
    try:
        with torch.no_grad():
            feature_map = model.eval().forward_features(torch.zeros(1, 3, size, size))
            if not isinstance(feature_map, Tensor) or feature_map.shape[1:-1] in [(1,), (2,)]:
                raise HrnError(
                    f"'{name}' gives no single feature map, which heat maps need. Choose another "
                    "--backbone."
                )
            width = _pool(model, feature_map).shape[1]
    except (AssertionError, RuntimeError) as error:
        raise HrnError(f"'{name}' cannot take --image-size {size}: {error}") from error
    mean, std = list(data["mean"]), list(data["std"])
    spec = BackboneSpec(architecture, arguments, mean, std, size, size, width, model.num_features)
    return Backbone(model, spec)


def _downloaded(name: str) -> dict[str, Any]:
    """The argument that has timm read weights which are at hand, without asking the hub again."""
    published = timm.get_pretrained_cfg(name) if timm.is_model(name) else None
    if published and published.hf_hub_id and not published.hf_hub_filename:
        file = try_to_load_from_cache(published.hf_hub_id, "model.safetensors")
        if isinstance(file, str):
            return {"pretrained_cfg_overlay": {"file": file, "custom_load": False}}
    return {}


def usable_size(name: str, wanted: int) -> int:
    """`wanted` if the backbone takes pictures of that size, and else the size it was built for."""
    with _loading(name):
        architecture, arguments = _identify(name)
        if _takes(architecture, json.dumps(arguments), wanted):
            return wanted
        published: Any = timm.get_pretrained_cfg(architecture)
        return clip.image_size(name) if clip.is_clip(name) else published.input_size[-1]


@cache  # a sweep asks for each of its cells
def _takes(architecture: str, arguments: str, size: int) -> bool:
    try:
        with torch.device("meta"):
            sized: dict[str, Any] = json.loads(arguments) | _size_argument(architecture, size)
            model: Any = timm.create_model(architecture, **sized).eval()
            model(torch.zeros(1, 3, size, size))
    except (AssertionError, RuntimeError):
        return False
    return True


def stored_backbone(described: dict[str, Any], weights: dict[str, Tensor]) -> Backbone:
    """A backbone from a model file. Its description is checked before anything is built."""
    spec = TypeAdapter(BackboneSpec).validate_python(described)
    if spec.architecture not in timm.list_models():
        raise ValueError(f"timm has no architecture '{spec.architecture[:80]}'")
    for name, value in spec.arguments.items():
        _check_argument(name, value, spec.size, len(weights))
    with torch.device("meta"):  # drawing random weights would take longer than predicting
        model = timm.create_model(spec.architecture, **spec.arguments)
    unstored = any(name not in weights for name, _ in model.named_buffers())
    model.load_state_dict(weights, assign=True)
    if spec.channels != model.num_features:
        raise ValueError("its backbone has another width than it says")
    if unstored:  # now that the weights have vouched for its size
        model = timm.create_model(spec.architecture, **spec.arguments)
        model.load_state_dict(weights, assign=True)
    return Backbone(model, spec)


def _check_argument(name: str, value: Any, size: int, tensors: int) -> None:
    """Refuse what would make timm read a file or an address, or build more than the file holds."""
    if isinstance(value, dict):
        for inner, part in value.items():
            _check_argument(inner, part, size, tensors)
    elif isinstance(value, list) and len(value) <= tensors:
        for part in value:
            _check_argument(name, part, size, tensors)
    elif isinstance(value, int | float):
        counts_layers = any(word in name for word in ("depth", "layer", "block", "repeat"))
        if abs(value) > (size if name == "img_size" else tensors if counts_layers else 2**16):
            raise ValueError(f"its backbone's {name[:80]} is too large")
    elif value is not None and not (
        (isinstance(value, str) and value.replace("-", "").replace("_", "").isalnum())
        or value == ""
    ):
        raise ValueError(f"its backbone's {name[:80]} is no plain value")
    if any(word in name for word in ("pretrained", "checkpoint_path", "cache", "device")):
        raise ValueError(f"its backbone has the argument '{name[:80]}'")


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except TypeError as error:
        raise HrnError(
            f"Cannot build the backbone '{name}' with these settings: {error}"
        ) from error
    except (OSError, RuntimeError, ValueError) as error:
        raise HrnError(
            f"Cannot load the backbone '{name}': {error}\nIts first use needs a connection to "
            "the Hugging Face hub. A folder with its files works too: --backbone local-dir:FOLDER."
        ) from error


def _pool(model: Any, feature_map: Tensor) -> Tensor:
    pooled = model.forward_head(feature_map, pre_logits=True)
    if getattr(model, "global_pool", None) != "token" or feature_map.ndim != 3:
        return pooled
    patches = feature_map[:, getattr(model, "num_prefix_tokens", 1) :].mean(dim=1)
    return torch.cat([pooled, _PATCH_WEIGHT * patches], dim=1)


def _attended(vit: Any, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
    """A ViT's features, and its class token's attention [B, H, W] in the last block, if any."""
    if not vit.has_class_token:
        return _pool(vit, vit.forward_features(inputs)), None
    tokens = vit.norm_pre(vit._pos_embed(vit.patch_embed(inputs)))
    *blocks, last = vit.blocks
    for block in blocks:
        tokens = block(tokens)
    layer = last.attn
    queries, keys, _ = (
        layer.qkv(last.norm1(tokens)).unflatten(2, (3, layer.num_heads, -1)).unbind(2)
    )
    products = layer.q_norm(queries[:, :1]) * layer.k_norm(keys[:, vit.num_prefix_tokens :])
    attention = (layer.scale * products.sum(dim=3, dtype=torch.float32)).softmax(dim=1).mean(dim=2)
    return _pool(vit, vit.norm(last(tokens))), attention.unflatten(1, vit.patch_embed.grid_size)


def _identify(name: str) -> tuple[str, dict[str, Any]]:
    """A backbone's architecture, and the arguments that its publisher built it with."""
    if clip.is_clip(name):
        return clip.architecture(name)
    if timm.models.parse_model_name(name)[0] is None:
        if not timm.is_model(name):
            raise unknown("backbone", name, timm.list_pretrained())
        return timm.models.get_arch_name(name), {}
    published = json.loads(clip.published_file(name, "config.json").read_bytes())
    if "architecture" not in published:
        raise HrnError(
            f"The config.json of '{name}' names no timm architecture; it may be for the "
            "transformers library. Use timm's copy of the model."
        )
    return published["architecture"], published.get("model_args", {})


@cache
def _size_argument(architecture: str, size: int) -> dict[str, int]:
    """`img_size`, for the models that are built for one input size."""
    with torch.device("meta"):
        model = timm.create_model(architecture)
    classes = (kind for kind in type(model).__mro__ if issubclass(kind, nn.Module))
    sized = any("img_size" in inspect.signature(kind).parameters for kind in classes)
    return {"img_size": size} if sized else {}
