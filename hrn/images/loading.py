"""Decoding photos in threads, a little ahead of the network that reads them."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from hrn.images.photo import Photo
from hrn.images.preprocessing import View

T = TypeVar("T")
R = TypeVar("R")

_MOST_THREADS = 16


def mapped_ahead[T, R](
    function: Callable[[T], R], items: Iterable[T], ahead: int, threads: int | None = None
) -> Iterator[R]:
    """`map` in threads, in order, holding at most `ahead` results. Pillow releases the GIL."""
    pool = ThreadPoolExecutor(threads or min(_MOST_THREADS, os.cpu_count() or 1))
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def batched[T](items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch


def as_pixels(pictures: list[np.ndarray], device: torch.device) -> Tensor:
    """[B, 3, H, W] uint8 on the device, channels-last in memory, from [H, W, 3] arrays."""
    shape = (len(pictures), *pictures[0].shape)
    batch = torch.empty(shape, dtype=torch.uint8, pin_memory=device.type == "cuda")
    np.stack(pictures, out=batch.numpy())
    return batch.to(device, non_blocking=device.type == "cuda").permute(0, 3, 1, 2)


def pixel_batches(
    photos: Iterable[Photo], view: View, size: int, device: torch.device
) -> Iterator[Tensor]:
    """The photos as batches of pixels."""
    for pictures in batched(mapped_ahead(view, photos, 2 * size), size):
        yield as_pixels(pictures, device)
