"""Finding a photo's subject from where a transformer's class token attends.

A box is x, y, width and height, in fractions of the picture.
"""

import numpy as np

WHOLE = np.array([0, 0, 1, 1], np.float32)
NOTHING = np.zeros(4, np.float32)

MOST_GLANCES = 3
WORTH_CROPPING = 0.75
"""A box with more of the area than this is not cropped."""
WORTH_ANOTHER_GLANCE = 0.35
"""A box with less is looked at again: a small subject is found roughly first, and then exactly."""

_SMOOTHING = 0.5
_ABOVE_BACKGROUND = 4
_LEAST_SIDE = 0.25
_LEAST_ASPECT = 0.75
_LEAST_PIXELS = 72
_LIKE_THE_WHOLE = 0.5
_MOST_FOR_A_PART = 0.6


def subject_box(attention: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """[4] the box around the strongest region of `attention` [H, W] over a picture of `size`.

    `NOTHING` for a picture of so few pixels that it is a detail, and no subject.
    """
    if min(size) < _LEAST_PIXELS:
        return NOTHING
    from scipy import ndimage  # slow to import, and most models never get here

    smooth = ndimage.gaussian_filter(attention, _SMOOTHING)
    quartile = np.sort(attention, axis=None)[attention.size // 4]
    # A small subject leaves much attention to the background, parts of which pass the mean.
    background = min(_ABOVE_BACKGROUND * quartile, smooth.max() / 2)
    regions, count = ndimage.label(smooth >= max(smooth.mean(), background), np.ones((3, 3)))
    if not count:
        return WHOLE
    strongest = np.bincount(regions.ravel(), attention.ravel() ** 2)[1:].argmax()
    rows, columns = ndimage.find_objects(regions)[strongest]
    corners = (
        np.array([[columns.start, rows.start], [columns.stop, rows.stop]]) / smooth.shape[::-1]
    )
    # The crop is stretched to a square, so it should not be far from one.
    sides = np.maximum(corners[1] - corners[0], _LEAST_SIDE) * size
    extent = np.minimum(np.maximum(sides, _LEAST_ASPECT * sides.max()) / size, 1)
    start = np.clip(corners.mean(axis=0) - extent / 2, 0, 1 - extent)
    return np.concatenate([start, extent]).astype(np.float32)


def share_inside(attention: np.ndarray, box: np.ndarray) -> float:
    """The sum of `attention` [H, W] over the patches that `box` touches."""
    start, extent = box[:2], box[2:]
    corners = np.array([start, start + extent]) * attention.shape[::-1]
    (left, top), (right, bottom) = corners[0].astype(int), np.ceil(corners[1]).astype(int)
    return float(attention[top:bottom, left:right].sum())


def is_part(whole: np.ndarray, crop: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """[B] whether each crop is only a part of a large subject, from the features [B, F] of both.

    A part looks like the whole and had little of its attention. A small subject is unlike it.
    """
    cosines = np.vecdot(whole, crop) / np.sqrt(np.vecdot(whole, whole) * np.vecdot(crop, crop))
    return (cosines > _LIKE_THE_WHOLE) & (shares < _MOST_FOR_A_PART)


def within(outer: tuple[float, ...] | None, inner: np.ndarray) -> tuple[float, float, float, float]:
    """The box `inner` of the box `outer`, as a box of the whole picture."""
    x, y, width, height = outer or (0, 0, 1, 1)
    left, top, across, down = inner.tolist()
    return x + left * width, y + top * height, across * width, down * height
