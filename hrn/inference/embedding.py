"""From photos to their features, each computed once."""

import tempfile
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from hrn import devices, distributed, progress
from hrn.data.photos.loading import batched
from hrn.data.photos.photo import Photo
from hrn.errors import HrnError
from hrn.inference.embedder import features_of
from hrn.inference.feature_cache import FeatureCache
from hrn.models.network import Network

_SHARD = 256
_MOST_BYTES_IN_MEMORY = 2**28


def embed(network: Network, photos: list[Photo], cached: bool) -> Tensor:
    """[P, F] float16 features on the CPU, memory-mapped when they are many.

    `cached` is for a backbone with its published weights, whose features other runs can use.
    Under torchrun each process embeds its share, and all receive the whole.
    """
    features = _allocate(len(photos), network.feature_width)
    own = distributed.share(len(photos))
    if cached:
        _embed_cached(network, photos[own], features[own])
    else:
        for rows, block in _embed_rows(network, photos, np.arange(len(photos))[own]):
            features[rows] = block
    distributed.fill_shares(whole := torch.from_numpy(features))
    return whole


def _embed_cached(network: Network, photos: list[Photo], features: np.ndarray) -> None:
    backbone, dtype = network.backbone, devices.fast_dtype(network.device)
    precision = f"{network.device.type}-{str(dtype).removeprefix('torch.')}"
    name = f"{backbone.spec.architecture}-{backbone.spec.size}-{precision}-{backbone.digest()}"
    cache = FeatureCache(name, features.shape[1])
    keys = [photo.fingerprint() for photo in photos]
    last_row = {key: row for row, key in enumerate(keys)}
    for rows, block in _embed_rows(network, photos, cache.fill(keys, features)):
        features[rows] = block
        cache.add([keys[row] for row in rows], block)
    for row, key in enumerate(keys):
        if last_row[key] != row:
            features[row] = features[last_row[key]]


def _embed_rows(
    network: Network, photos: list[Photo], rows: np.ndarray
) -> Iterator[tuple[list[int], np.ndarray]]:
    """Blocks of `rows`, each with its features."""
    if not len(rows):
        return
    progress.log.info(f"Embedding {len(rows):,} photos.")
    results = features_of(network, (photos[row] for row in rows))
    tracked = progress.track(zip(rows.tolist(), results, strict=True), "Embedding", len(rows))
    for block in batched(tracked, _SHARD):
        if errors := [result for _, result in block if isinstance(result, HrnError)]:
            raise errors[0]
        yield [row for row, _ in block], np.stack([np.asarray(result) for _, result in block])


def _allocate(count: int, width: int) -> np.ndarray:
    if 2 * count * width <= _MOST_BYTES_IN_MEMORY:
        return np.empty((count, width), np.float16)
    with tempfile.TemporaryFile() as file:
        # Writing to a sparse map on a full disk would kill the process, so claim the space now.
        file.writelines(bytes(2 * width) for _ in range(count))
        file.flush()
        return np.memmap(file, np.float16, mode="r+", shape=(count, width))
