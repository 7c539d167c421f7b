"""The features of a whole collection, as one tensor that every process holds."""

import tempfile
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from hrn import distributed, progress
from hrn.encoders.encoder import Encoder
from hrn.errors import HrnError
from hrn.images.photo import Photo

_MOST_BYTES_IN_MEMORY = 2**28


def embed(encoder: Encoder, photos: Sequence[Photo], task: str = "Embedding") -> Tensor:
    """[P, F] float16 features on the CPU, memory-mapped when they are many.

    Under torchrun each process embeds its share, and all receive the whole.
    """
    features = _allocate(len(photos), encoder.width)
    own = distributed.share(len(photos))
    results = progress.track(encoder.stream(photos[own]), task, own.stop - own.start)
    for row, result in enumerate(results, own.start):
        if isinstance(result, HrnError):
            raise result
        features[row] = result.features
    distributed.fill_shares(whole := torch.from_numpy(features))
    return whole


def _allocate(count: int, width: int) -> np.ndarray:
    if 2 * count * width <= _MOST_BYTES_IN_MEMORY:
        return np.empty((count, width), np.float16)
    with tempfile.TemporaryFile() as file:
        # Writing to a sparse map on a full disk would kill the process, so claim the space now.
        file.writelines(bytes(2 * width) for _ in range(count))
        file.flush()
        return np.memmap(file, np.float16, mode="r+", shape=(count, width))
