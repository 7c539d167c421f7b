"""What a device can do, so that precision and graph capture follow from it."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from hrn.errors import HrnError
from hrn.progress import log

CPU = torch.device("cpu")

_GIB = 2**30


def pick_device(name: str | None = None) -> torch.device:
    """The device that the user named, or else a GPU if there is one."""
    mps = torch.backends.mps.is_available()
    if name is None and torch.cuda.is_available() and (reason := _lacks_kernels(0)):
        log.warning(f"{reason} The CPU is used instead.")
        name = "cpu"
    name = name or ("cuda" if torch.cuda.is_available() else "mps" if mps else "cpu")
    kind, _, number = name.partition(":")
    if kind not in ("cpu", "cuda", "mps") or (number and not number.isdecimal()):
        raise HrnError(f"Unknown device '{name}'. Choose from: cpu, cuda, cuda:N, mps.")
    if kind == "cpu" or (kind == "mps" and mps):
        return torch.device(kind)
    index = int(number or os.environ.get("LOCAL_RANK", "0"))
    if kind == "mps" or index >= torch.cuda.device_count():
        raise HrnError(f"torch finds no GPU for --device {name}. Use --device cpu.")
    if reason := _lacks_kernels(index):
        raise HrnError(f"{reason} Or use --device cpu.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _lacks_kernels(index: int) -> str | None:
    """Why the installed torch cannot run on a GPU, if it cannot.

    Machine code (`sm_80`) runs on later GPUs of its generation, and PTX (`compute_90`) on all.
    """
    major, minor = torch.cuda.get_device_capability(index)
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if not built or any(
        (int(high), int(low)) <= (major, minor) and (kind == "compute" or int(high) == major)
        for kind, high, low in built
    ):
        return None
    return (
        f"This build of torch has no kernels for the {torch.cuda.get_device_name(index)} (compute "
        f"capability {major}.{minor}). To use it, install a build for it from pytorch.org."
    )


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


@contextmanager
def autotuned() -> Iterator[None]:
    """Let cuDNN time its kernels, which repays itself where shapes never change."""
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


def can_capture(device: torch.device) -> bool:
    """Whether a step can be a CUDA graph. Under fp16 the loss scaler stands in the way."""
    return device.type == "cuda" and fast_dtype(device) != torch.float16


def can_finetune(device: torch.device) -> bool:
    """Whether the finetune recipe's defaults fit in the device's free memory."""
    return device.type == "cuda" and torch.cuda.mem_get_info(device)[0] >= 20 * _GIB


def as_pixels(pictures: Sequence[np.ndarray], device: torch.device) -> torch.Tensor:
    """[B, 3, H, W] uint8 on the device, channels-last in memory, from [H, W, 3] arrays."""
    shape = (len(pictures), *pictures[0].shape)
    batch = torch.empty(shape, dtype=torch.uint8, pin_memory=device.type == "cuda")
    np.stack(pictures, out=batch.numpy())
    return batch.to(device, non_blocking=device.type == "cuda").permute(0, 3, 1, 2)


@contextmanager
def seeded(seed: int, device: torch.device = CPU) -> Iterator[None]:
    """Seed the CPU's and the device's random numbers, and restore the caller's afterwards."""
    others = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(others, device_type=device.type if others else "cuda"):
        torch.default_generator.manual_seed(seed)
        if others:
            torch.get_device_module(device).manual_seed(seed)
        yield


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
