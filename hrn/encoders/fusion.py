"""A copy of a ViT that only runs forwards, in half the time on an x86 processor.

Its weights are cast once and laid out for oneDNN, GELU runs inside the product before it, and
LayerScale is folded into the weights.
"""

import platform
from copy import deepcopy
from typing import Any

import torch
from timm.layers import Mlp
from torch import Tensor, nn

_USUAL_ROWS = 1024
"""The tokens in a batch, for which oneDNN chooses a layout. Any number works."""


class PackedLinear(nn.Module):
    """`linear`, then GELU in this approximation (`none` or `tanh`) if one is named."""

    def __init__(self, linear: nn.Linear, gelu: str | None = None) -> None:
        super().__init__()
        self._weight = torch.ops.mkldnn._reorder_linear_weight(linear.weight, _USUAL_ROWS)
        self._bias = None if linear.bias is None else linear.bias.data
        self._then: tuple[str, list, str] = ("gelu", [], gelu) if gelu else ("none", [], "")

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(inputs, self._weight, self._bias, *self._then)


@torch.no_grad()
def fused(model: Any, dtype: torch.dtype) -> Any:
    """A timm `VisionTransformer` in `dtype`, for the device that it is on."""
    packs = (
        next(model.parameters()).is_cpu
        and torch.backends.mkldnn.is_available()
        and platform.machine().lower() in ("x86_64", "amd64")
    )
    copy = deepcopy(model, {id(model.blocks): nn.Sequential()}).to(dtype)
    for original in model.blocks:  # one at a time, to need no memory for a whole second copy
        block = deepcopy(original)
        _fold(block, "ls1", block.attn.proj)
        if type(block.mlp) is Mlp:
            _fold(block, "ls2", block.mlp.fc2)
        copy.blocks.append(block.to(dtype))
        if packs:
            _pack(block, dtype)
    return copy.eval()


def _fold(block: nn.Module, layer_scale: str, linear: Any) -> None:
    if (gamma := getattr(getattr(block, layer_scale), "gamma", None)) is not None:
        linear.weight *= gamma[:, None]
        if linear.bias is not None:
            linear.bias *= gamma
        setattr(block, layer_scale, nn.Identity())


def _pack(block: Any, dtype: torch.dtype) -> None:
    attention, mlp = block.attn, block.mlp
    attention.qkv, attention.proj = PackedLinear(attention.qkv), PackedLinear(attention.proj)
    # In bf16, plain products are faster than torch's fused attention.
    attention.fused_attn = dtype == torch.float32
    if type(block.mlp) is Mlp:
        gelu = {"GELU": "none", "GELUTanh": "tanh"}.get(type(mlp.act).__name__)
        gelu = getattr(mlp.act, "approximate", gelu)
        mlp.fc1, mlp.fc2 = PackedLinear(mlp.fc1, gelu), PackedLinear(mlp.fc2)
        mlp.act = nn.Identity() if gelu else mlp.act
