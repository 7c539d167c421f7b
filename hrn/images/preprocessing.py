"""From a photo to a network's input."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from hrn.images.photo import Photo


@dataclass(frozen=True)
class View:
    """The whole photo, resized to a square of side `resize`; then its centre `size` pixels."""

    size: int
    resize: int

    def __call__(self, photo: Photo) -> np.ndarray:
        """[size, size, 3] uint8."""
        square = photo.open(self.resize).resize((self.resize,) * 2, Image.Resampling.BILINEAR)
        start = (self.resize - self.size) // 2
        return np.asarray(square)[start : start + self.size, start : start + self.size]

    @property
    def uncropped(self) -> "View":
        return View(self.resize, self.resize)
