"""`--per observation`: which photos show one subject, and what they say together."""

import os
import pickle
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from tempfile import TemporaryFile
from typing import Any

import numpy as np
import pandas as pd

from hrn.data.exports.export import FRAME_TYPES
from hrn.data.problems import Problems
from hrn.data.readers.columns import header_key
from hrn.data.samples import Sample
from hrn.data.similarity import BURST_SECONDS, bursts
from hrn.data.survey import survey
from hrn.errors import HrnError
from hrn.inference.answers import with_own_columns
from hrn.progress import log
from hrn.taxonomy import ROOT, Taxonomy, name_key

_PLACES = ("group", "groupid", "deployment", "deploymentid")
"""Columns within which observations may be numbered from 1 again."""
_MOST_POOLED = 500
_OUTLIERS = 0.02
"""The chance that a photo shows something other than its observation's subject."""
_OVERLAP_POWER = 1.0
"""Two photos share this power of their cosine of their evidence."""


def observations(samples: Iterable[Sample]) -> Iterator[list[Sample]]:
    """The samples of each observation, in the order in which each first appears.

    A sample that names none stands alone. If none does, the cameras' clocks tell the bursts.
    """
    members: dict[Any, list[tuple[Sample, int]]] = defaultdict(list)
    with TemporaryFile() as spool:  # The last row may join the first, and tables are wide.
        places, table, last = [], 0, None
        for position, sample in enumerate(samples):
            if last is None or sample.row is None or _starts_table(sample, last):
                places, table = [n for n in sample.columns if header_key(n) in _PLACES], position
            key = table, sample.observation, *(str(sample.columns[name]) for name in places)
            entry = sample._replace(columns={}), spool.tell()
            members[key if sample.observation else position].append(entry)
            pickle.dump(sample.columns, spool)
            last = sample
        groups = list(members.values())
        if groups and not any(isinstance(key, tuple) for key in members):
            groups = _by_clock([entry for (entry,) in groups])

        def whole(sample: Sample, start: int) -> Sample:
            spool.seek(start)
            return sample._replace(columns=pickle.load(spool))

        for group in groups:
            yield [whole(*entry) for entry in group]


def _starts_table(sample: Sample, last: Sample) -> bool:
    """Whether `sample` comes from another input. The boxes of one row share its number."""
    again = sample.row == last.row and sample.columns is not last.columns
    return last.row is None or again or (sample.row or 0) < last.row


def _by_clock(entries: list[tuple[Sample, int]]) -> list[list[tuple[Sample, int]]]:
    """Group the frames that one camera took without a pause, and that lie in one folder."""
    sources = [sample.photo.source for sample, _ in entries]
    paths = [os.fspath(s) if isinstance(s, str | os.PathLike) else "" for s in sources]
    frames = [
        replace(sample.photo, source=path or sample.photo.source, box=None)
        for (sample, _), path in zip(entries, paths, strict=True)
    ]
    seen = survey(frames, Problems("", np.arange(len(frames))))
    if not np.isfinite(seen.times).any():
        raise HrnError(
            "Nothing says which photos belong together: they have no EXIF times. For --per "
            "observation, give a table with the columns image and observation."
        )
    # Cameras of one make differ only in their folders.
    folders = np.array([os.path.dirname(path) for path in paths], object)[seen.sound]  # noqa: PTH120
    cameras = seen.cameras ^ pd.util.hash_array(folders)
    first = np.arange(len(entries))
    first[seen.sound] = first[seen.sound][bursts(cameras, seen.times)]
    groups = defaultdict(list)
    for position, entry in zip(first.tolist(), entries, strict=True):
        groups[position].append(entry)
    log.info(
        f"No observation is named, so frames within {BURST_SECONDS} s of each other are taken as "
        f"one: {len(entries):,} samples make {len(groups):,}."
    )
    return list(groups.values())


