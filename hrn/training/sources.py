"""Batches of photos for training a backbone."""

from collections.abc import Callable, Iterable, Iterator
from itertools import batched

import torch
from torch import Tensor

from hrn import devices, progress
from hrn.images.loading import mapped_ahead
from hrn.images.photo import Photo
from hrn.images.preprocessing import View

_DECODED_AT_ONCE = 64


class PhotoSource:
    """Photos decoded once and kept on the device or, where they do not fit, streamed from disk."""

    def __init__(
        self,
        photos: list[Photo],
        view: View,
        augmentation: Callable[[Tensor, int], Tensor],
        device: torch.device,
    ) -> None:
        self.photos, self.view, self.device = photos, view, device
        self._augmentation = augmentation
        fits = len(photos) * 3 * view.resize**2 <= devices.room_for_photos(device)
        self._pixels = self._decode() if fits else None

    def batches(self, order: Tensor) -> Iterator[Tensor]:
        if self._pixels is not None:
            return (self._pixels[rows].permute(0, 3, 1, 2) for rows in order.to(self.device))
        photos = (self.photos[row] for row in order.flatten().tolist())
        return self._batches(photos, order.shape[1])

    def augment(self, inputs: Tensor) -> Tensor:
        return self._augmentation(inputs, self.view.size)

    def _decode(self) -> Tensor:
        """[P, R, R, 3] uint8."""
        side = self.view.resize
        pixels = torch.empty(len(self.photos), side, side, 3, dtype=torch.uint8, device=self.device)
        batches = self._batches(self.photos, _DECODED_AT_ONCE)
        with progress.task("Reading photos", len(self.photos)) as advance:
            for place, batch in zip(pixels.split(_DECODED_AT_ONCE), batches, strict=True):
                place.copy_(batch.permute(0, 2, 3, 1))
                advance(len(batch))
        return pixels

    def _batches(self, photos: Iterable[Photo], size: int) -> Iterator[Tensor]:
        pictures = mapped_ahead(self.view.uncropped, photos, 2 * size)
        return (devices.as_pixels(some, self.device) for some in batched(pictures, size))
