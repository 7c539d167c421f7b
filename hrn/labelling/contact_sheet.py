"""One offline page on which a person checks proposals and doubted labels against known photos."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor

from hrn import progress
from hrn.data.collection import Collection
from hrn.errors import printable
from hrn.fitting.head import HeadFitter
from hrn.fitting.self_training import fit_whitening
from hrn.fitting.whitening import Whitening
from hrn.labelling.proposals import Proposals
from hrn.labelling.suspects import Suspects
from hrn.models.pseudo_labels import PseudoLabels
from hrn.reports.pages import write_page
from hrn.reports.report import thumbnails
from hrn.taxonomy import ROOT

SHEET_SIZE = 200

_ALIKE = 2
"""How many labelled photos stand on each side of a question."""


class Shot(NamedTuple):
    name: str
    label: str
    picture: Image.Image


class Entry(NamedTuple):
    """A photo, a leaf that the model suggests for it, and the labelled photos to judge that by."""

    photo: Shot
    suggestion: str
    chance: float
    agreeing: list[Shot]
    """The nearest photos labelled with the suggested leaf."""
    rivals: list[Shot]
    """The nearest with any other leaf under the photo's label."""


def write_contact_sheet(
    path: Path,
    given: Collection,
    photos: HeadFitter,
    proposals: Proposals,
    suspects: Suspects,
    method: str,
    size: int = SHEET_SIZE,
) -> None:
    """Each section shows its first `size` photos: those most likely to need a correction."""
    leaves, confidence = proposals
    least_sure = np.argsort(confidence, kind="stable")
    proposed = least_sure[leaves[least_sure] != ROOT]
    unplaced = np.flatnonzero((leaves == ROOT) & ~given.tree.at_leaf(given.nodes))
    questions = {
        "proposals": (proposed, leaves[proposed], confidence[proposed]),
        "suspects": suspects,
        "unplaced": (unplaced, leaves[unplaced], confidence[unplaced]),
    }
    album, sections = _Album(given, photos), {}
    for name, columns in questions.items():
        shown = list(zip(*(column[:size] for column in columns), strict=True))
        tracked = progress.track(shown, "Drawing the contact sheet", len(shown))
        entries = [album.entry(*question) for question in tracked]
        sections[name] = {"entries": entries, "total": len(columns[0])}
    write_page(
        path, "contact_sheet.html", data=given.name, photos=len(given), method=method, **sections
    )


@dataclass(frozen=True, eq=False)
class _Album:
    """Finds the photos with a given leaf label that are most like a photo."""

    given: Collection
    photos: HeadFitter

    def entry(self, row: int, leaf: int, chance: float) -> Entry:
        tree, labels = self.given.tree, self._labels
        cosines = (self._known_directions @ self._directions(np.array([row]))[0]).numpy()
        nearest = self._known[np.argsort(-cosines)]
        nearest = nearest[nearest != row]
        agrees = labels[nearest] == leaf
        rival = tree.contains(labels[row], labels[nearest]) & ~agrees
        agreeing = nearest[agrees][:_ALIKE]
        rivals = nearest[rival][: _ALIKE if len(agreeing) else 2 * _ALIKE]
        (photo,), *others = map(self._shots, (np.array([row]), agreeing, rivals))
        return Entry(photo, tree.name(leaf), chance, *others)

    @cached_property
    def _labels(self) -> np.ndarray:
        return self.given.nodes

    @cached_property
    def _known(self) -> np.ndarray:
        return np.flatnonzero(self.given.tree.at_leaf(self._labels))

    @cached_property
    def _known_directions(self) -> Tensor:
        return self._directions(self._known)

    @cached_property
    def _whitening(self) -> Whitening:
        """Without their whitening, pose and background would decide which photos are near."""
        targets = PseudoLabels.as_given(self.photos.labels)
        return fit_whitening(self.given.tree, self.photos.pca.points, targets)

    def _directions(self, rows: np.ndarray) -> Tensor:
        return self._whitening.directions(self.photos.pca.points[rows])

    def _shots(self, rows: np.ndarray) -> list[Shot]:
        pictures = zip(thumbnails(self.given, rows), self._labels[rows], strict=True)
        return [
            Shot(printable(name), self.given.tree.name(label), picture)
            for (name, picture), label in pictures
        ]
