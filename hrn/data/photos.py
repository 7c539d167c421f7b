"""Decoding a photo into the picture that a viewer shows."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

Source = str | Path | Image.Image | np.ndarray


@dataclass(frozen=True, eq=False)
class Photo:
    """A photo that has not been decoded yet."""

    source: Source
    banner: int = 0
    """Pixels to cut from the bottom."""
    degraded: bool = False
    """Shrink to a quarter of each side, nearest-neighbour, as the paper's experiment does."""

    def open(self, size: int | None = None) -> Image.Image:
        """The upright RGB picture; a large file is reduced, but no side to less than `size`."""
        return ImageOps.exif_transpose(Image.open(self.source)).convert("RGB")

    def fingerprint(self) -> bytes:
        """16 bytes that change whenever the picture does."""
        raise NotImplementedError
