"""Working as one of several processes under torchrun.

Alone, each function does nothing, and torch is not imported.
"""

import atexit
import os
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch
    from torch import Tensor


def join(device: "torch.device | None" = None) -> None:
    """Meet the other processes, if torchrun started any."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not _joined():
        import torch.distributed as dist

        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if device and device.type == "cuda" else "gloo"
        )
        atexit.register(dist.destroy_process_group)


def _joined() -> Any:
    """`torch.distributed`, if this process is one of a group."""
    dist = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_available() and dist.is_initialized() else None


def rank() -> int:
    return dist.get_rank() if (dist := _joined()) else 0


def world_size() -> int:
    return dist.get_world_size() if (dist := _joined()) else 1


def share(count: int, of_rank: int | None = None) -> slice:
    """One process's part of `count` items. The parts are in rank order and cover each item once."""
    position = rank() if of_rank is None else of_rank
    return slice(count * position // world_size(), count * (position + 1) // world_size())


def from_first[T](value: T) -> T:
    """The first process's `value`, in every process."""
    box: list[Any] = [value]
    if world_size() > 1:
        _joined().broadcast_object_list(box, device="cpu")
    return box[0]


def from_each[T](value: T) -> list[T]:
    """Every process's `value`, in rank order, in every process."""
    values = [value] * world_size()
    if world_size() > 1:
        _joined().all_gather_object(values, value)
    return values


def adopt_first(tensors: Iterable["Tensor"]) -> None:
    """Overwrite `tensors` with the first process's."""
    for tensor in tensors if world_size() > 1 else ():
        _joined().broadcast(tensor, 0)


def fill_shares(rows: "Tensor") -> None:
    """Complete `rows` in place, where each process has written only its own `share`."""
    if world_size() > 1:
        for other in range(world_size()):
            _joined().broadcast(rows[share(len(rows), other)], other)


def whole_batch(own: "Tensor", count: int) -> "Tensor":
    """All `count` rows of a batch, from each process's `share`; gradients flow to its own.

    Every process then computes the same loss on the whole batch, so a mean over leaf-labelled
    photos is right however they fall. DDP averages gradients where these shares must add up,
    hence the factor on the way back.
    """
    if world_size() == 1:
        return own
    rows = own.new_empty(count, *own.shape[1:])
    rows[share(count)] = own.detach()
    fill_shares(rows)
    rows[share(count)] += world_size() * (own - own.detach())
    return rows