def with_observations(table: pd.DataFrame, groups: Sequence[Sequence[Sample]]) -> pd.DataFrame:
    """`table` by observation, with its photos' count and names, and the cells that they share."""
    images = [list(dict.fromkeys(sample.photo.name for sample in group)) for group in groups]
    table = table.drop(columns="image")
    name = "observation" if "observation" not in table else "input_observation"
    table.insert(0, name, [group[0].observation or group[0].photo.name for group in groups])
    table = table.assign(photos=list(map(len, images)), images=list(map(" | ".join, images)))
    own = pd.DataFrame([_agreed([sample.columns for sample in group]) for group in groups])
    return with_own_columns(table, own.drop(columns="image", errors="ignore"), ["observation"])


def _agreed(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Each column's cell if it is the same in all `rows`, and else a blank."""
    return {
        name: cell
        if all(str(row.get(name)) == str(cell) for row in rows[1:])
        else ("" if isinstance(cell, str) else None)
        for name, cell in rows[0].items()
    }


class Pooling:
    """A logarithmic opinion pool, in which a photo counts for less the more it repeats others.

    Independent photos multiply their odds, and copies of one photo give that photo's
    probabilities. Unfamiliar photos and blank frames say nothing about what the others show.
    """

    def __init__(self, tree: Taxonomy) -> None:
        self._tree = tree
        names = [FRAME_TYPES.get(name_key(path[-1])) for path in tree.paths]
        blank = [node for node, name in enumerate(names) if name == "blank"]
        self._blank = np.isin(tree.ancestors[:-1], blank).any(axis=1)

    def __call__(self, probabilities: np.ndarray, whitened: np.ndarray) -> np.ndarray:
        """[N] from the photos' `probabilities` [K, N] and `whitened` features [K, D].

        Rows of NaN are left out.
        """
        rows = np.flatnonzero(~np.isnan(probabilities[:, 0]))
        if len(rows) < 2:
            return probabilities[rows[0] if len(rows) else 0]
        rows = rows[:: -(-len(rows) // _MOST_POOLED)]
        mass = self._own_mass(probabilities[rows].astype(float))
        familiar = mass.sum(axis=1)
        mass /= familiar[:, None]
        trust = familiar / familiar.max()
        shown = mass[:, ~self._blank].sum(axis=1) + 1e-30
        presence = trust * shown / (trust * shown).max()

        # The observation is as blank as its least blank frame.
        pooled = mass[(trust * shown).argmax()].copy()
        subjects = mass[:, ~self._blank] / shown[:, None]
        pooled[~self._blank] = pooled[~self._blank].sum() * _log_pool(
            subjects, presence, whitened[rows]
        )
        return self._subtree_sums(pooled * np.average(familiar, weights=trust)).astype(np.float32)

    def _own_mass(self, probabilities: np.ndarray) -> np.ndarray:
        """[K, N] each node's probability less its children's."""
        mass, inner = probabilities.copy(), self._tree.parent != ROOT
        np.subtract.at(mass.T, self._tree.parent[inner], probabilities.T[inner])
        return mass.clip(1e-30)

    def _subtree_sums(self, mass: np.ndarray) -> np.ndarray:
        for nodes in self._tree.slices[:0:-1]:
            np.add.at(mass, self._tree.parent[nodes], mass[nodes].copy())
        return mass.clip(max=1)


def _log_pool(opinions: np.ndarray, presence: np.ndarray, whitened: np.ndarray) -> np.ndarray:
    """[N] from distributions [K, N], each counting for at most its `presence` [K]."""
    unit = whitened / np.linalg.norm(whitened, axis=1, keepdims=True).clip(1e-12)
    overlap = (unit @ unit.T).clip(0, 1) ** _OVERLAP_POWER
    np.fill_diagonal(overlap, 1)
    weights = presence / (overlap @ presence).clip(1)
    weights /= min(weights.sum(), 1)
    # Without this floor, of two photos that contradict each other the surer one would win.
    floor = _OUTLIERS * np.average(opinions, axis=0, weights=weights)
    logits = weights @ np.log(opinions + floor)
    pooled = np.exp(logits - logits.max())
    return pooled / pooled.sum()
