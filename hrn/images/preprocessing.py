"""From a photo to a network's input."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from PIL import Image, ImageOps

from hrn.images.photo import Photo

VERSION = 1
"""Part of every stored feature's key. Raise it when a photo would give other pixels or boxes."""

Averaging = Literal["none", "flips", "turns"]
TRANSFORMS = {"none": [(0, False)], "flips": [(0, False), (0, True)]}
TRANSFORMS["turns"] = [(turns, False) for turns in range(4)]
"""For each kind of averaging, the quarter turns and the mirroring of each view."""


@dataclass(frozen=True)
class View:
    """The whole photo as a square of side `resize`; then its centre `size` pixels."""

    size: int
    resize: int
    letterbox: bool = False
    """Whether the photo keeps its shape, padded with the median colour of its edge."""

    def __call__(self, photo: Photo) -> np.ndarray:
        """[size, size, 3] uint8."""
        return self.of(photo.open(self.resize))

    def of(self, picture: Image.Image) -> np.ndarray:
        """[size, size, 3] uint8, from a decoded photo."""
        sides, start = (self.resize,) * 2, (self.resize - self.size) // 2
        square = _letterboxed(picture, self.resize) if self.letterbox else picture
        pixels = np.asarray(square.resize(sides, Image.Resampling.BILINEAR))
        return pixels[start : start + self.size, start : start + self.size]

    @property
    def uncropped(self) -> "View":
        return replace(self, size=self.resize)


def transformed(pixels: np.ndarray, turns: int, mirrored: bool) -> np.ndarray:
    """[S, S, 3] after some quarter turns, and mirrored if so asked."""
    return np.rot90(pixels[:, ::-1] if mirrored else pixels, turns)


def _letterboxed(picture: Image.Image, side: int) -> Image.Image:
    width, height = (max(1, round(length * side / max(picture.size))) for length in picture.size)
    fitted = picture.resize((width, height), Image.Resampling.BILINEAR)
    pixels = np.asarray(fitted)
    edge = np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])
    return ImageOps.pad(fitted, (side, side), color=tuple(map(int, np.median(edge, axis=0))))
