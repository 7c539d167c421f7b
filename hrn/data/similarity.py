"""Finding photos that are copies or frames of one burst, in near-linear time."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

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
_LONGEST_RUN = 33
_CROWD = 12
"""The distance to this neighbour says how alike distinct photos are, in a photo's surroundings."""
_MOST_IN_CROWD = 5_000
_MOST_COMPARED = 20_000
_STANDING_OUT = 0.6
_SHIFTS = 1.4
_PROBES = 32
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
    return pairs[_distances(thumbnails, pairs) < TOLERANCE**2 * contrast[pairs].min(axis=1)]


def standing_out(thumbnails: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Those of the look-alike [K, 2] `pairs` that are far closer than other photos are to them.

    Round plankton, or the frames of a fixed camera, all look alike without being one picture.
    """
    if len(thumbnails) <= 2 * _CROWD or not len(pairs):
        return pairs
    involved, places = np.unique(pairs, return_inverse=True)
    crowd = _centred(thumbnails[:: len(thumbnails) // _MOST_IN_CROWD + 1])
    reach = [_nearest(_centred(thumbnails[some]), crowd)[0][:, -1] for some in _batches(involved)]
    distance = np.sqrt(_distances(thumbnails, pairs) * crowd.shape[1])
    return pairs[distance <= 0.2 * np.concatenate(reach)[places].min(axis=1)]


def consecutive(thumbnails: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Those of the look-alike [K, 2] `pairs` that follow one another, as a burst's frames do.

    They must be much more alike than photos far apart, which may share a background too. A long
    run is a scene that hardly changes, and is cut where it changes most.
    """
    if not len(pairs := pairs[pairs[:, 1] - pairs[:, 0] == 1]):
        return pairs
    from scipy.ndimage import maximum_filter1d

    chance = np.random.default_rng(0).integers(len(thumbnails), size=(_BATCH, 2))
    steps = np.full(len(thumbnails), np.inf)
    steps[pairs[:, 0]] = _distances(thumbnails, pairs)
    steps[steps > np.median(_distances(thumbnails, chance)) / 4] = np.inf
    kept = steps < maximum_filter1d(steps, _LONGEST_RUN, mode="constant", cval=np.inf)
    return pairs[kept[pairs[:, 0]]]


def near_copies(photos: Sequence[Photo], embed: Embed) -> np.ndarray:
    """[K, 2] positions of the pairs whose features show one subject at one moment.

    Such a pair is far closer than its neighbours are, and about as close as two crops of one
    photo. Both tests are relative, so they hold for any encoder. Very many photos are compared in
    consecutive blocks.
    """
    features, found = np.asarray(embed(photos)), []
    for block in np.array_split(np.arange(len(photos)), len(photos) // _MOST_COMPARED + 1):
        distances, nearest = _nearest(vectors := _unit(features[block]), vectors)
        reach = np.minimum(distances[:, -1:], distances[nearest, -1])
        rows, places = np.nonzero(distances < _STANDING_OUT * reach)
        ends = block[rows], block.take(nearest[rows, places])
        found.append((*ends, distances[rows, places]))
    first, second, distance = map(np.concatenate, zip(*found, strict=True))
    if (close := first != second).any():
        close &= distance < _SHIFTS * _shift_distance(photos, embed)
    return np.c_[first, second][close]


def _shift_distance(photos: Sequence[Photo], embed: Embed) -> float:
    """How far features typically move when the frame moves by a tenth."""
    crops = [
        replace(photo, box=(x + shift * width, y + shift * height, 0.9 * width, 0.9 * height))
        for photo in photos[:: len(photos) // _PROBES + 1]
        for x, y, width, height in [photo.box or (0, 0, 1, 1)]
        for shift in (0, 0.1)
    ]
    vectors = _unit(np.asarray(embed(crops)))
    differences = vectors[::2] - vectors[1::2]
    return float(np.median(np.linalg.norm(differences, axis=1)))


def _unit(features: np.ndarray) -> np.ndarray:
    from sklearn.preprocessing import normalize

    return normalize(np.nan_to_num(features.astype(np.float32)))


class Nearest(NamedTuple):
    """For each of P pictures, the most alike of some known ones."""

    position: np.ndarray
    is_alike: np.ndarray
    """[P] bool: it may be the same picture, much reduced."""
    is_copy: np.ndarray
    """[P] bool: it is the same picture, at most resized or compressed again."""


def nearest_copies(thumbnails: np.ndarray, known: np.ndarray) -> Nearest:
    """Look flat grey thumbnails up among the `known` ones."""
    ours = thumbnails.astype(np.float32)
    distances, nearest = _nearest(ours, known.astype(np.float32))
    error, contrast = distances[:, 0] / np.sqrt(ours.shape[1]), ours.std(axis=1)
    stands_out = (distances[:, 0] <= 0.4 * distances[:, -1]) | (len(known) <= 2 * _CROWD)
    is_copy = (error <= COPY_TOLERANCE * contrast) & stands_out
    return Nearest(nearest[:, 0], error <= 0.5 * contrast, is_copy)


def _nearest(queries: np.ndarray, known: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[P, K] the distances to each query's nearest rows of `known`, and [P, K] their positions."""
    from sklearn.neighbors import NearestNeighbors

    search = NearestNeighbors(n_neighbors=min(_CROWD + 1, len(known)), algorithm="brute")
    return search.fit(known).kneighbors(queries)


def _centred(thumbnails: np.ndarray) -> np.ndarray:
    flat = thumbnails.reshape(len(thumbnails), -1).astype(np.float32)
    return flat - flat.mean(axis=1, keepdims=True)


def _contrast(thumbnails: np.ndarray) -> np.ndarray:
    """[P] the variance over a picture, averaged over its colours."""
    return np.mean([_variance(thumbnails[..., at].astype(np.float32)) for at in range(3)], axis=0)


def _distances(thumbnails: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """[K] the variance of each pair's difference, to which a change of brightness adds nothing."""
    sides = (thumbnails[batch.T] for batch in _batches(pairs))
    return np.concatenate([_variance(np.subtract(a, b, dtype=np.float32)) for a, b in sides])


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
