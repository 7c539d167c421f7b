"""From photos to their features, each computed once."""

import tempfile
from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from hrn import devices, distributed, progress
from hrn.encoders.store import FeatureCache
from hrn.errors import HrnError
from hrn.images.loading import as_pixels, batched, mapped_ahead
from hrn.images.photo import Photo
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


Result = np.ndarray | HrnError

_GPU_BATCH = 64
_CPU_PIXELS = 400_000
"""A core's batch: small enough for its cache, and large enough to repay reading the weights."""
_MOST_CPU_WORKERS = 8


def features_of(network: Network, photos: Iterable[Photo]) -> Iterator[Result]:
    """Each photo's features, [F] float32, or the reason that it cannot be read."""

    def decode(photo: Photo) -> Result:
        try:
            return network.backbone.view(photo)
        except HrnError as error:
            return error

    if network.device.type != "cpu":
        for pictures in batched(mapped_ahead(decode, photos, 4 * _GPU_BATCH), _GPU_BATCH):
            yield from _embed(network, pictures)
        return

    # A core that takes a few photos from file to features on its own keeps them in its cache and
    # waits for no other, which beats splitting each product among the cores.
    threads = torch.get_num_threads()
    workers = min(threads, _MOST_CPU_WORKERS)

    def work(batch: list[Photo]) -> list[Result]:
        torch.set_num_threads(threads // workers)
        return _embed(network, [decode(photo) for photo in batch])

    try:
        size = min(_GPU_BATCH, max(2, _CPU_PIXELS // network.backbone.view.size**2))
        batches = batched(photos, size)
        yield from chain.from_iterable(mapped_ahead(work, batches, 2 * workers, workers))
    finally:
        torch.set_num_threads(threads)


@torch.no_grad()
def _embed(network: Network, pictures: list[Result]) -> list[Result]:
    readable = [picture for picture in pictures if isinstance(picture, np.ndarray)]
    if not readable:
        return pictures
    features = iter(network.embed(as_pixels(readable, network.device)).cpu().numpy())
    return [next(features) if isinstance(item, np.ndarray) else item for item in pictures]
