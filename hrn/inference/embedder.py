"""Photos to features as fast as the device allows, in order and in bounded memory."""

from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np
import torch

from hrn.data.photos.loading import as_pixels, batched, mapped_ahead
from hrn.data.photos.photo import Photo
from hrn.errors import HrnError
from hrn.models.network import Network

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
