"""The two things that the loop trains on: fixed features, and photos."""

from collections.abc import Iterator

import torch
from torch import Tensor

from hrn import devices, progress
from hrn.images.augmentation import paper_augmentation, random_augmentation
from hrn.images.loading import pixel_batches
from hrn.images.photo import Photo
from hrn.images.preprocessing import View

_DECODED_AT_ONCE = 64


class FeatureSource:
    """Rows of `features` [P, F], which may be memory-mapped."""

    def __init__(self, features: Tensor, device: torch.device) -> None:
        self.device = device
        fits = features.nbytes <= devices.room_for_photos(device)
        self.features = features.to(device) if fits else features

    def __getitem__(self, rows: Tensor) -> Tensor:
        """[B, F] float32, on the device."""
        return self.features[rows.to(self.features.device)].to(self.device).float()

    def batches(self, order: Tensor) -> Iterator[Tensor]:
        return (self[rows] for rows in order.to(self.features.device))

    def augment(self, inputs: Tensor) -> Tensor:
        return inputs


class PhotoSource:
    """Photos decoded once and kept on the device or, where they do not fit, streamed from disk."""

    def __init__(self, photos: list[Photo], view: View, paper: bool, device: torch.device) -> None:
        self.photos, self.view, self.device = photos, view, device
        self._augmentation = paper_augmentation if paper else random_augmentation
        fits = len(photos) * 3 * view.resize**2 <= devices.room_for_photos(device)
        self._pixels = self._decode() if fits else None

    def batches(self, order: Tensor) -> Iterator[Tensor]:
        if self._pixels is not None:
            return (self._pixels[rows].permute(0, 3, 1, 2) for rows in order.to(self.device))
        photos = (self.photos[row] for row in order.flatten().tolist())
        return pixel_batches(photos, self.view.uncropped, order.shape[1], self.device)

    def augment(self, inputs: Tensor) -> Tensor:
        return self._augmentation(inputs, self.view.size)

    def _decode(self) -> Tensor:
        """[P, R, R, 3] uint8."""
        side = self.view.resize
        pixels = torch.empty(len(self.photos), side, side, 3, dtype=torch.uint8, device=self.device)
        batches = pixel_batches(self.photos, self.view.uncropped, _DECODED_AT_ONCE, self.device)
        with progress.task("Reading photos", len(self.photos)) as advance:
            for place, batch in zip(pixels.split(_DECODED_AT_ONCE), batches, strict=True):
                place.copy_(batch.permute(0, 2, 3, 1))
                advance(len(batch))
        return pixels
