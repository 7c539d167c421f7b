"""Finding photos that are copies or frames of one burst, in near-linear time."""

from collections.abc import Callable, Sequence
from math import prod

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from hrn.images.photo import Photo

type Embed = Callable[[Sequence[Photo]], ArrayLike]
"""From P photos to their [P, F] features."""

TOLERANCE = 0.3
"""How far two thumbnails may differ, as a share of the contrast in the flatter one."""

COPY_TOLERANCE = 0.15
"""The same, for a photo that was only resized or compressed again."""

BURST_SECONDS = 10
"""The longest pause between two frames of a burst."""

_LONGEST_BURST = 100
_BITS = 64
_ORDERS = 16
_WINDOW = 4
_MOST_DIFFERING_BITS = 16
_BATCH = 1_000


def near_identical(thumbnails: np.ndarray) -> np.ndarray:
    """[K, 2] positions of look-alike pairs among [P, side, side, 3] thumbnails.

    Comparing all pairs would take quadratic time. A photo is compared with its neighbours in
    the given order, where the frames of a burst lie, and in several sortings of a perceptual
    hash, which bring copies together wherever they are.
    """
    if len(thumbnails) < 2:
        return np.empty((0, 2), np.int64)
    bits = np.concatenate([_hash(batch) for batch in _batches(thumbnails)])
    hashes = _pack(bits)
    shuffles = np.random.default_rng(0).permuted(np.tile(np.arange(_BITS), (_ORDERS, 1)), axis=1)
    orders = [np.argsort(_pack(bits[:, shuffle]), kind="stable") for shuffle in shuffles]
    candidates = []
    for order in [np.arange(len(bits)), *orders]:
        for gap in range(1, _WINDOW + 1):
            a, b = order[:-gap], order[gap:]
            close = np.bitwise_count(hashes[a] ^ hashes[b]) <= _MOST_DIFFERING_BITS
            candidates.append((np.minimum(a, b) * len(bits) + np.maximum(a, b))[close])
    pairs = np.stack(np.divmod(np.unique(np.concatenate(candidates)), len(bits)), axis=1)
    contrast = np.concatenate([_contrast(batch) for batch in _batches(thumbnails)])
    distance = np.concatenate([_distance(*thumbnails[batch.T]) for batch in _batches(pairs)])
    return pairs[distance < TOLERANCE**2 * contrast[pairs].min(axis=1)]


def near_copies(photos: Sequence[Photo], embed: Embed) -> np.ndarray:
    """[K, 2] positions of pairs whose features lie far closer than those of their neighbours."""
    from sklearn.neighbors import NearestNeighbors

    if len(photos) < 40:
        return np.empty((0, 2), np.int64)
    search = NearestNeighbors(n_neighbors=12, metric="cosine")
    distances, neighbours = search.fit(np.asarray(embed(photos), np.float32)).kneighbors()
    reach = distances[:, -1]
    rows, places = np.nonzero(distances < 0.1 * np.minimum(reach[:, None], reach[neighbours]))
    return np.c_[rows, neighbours[rows, places]]


def nearest_copies(thumbnails: np.ndarray, known: np.ndarray) -> np.ndarray:
    """[P] which of the `known` grey thumbnails each was saved anew from, or -1. Both are flat."""
    from sklearn.metrics import pairwise_distances_argmin_min

    if not len(known):
        return np.full(len(thumbnails), -1)
    ours, theirs = thumbnails.astype(np.float32), known.astype(np.float32)
    nearest, distance = pairwise_distances_argmin_min(ours, theirs)
    error = distance / np.sqrt(ours.shape[1])
    return np.where(error <= COPY_TOLERANCE * ours.std(axis=1), nearest, -1)


def _contrast(thumbnails: np.ndarray) -> np.ndarray:
    """[P] the variance over a picture, averaged over its colours."""
    return np.mean([_variance(thumbnails[..., at].astype(np.float32)) for at in range(3)], axis=0)


def _distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """[K] the variance of the difference, to which an even change of brightness adds nothing."""
    return _variance(np.subtract(a, b, dtype=np.float32))


def _variance(pictures: np.ndarray) -> np.ndarray:
    """Each picture's variance, several times faster than `var`. Overwrites the pictures."""
    flat = pictures.reshape(len(pictures), prod(pictures.shape[1:]))
    flat -= flat.mean(axis=1, keepdims=True)
    return np.einsum("ij,ij->i", flat, flat) / flat.shape[1]


def _batches(array: np.ndarray) -> list[np.ndarray]:
    return np.array_split(array, len(array) // _BATCH + 1)


def _hash(thumbnails: np.ndarray) -> np.ndarray:
    """[P, 64] bool: on which side of fixed random planes each picture lies, about its mean."""
    grey = thumbnails.sum(axis=3, dtype=np.float32).reshape(len(thumbnails), -1)
    planes = np.random.default_rng(0).standard_normal((grey.shape[1], _BITS), dtype=np.float32)
    return (grey - grey.mean(axis=1, keepdims=True)) @ planes > 0


def _pack(bits: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(np.packbits(bits, axis=1)).view("<u8")[:, 0]


def connect(count: int, pairs: np.ndarray) -> np.ndarray:
    """[count] for each item, the lowest item that a chain of [K, 2] `pairs` joins it to."""
    from scipy.sparse import coo_array, csgraph

    graph = coo_array((np.ones(len(pairs), bool), tuple(pairs.T)), shape=(count, count))
    components = csgraph.connected_components(graph, directed=False)[1]
    return first_equal(components)


def first_equal(values: np.ndarray | pd.Series) -> np.ndarray:
    """[P] the position at which each value first comes."""
    _, first, inverse = np.unique(values, return_index=True, return_inverse=True)
    return first[inverse]


def bursts(cameras: np.ndarray, times: np.ndarray) -> np.ndarray:
    """[P] for each photo, the first of those that its camera took without a pause.

    `times` are seconds, or NaN. A very long run is a time lapse or a session at a microscope, and
    is cut into minutes. If even a minute holds too many, the clock stood still and says nothing.
    """
    order = np.lexsort((times, cameras))
    cameras, times = cameras[order], times[order]
    starts = np.ones(len(order), bool)
    starts[1:] = (cameras[1:] != cameras[:-1]) | ~(np.diff(times) <= BURST_SECONDS)
    for cuts in (np.diff(times // 60, prepend=np.nan) != 0, True):
        runs = np.cumsum(starts)
        starts |= (np.bincount(runs)[runs] > _LONGEST_BURST) & cuts
    return first_equal(np.cumsum(starts)[np.argsort(order)])
