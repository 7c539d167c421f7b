"""Keeping what is scored apart from what is trained on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from hrn.data.collection import Collection
from hrn.data.problems import some
from hrn.data.readers.listing import Listing
from hrn.data.similarity import (
    Embed,
    bursts,
    connect,
    consecutive,
    first_equal,
    near_copies,
    near_identical,
    standing_out,
)
from hrn.data.survey import Survey
from hrn.data.tree_checks import photos_under
from hrn.progress import log
from hrn.taxonomy import ROOT, Taxonomy, name_key, positions_by_value

LEFT_OUT = ""
"""The split of a row that may be neither scored nor trained on."""

_UNNAMED = np.uint64(1 << 63)
_LARGEST_CHAIN = 0.5
"""The share of all samples past which look-alikes no longer join named groups."""


@dataclass(frozen=True, eq=False)
class Ties:
    """What binds samples together. In each [P] array, a sample has its set's first position."""

    copy: np.ndarray
    """The same content and box."""
    similar: np.ndarray
    """The same frame, nearly the same picture, or one burst by the camera's clock."""
    named: np.ndarray
    """The same name in a column of groups or observations."""
    observation: np.ndarray
    """The same subject at the same time."""
    group: np.ndarray
    """Any of these."""
    key: np.ndarray
    """[P] uint64, a hash of the sample's group's name or else of its photo; see `draw`."""

    @property
    def grouped(self) -> np.ndarray:
        """[P] bool, which samples have a named observation or group."""
        return self.key < _UNNAMED

    @classmethod
    def find(cls, listing: Listing, photos: Survey) -> Self:
        own = np.arange(len(photos.sound))
        sound = own[photos.sound]
        key, frame, burst = np.zeros(len(own), np.uint64), own.copy(), own.copy()
        key[sound] = photos.digests
        frame[sound] = sound[first_equal(photos.digests)]
        copy = first_equal(
            pd.util.hash_pandas_object(pd.DataFrame(np.c_[frame, listing.boxes]), False)
        )
        subject, *others = (_hash_names(names) for names in (listing.observations, *listing.groups))
        # Where the user says what an observation is, the clock does not.
        timed = subject[sound] == 0
        # Cameras of one make differ only in their groups.
        place = others[-1] if others else np.zeros_like(subject)
        cameras = photos.cameras ^ place[sound]
        burst[sound[timed]] = sound[timed][bursts(cameras[timed], photos.times[timed])]
        sets = [np.where(names == 0, own, first_equal(names)) for names in (subject, *others)]
        by_name = np.argsort(listing.images[sound], kind="stable")
        alike = near_identical(thumbnails := photos.thumbnails[by_name])
        copies, runs = (
            sound[by_name[pick(thumbnails, alike)]] for pick in (standing_out, consecutive)
        )
        similar, named = join([frame, burst], copies), join(sets)
        pairs = np.r_[copies, runs]
        # Dark or empty frames look alike at any site, and may chain all the groups together.
        if np.bincount(join([frame, burst, named], pairs)).max() > _LARGEST_CHAIN * len(own):
            first, second = place[pairs].T
            pairs = pairs[first == second]
        observation = join([copy, burst, sets[0]], pairs)
        # A group's lowest key stands for it, so a name's is made lower than any photo's.
        key |= _UNNAMED
        for names in (subject, *others):
            key = np.where(names == 0, key, names >> np.uint64(1))
        return cls(copy, similar, named, observation, join([frame, named, observation]), key)


def _hash_names(names: np.ndarray) -> np.ndarray:
    """[P] uint64, equal for one name however it is spelled, and 0 for a blank."""
    codes, distinct = pd.factorize(names)
    keys = np.array(list(map(name_key, distinct)), dtype=object)
    return np.where(keys == "", np.uint64(0), pd.util.hash_array(keys, categorize=False))[codes]


def join(partitions: Sequence[np.ndarray], pairs: np.ndarray | None = None) -> np.ndarray:
    """[P] the sets that result from joining those of all `partitions`, and the [K, 2] `pairs`."""
    own = np.arange(len(partitions[0]))
    links = [np.c_[own, first_equal(sets)] for sets in partitions]
    return connect(len(own), np.concatenate(links if pairs is None else [*links, pairs]))


def varies(values: np.ndarray, sets: np.ndarray) -> np.ndarray:
    """[P] which samples are in a set that has more than one of `values`."""
    differs = values != values[sets]
    return np.isin(sets, sets[differs])


