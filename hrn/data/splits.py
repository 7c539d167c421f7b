"""Keeping what is scored apart from what is trained on."""

from collections import Counter
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import Self

import numpy as np
import pandas as pd

from hrn.data.problems import some
from hrn.data.readers.listing import Listing
from hrn.data.similarity import connect, near_identical
from hrn.data.survey import Survey
from hrn.taxonomy import ROOT, Taxonomy, name_key, positions_by_value

LEFT_OUT = ""
"""The split of a row that may be neither scored nor trained on."""


@dataclass(frozen=True, eq=False)
class Ties:
    """What binds photos together. In each [P] array, a photo has its set's first position."""

    copy: np.ndarray
    """The same content."""
    burst: np.ndarray
    """The same content, or nearly the same picture."""
    named: np.ndarray
    """The same name in the group column."""
    group: np.ndarray
    """Any of these."""
    digest: np.ndarray
    """[P] uint64, which depends on a photo's content and not on its place."""

    @classmethod
    def find(cls, photos: Survey, groups: np.ndarray | None) -> Self:
        own = np.arange(len(photos.sound))
        sound = own[photos.sound]
        copy, named, digest = own.copy(), own.copy(), np.zeros(len(own), np.uint64)
        digest[sound] = photos.digests[:, 0]
        copy[sound] = sound[_first_equal(digest[sound])]
        if groups is not None:
            codes, names = pd.factorize(groups)
            keys = np.array([name_key(name) for name in names], dtype=object)
            first = _first_equal(pd.factorize(keys)[0][codes])
            named = np.where((keys == "")[codes], own, first)
        alike = sound[near_identical(photos.thumbnails)]
        burst = connect(len(own), np.concatenate([np.c_[own, copy], alike]))
        group = connect(len(own), np.concatenate([np.c_[own, burst], np.c_[own, named]]))
        return cls(copy, burst, named, group, digest)


def _first_equal(values: np.ndarray) -> np.ndarray:
    _, first, inverse = np.unique(values, return_index=True, return_inverse=True)
    return first[inverse]


def _varies(values: np.ndarray, sets: np.ndarray) -> np.ndarray:
    """[P] which photos are in a set that has more than one of `values`."""
    return np.isin(sets, sets[values != values[sets]])


def find_conflicts(listing: Listing, tree: Taxonomy, nodes: np.ndarray, ties: Ties) -> np.ndarray:
    """[P] which photos have copies whose labels cannot all be true. Reports all copies."""
    conflicted = np.zeros(len(nodes), bool)
    copied = _varies(np.arange(len(nodes)), ties.copy)
    for rows in positions_by_value(ties.copy, copied).values():
        labels, images = np.unique(nodes[rows]), some(listing.images[rows].tolist())
        # The highest index is the deepest node, which every other label must contain.
        if tree.contains(labels, labels[-1:]).all():
            listing.problems.warn(
                "duplicate", f"One photo comes {len(rows)} times: {images}.", rows
            )
            continue
        conflicted[rows] = True
        names = " and ".join(f"'{tree.full_name(node)}'" for node in labels if node != ROOT)
        message = f"One photo ({images}) is labelled {names}, so it is not scored. Keep one label."
        listing.problems.warn("conflict", message, rows)
    return conflicted


def scored_as_test(splits: np.ndarray) -> np.ndarray:
    """With no `test`, `val` is the split that is scored."""
    return splits if (splits == "test").any() else np.where(splits == "val", "test", splits)


def seal(listing: Listing, splits: np.ndarray, ties: Ties, conflicted: np.ndarray) -> np.ndarray:
    """The user's own split, less the test photos that have a copy elsewhere or a conflict."""
    leaked = _varies(splits, ties.copy)
    similar = _varies(splits, ties.burst) & _varies(ties.copy, ties.burst)
    for kind, sets, among, fault in [
        ("leak", ties.copy, leaked, "One photo is in {}: {}. A test copy is not scored."),
        (
            "near-leak",
            ties.burst,
            similar,
            "Near-identical photos are in {}: {}. Keep them in one.",
        ),
        (
            "group-leak",
            ties.named,
            _varies(splits, ties.named),
            "One group is in {}: {}. Keep it in one.",
        ),
    ]:
        for rows in positions_by_value(sets, among).values():
            sides = " and ".join(sorted(set(splits[rows])))
            message = fault.format(sides, some(listing.images[rows].tolist()))
            listing.problems.warn(kind, message, rows)
    return np.where((leaked | conflicted) & (splits == "test"), LEFT_OUT, splits)


def draw(
    nodes: np.ndarray, ties: Ties, conflicted: np.ndarray, fraction: float, seed: int
) -> np.ndarray:
    """[P] a split that holds out about `fraction` of each node's photos, in whole groups.

    Groups come up in a seeded order. One is held out if that brings its nodes nearer to their
    shares and leaves each a photo to train on. The order follows from the photos' content, so
    sorting the table or moving the files does not change the split.
    """
    lots = np.full(len(nodes), np.iinfo(np.uint64).max, np.uint64)
    np.minimum.at(lots, ties.group, ties.digest)
    lots = pd.util.hash_array(lots ^ np.random.SeedSequence(seed).generate_state(1, np.uint64))
    order = np.lexsort((ties.group, lots[ties.group]))
    order = order[(nodes != ROOT)[order] & ~np.isin(ties.group, ties.group[conflicted])[order]]

    left = np.bincount(nodes[nodes != ROOT]).tolist()
    wanted = [fraction * count for count in left]
    held = []
    for group, rows in groupby(
        zip(ties.group[order].tolist(), nodes[order].tolist(), strict=True), itemgetter(0)
    ):
        counts = Counter(map(itemgetter(1), rows)).items()
        gain = sum(abs(wanted[node]) - abs(wanted[node] - count) for node, count in counts)
        if gain >= 0 and all(count < left[node] for node, count in counts):
            held.append(group)
            for node, count in counts:
                wanted[node] -= count
                left[node] -= count
    return np.where(np.isin(ties.group, held), "test", "train").astype(object)
