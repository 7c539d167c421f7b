"""Working as one of several processes under torchrun. Alone, each function does nothing."""

import atexit
import os
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


def join(device: torch.device) -> None:
    """Meet the other processes, if torchrun started any."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
        atexit.register(dist.destroy_process_group)


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def share(count: int, of_rank: int | None = None) -> slice:
    """One process's part of `count` items. The parts are in rank order and cover each item once."""
    position = rank() if of_rank is None else of_rank
    return slice(count * position // world_size(), count * (position + 1) // world_size())


def from_first[T](value: T) -> T:
    """The first process's `value`, in every process."""
    box: list[Any] = [value]
    if world_size() > 1:
        dist.broadcast_object_list(box, device=torch.device("cpu"))
    return box[0]


def adopt_first(tensors: Iterable[Tensor]) -> None:
    """Overwrite `tensors` with the first process's."""
    for tensor in tensors if world_size() > 1 else ():
        dist.broadcast(tensor, 0)


def fill_shares(rows: Tensor) -> None:
    """Complete `rows` in place, where each process has written only its own `share`."""
    if world_size() > 1:
        for other in range(world_size()):
            dist.broadcast(rows[share(len(rows), other)], other)


def whole_batch(own: Tensor, count: int) -> Tensor:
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