def find_conflicts(listing: Listing, tree: Taxonomy, nodes: np.ndarray, ties: Ties) -> np.ndarray:
    """[P] which photos have copies whose labels cannot all be true. Reports all copies."""
    conflicted = np.zeros(len(nodes), bool)
    copied = varies(np.arange(len(nodes)), ties.copy)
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
    leaked = varies(splits, ties.copy)
    similar = varies(splits, ties.similar) & varies(ties.copy, ties.similar)
    for kind, sets, among, fault in [
        ("leak", ties.copy, leaked, "One photo is in {}: {}. A test copy is not scored."),
        (
            "near-leak",
            ties.similar,
            similar,
            "Near-identical photos, or frames of one burst, are in {}: {}. Keep them in one.",
        ),
        (
            "group-leak",
            ties.named,
            varies(splits, ties.named),
            "One group or observation is in {}: {}. Keep it in one.",
        ),
    ]:
        for rows in positions_by_value(sets, among).values():
            sides = " and ".join(sorted(set(splits[rows])))
            message = fault.format(sides, some(listing.images[rows].tolist()))
            listing.problems.warn(kind, message, rows)
    return np.where((leaked | conflicted) & (splits == "test"), LEFT_OUT, splits)


def draw(tree: Taxonomy, table: pd.DataFrame, fraction: float, seed: int) -> np.ndarray:
    """[P] a split of a `Collection.table` that holds out about `fraction` of it, in whole groups.

    A group's side follows from its own key and the seed, and not from labels, order or other
    groups. So it stays there as labels and photos are added, and scores remain comparable. Only
    the exceptions look further: chance may not hold out under half or over twice the share, nor
    all photos of a label, nor a photo whose copies conflict.
    """
    nodes, groups = table["node"].to_numpy(), pd.factorize(table["group"])[0]
    keys = np.full(groups.max() + 1, np.iinfo(np.uint64).max, np.uint64)
    np.minimum.at(keys, groups, table["key"].to_numpy())
    salt = np.random.SeedSequence(seed).generate_state(1, np.uint64)
    lots = pd.util.hash_array(keys ^ salt) / 2**64

    sizes, most = np.bincount(groups), min(2 * fraction, (1 + fraction) / 2) * len(nodes)
    eligible = sizes <= max(most, 1)
    eligible[groups[table["conflict"].to_numpy()]] = False
    order = np.flatnonzero(eligible)[np.argsort(lots[eligible])]
    totals = np.cumsum(sizes[order])
    count = max((lots[order] < fraction).sum(), (totals < fraction * len(nodes) / 2).sum() + 1)
    held = np.zeros(len(keys), bool)
    held[order[: min(count, (totals <= most).sum())]] = True

    for level in reversed(range(len(tree.levels))):
        untaught = (photos_under(tree, nodes[~held[groups]]) == 0) & (tree.level == level)
        for rows in positions_by_value(nodes, np.append(untaught, False)[nodes]).values():
            if held[own := groups[rows]].all():
                held[own[lots[own].argmax()]] = False
    scored = held[groups] & (nodes[held[groups]] != ROOT).any()
    return np.where(scored, "test", "train").astype(object)


def tie_near_copies(collection: Collection, embed: Embed) -> Collection:
    """`collection` with the photos whose features show one moment joined into observations.

    A drawn split is drawn again. A named one stays, with a warning if it parts them. Nothing is
    embedded for a benchmark, or where the input itself says which photos belong together.
    """
    table = collection.table
    if collection.complete or (free := table[~table["grouped"]]).empty:
        return collection
    # In order of name, the frames of a burst lie close together.
    rows = free.sort_values("image", kind="stable").index.to_numpy()
    pairs = rows[near_copies(collection.select(rows).photos, embed)]
    tied = table.assign(**{name: join([table[name]], pairs) for name in ("observation", "group")})
    if not (fresh := varies(table["group"].to_numpy(), tied["group"].to_numpy())).any():
        return replace(collection, table=tied)
    if collection.drawn:
        tied["split"] = draw(collection.tree, tied, *collection.drawn)
        log.info(f"{fresh.sum():,} photos look like frames of bursts. Each stays on one side.")
    elif (parted := varies(tied["split"].to_numpy(), tied["group"].to_numpy()) & fresh).any():
        images = some(tied[parted].sort_values("group", kind="stable")["image"].tolist())
        log.warning(
            f"{parted.sum():,} photos look like frames of bursts that your split parts, so the "
            f"scores may be too high: {images}."
        )
    return replace(collection, table=tied)
