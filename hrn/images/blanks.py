"""Pictures of nothing: plain frames and noise. A model must not take them for its photos."""

import numpy as np
from PIL import Image

from hrn.images.photo import Photo

_SIDE = 256
_PLAIN = [(0, 0, 0), (128, 128, 128), (255, 255, 255), (190, 60, 50), (70, 130, 60), (90, 150, 220)]
_NOISE = [
    # cells a side, channels, mean, standard deviation
    (256, 3, 128, 75),
    (256, 1, 128, 75),
    (256, 3, 128, 15),
    (256, 3, 12, 6),
    (256, 1, 243, 8),
    (64, 3, 128, 75),
    (64, 1, 128, 50),
    (16, 3, 128, 75),
    (16, 1, 128, 50),
    (2, 1, 160, 50),
]


def blank_photos() -> list[Photo]:
    """The same few pictures at every call, so that their features are cached."""
    rng = np.random.default_rng(0)
    pictures = [Image.new("RGB", (_SIDE, _SIDE), colour) for colour in _PLAIN]
    for cells, channels, mean, deviation in _NOISE:
        values = rng.normal(mean, deviation, (cells, cells, channels)).clip(0, 255)
        coarse = Image.fromarray(values.astype(np.uint8).squeeze()).convert("RGB")
        pictures.append(coarse.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR))
    return [Photo(np.asarray(picture)) for picture in pictures]
