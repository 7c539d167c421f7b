"""What a device can do, so that precision and graph capture follow from it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from hrn.errors import HrnError

_GIB = 2**30


def pick_device(name: str | None = None) -> torch.device:
    """The device that the user named, or else a GPU if there is one."""
    mps = torch.backends.mps.is_available()
    name = name or ("cuda" if torch.cuda.is_available() else "mps" if mps else "cpu")
    kind, _, number = name.partition(":")
    if kind not in ("cpu", "cuda", "mps") or (number and not number.isdecimal()):
        raise HrnError(f"Unknown device '{name}'. Choose from: cpu, cuda, cuda:N, mps.")
    if kind == "cpu" or (kind == "mps" and mps):
        return torch.device(kind)
    index = int(number or os.environ.get("LOCAL_RANK", "0"))
    if kind == "mps" or index >= torch.cuda.device_count():
        raise HrnError(f"torch finds no GPU for --device {name}. Use --device cpu.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def fast_dtype(device: torch.device) -> torch.dtype:
    """The type for a backbone's products: half precision only where the hardware has it."""
    if os.environ.get("HRN_PRECISION") == "fp32":
        return torch.float32
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float16
    if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported():
        return torch.bfloat16
    return torch.float32


def autocast(device: torch.device) -> torch.autocast:
    dtype = fast_dtype(device)
    # A graph capture cannot hold on to the cache of cast weights.
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False)


@contextmanager
def rough_products(device: torch.device) -> Iterator[None]:
    """Let a processor with bf16 use it inside products of float32 matrices."""
    matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = matmul.fp32_precision
    if device.type == "cpu" and fast_dtype(device) == torch.bfloat16:
        matmul.fp32_precision = "bf16"
    try:
        yield
    finally:
        matmul.fp32_precision = before


def can_capture(device: torch.device) -> bool:
    """Whether a step can be a CUDA graph. Under fp16 the loss scaler stands in the way."""
    return device.type == "cuda" and fast_dtype(device) != torch.float16


def can_finetune(device: torch.device) -> bool:
    """Whether the finetune recipe's defaults fit in the device's free memory."""
    return device.type == "cuda" and torch.cuda.mem_get_info(device)[0] >= 20 * _GIB


def room_for_photos(device: torch.device) -> int:
    """The bytes of decoded photos that may stay on the device."""
    return torch.cuda.mem_get_info(device)[0] // 4 if device.type == "cuda" else _GIB


@contextmanager
def explaining_memory() -> Iterator[None]:
    """Turn running out of GPU memory into advice."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise HrnError(
            "The GPU ran out of memory. Lower --batch-size or --image-size, "
            "or use --recipe frozen or --device cpu."
        ) from error
