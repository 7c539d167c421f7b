"""What a table, a folder or a benchmark says about its samples, before any photo is opened."""

import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from hrn.data.collection import as_boxes, sample_id
from hrn.data.problems import Problems, some
from hrn.data.readers.columns import (
    find_column,
    header_key,
    infer_levels,
    is_top_level,
    label_candidates,
    named_columns,
    no_such_column,
)
from hrn.data.readers.labels import Labels
from hrn.data.readers.tables import PhotoTable
from hrn.data.samples import Detections, common_folder
from hrn.data.sheets.reading import TABLE_SUFFIXES
from hrn.errors import HrnError
from hrn.images.finding import is_photo_name, no_photos, walk
from hrn.images.photo import Photo, valid_unicode
from hrn.limits import enforce
from hrn.progress import log
from hrn.taxonomy import ROOT, Taxonomy, name_key, positions_by_value

SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}

ADDED_COLUMNS = ("proposed", "confidence", "source")
CHECKED = "checked"
"""The `source` by which a person adopts a row's proposal."""
NOT_A_SUBJECT = "not a subject"
"""The `source` by which a person takes a row out of the data."""

_GROUP_HEADERS = ("group", "group id", "deployment", "deployment id")
_DETECTED_AS = {
    **dict.fromkeys(["person", "people", "human", "humans", "homo", "homo sapiens"], "person"),
    **dict.fromkeys(["vehicle", "vehicles", "car", "truck"], "vehicle"),
}
"""The detector's category for the labels that are no animal."""


@dataclass(frozen=True, eq=False)
class Listing:
    """Every array has an entry per sample."""

    name: str
    table: pd.DataFrame
    """The input as read, every column as text."""
    rows: np.ndarray
    """Positions in `table`."""
    images: np.ndarray
    """The photos as the user named them."""
    sources: np.ndarray
    """What `Photo` opens; None where a row names no photo."""
    boxes: np.ndarray
    """[P, 4]; NaN for a whole photo."""
    observations: np.ndarray
    """The name of each sample's observation, or an empty one."""
    labels: Labels
    problems: Problems
    splits: np.ndarray | None = None
    """`train`, `val` or `test`, if the input names a split."""
    groups: tuple[np.ndarray, ...] = ()
    """The names in each other column whose rows must stay together."""
    checked: Labels | None = None
    """Proposals that a person has adopted. They replace their rows' labels; the rest are blank."""
    label_columns: tuple[str, ...] = ()
    """The columns that `labels` come from."""

    @classmethod
    def of_files(
        cls,
        name: str,
        table: pd.DataFrame,
        sources: np.ndarray,
        labels: Labels,
        problems: Problems,
        splits: np.ndarray | None,
    ) -> Self:
        """Whole photos, as a `label_table` lists them."""
        count, images = len(table), table["image"].to_numpy()
        boxes, unnamed = np.full((count, 4), np.nan), np.full(count, "", object)
        listing = cls(
            name, table, np.arange(count), images, sources, boxes, unnamed, labels, problems
        )
        return replace(listing, splits=splits, label_columns=tuple(labels.levels))

    @cached_property
    def photos(self) -> list[Photo]:
        rows = zip(self.sources, as_boxes(self.boxes), strict=True)
        return [Photo("" if source is None else source, box=box) for source, box in rows]

    @cached_property
    def ids(self) -> list[str]:
        seen: Counter[str] = Counter()
        rows = zip(self.images, self.photos, strict=True)
        return [sample_id(image, photo.box, seen) for image, photo in rows]

    def take(self, at: np.ndarray) -> Self:
        """The samples at some positions, which may repeat. Their problems still come together."""
        return replace(
            self,
            rows=self.rows[at],
            images=self.images[at],
            sources=self.sources[at],
            boxes=self.boxes[at],
            observations=self.observations[at],
            labels=self.labels.take(at),
            problems=replace(self.problems, places=self.problems.places[at]),
            splits=None if self.splits is None else self.splits[at],
            groups=tuple(names[at] for names in self.groups),
            checked=self.checked and self.checked.take(at),
        )

    def with_boxes(self, detections: Detections) -> Self:
        """A sample for each detection in the photos that have no box yet.

        A frame's label goes only to the detections that it can mean: a deer's not to a hiker's.
        """
        folder, positions, boxes = common_folder(self.sources), [], []
        meant = [
            next(filter(None, map(_DETECTED_AS.get, map(name_key, path))), "animal" if path else "")
            for path in self.labels.paths
        ]
        for at, (photo, code) in enumerate(zip(self.photos, self.labels.codes, strict=True)):
            found = [] if photo.box else detections.find(self.sources[at], folder)
            kept = [
                box
                for category, box in found
                if meant[code] in ("", _DETECTED_AS.get(category, "animal"))
            ]
            boxes += kept or [self.boxes[at]]
            positions += [at] * max(len(kept), 1)
        detections.report()
        return replace(self.take(np.array(positions)), boxes=np.array(boxes))

    def subjects(self) -> Self:
        """Without the samples that a person has marked as showing nothing to classify."""
        marked = (_proposals(self.table)[1] == NOT_A_SUBJECT).to_numpy(bool)[self.rows]
        if marked.all():
            raise HrnError(f"Every row of {self.problems.file} is marked '{NOT_A_SUBJECT}'.")
        return self.take(np.flatnonzero(~marked)) if marked.any() else self

    def nodes_in(self, tree: Taxonomy) -> np.ndarray:
        """[P] each row's node. A label that is no node, or several, is an error, and `ROOT`."""
        nodes = self.labels.match(tree, self.problems)
        if self.checked is None:
            return nodes
        adopted = self.checked.match(tree, self.problems)
        return np.where(adopted == ROOT, nodes, adopted)

    def known_nodes_in(self, tree: Taxonomy) -> tuple[np.ndarray, np.ndarray]:
        """[P] each row's node or its deepest ancestor in `tree`, and [P] which are ancestors."""
        nodes, unknown = self.labels.match_known(tree, self.problems)
        if self.checked is None:
            return nodes, unknown
        adopted, cut = self.checked.match_known(tree, self.problems)
        return np.where(adopted == ROOT, nodes, adopted), np.where(adopted == ROOT, unknown, cut)


def label_table(images: np.ndarray, labels: Labels, splits: np.ndarray | None) -> pd.DataFrame:
    """The table that says the same as a folder or a benchmark's lists."""
    width = len(labels.levels)
    names = np.array([(*path, *[""] * width)[:width] for path in labels.paths], dtype=object)
    columns = {"image": images, **dict(zip(labels.levels, names[labels.codes].T, strict=True))}
    return pd.DataFrame(columns if splits is None else {**columns, "split": splits}, dtype=object)


def list_folder(folder: Path, levels: Sequence[str]) -> Listing:
    photos: list[tuple[str, ...]] = []
    others: list[tuple[str, ...]] = []
    for file in walk(folder):
        (photos if is_photo_name(file.name) else others).append(file.parts[len(folder.parts) :])
        enforce("rows", len(photos), folder)
    if not photos:
        raise no_photos(folder)
    files = np.array(["/".join(parts) for parts in photos], dtype=object)
    images = np.array(list(map(valid_unicode, files)), dtype=object)
    paths = [parts[:-1] for parts in photos]
    splits = None
    if _has_split_folders(folder, {path[0] for path in paths if path}):
        splits = np.array([SPLITS[path[0].lower()] if path else "train" for path in paths], object)
        paths = [path[1:] for path in paths]
    labels = Labels.from_paths(paths, levels)
    place = valid_unicode(str(folder))
    problems = Problems(place, f"{place}/" + images)
    _report_others(folder, others, problems)
    table, sources = label_table(images, labels, splits), f"{folder.absolute()}/" + files
    return Listing.of_files(
        valid_unicode(folder.resolve().name), table, sources, labels, problems, splits
    )


def _has_split_folders(folder: Path, tops: set[str]) -> bool:
    """Whether the top folders are splits. A lone `train` among others is a kind of vehicle."""
    splits = {top for top in tops if top.lower() in SPLITS}
    if len(splits) > 1 and splits != tops:
        raise HrnError(
            f"{folder} has {some(sorted(tops - splits))} beside {' and '.join(sorted(splits))}. "
            "Move every photo into one of the splits, or out of this folder."
        )
    return bool(splits) and splits == tops


def _report_others(folder: Path, others: list[tuple[str, ...]], problems: Problems) -> None:
    for name, *deeper in others:
        if not deeper and name.lower().endswith(TABLE_SUFFIXES):
            problems.warn(
                "unused-table",
                f"Labels come from the subfolders. To use the table, pass {folder / name}.",
            )
    if skipped := [valid_unicode("/".join(parts)) for parts in others if len(parts) > 1]:
        problems.warn("not-photos", f"Left out, as their names are not photos': {some(skipped)}.")


def list_table(
    name: str, found: PhotoTable, tree: Taxonomy | None, levels: Sequence[str]
) -> Listing:
    table, problems, file = found.table, found.problems, found.problems.file
    known = (
        found.levels
        if found.levels is not None or levels
        else _labellers_levels(table, found.column)
    )
    if known is None:
        _report_unchecked(table, levels, problems)
    # `--levels group,species` makes `group` a level.
    claimed = set(map(header_key, [*(known or levels), *(tree.levels if tree else ())]))
    split, *groups = (
        None if header_key(role) in claimed else find_column(table, role, file)
        for role in ("split", *_GROUP_HEADERS)
    )
    subjects = [name for name in found.observation_columns() if header_key(name) not in claimed]
    roles = [found.column, split, *groups, *subjects, *found.box_columns()]
    others = table.drop(columns=list(filter(None, roles)))
    columns, names = (
        (known, ()) if known is not None else _label_columns(others, file, tree, levels)
    )
    if (
        groups[0]
        and columns
        and not (known or levels or tree)
        and is_top_level(table[groups[0]], table[columns[0]])
    ):
        # As a group of photos, it would put each class on one side and leave nothing to score.
        log.info(
            f"{file}: '{groups[0]}' sorts the classes, so it is read as the top level. If it means "
            f"photos that must stay together, pass --levels {shlex.quote(','.join(columns))}"
        )
        columns, groups = [groups[0], *columns], groups[1:]
    checked = checked_proposals(table)
    return Listing(
        name=valid_unicode(name),
        table=found.own_columns.reset_index(drop=True),
        rows=np.arange(len(table)),
        images=table[found.column].to_numpy(object),
        sources=found.sources,
        boxes=found.boxes(),
        observations=found.names_in(subjects[0]) if subjects else np.full(len(table), "", object),
        labels=Labels.from_columns(table[columns], names),
        problems=problems,
        splits=_read_splits(table[split], problems) if split else None,
        groups=tuple(map(found.names_in, filter(None, [*subjects[1:], *groups]))),
        checked=Labels.from_columns(checked.to_frame()) if (checked != "").any() else None,
        label_columns=tuple(columns),
    )


def _labellers_levels(table: pd.DataFrame, photos: str) -> list[str] | None:
    """The levels of a table that `hrn label` wrote: between the photo and the columns it adds."""
    names = list(table.columns)
    for at in range(2, len(names)):
        if names[0] == photos and names[at : at + 3] == ["source", "proposed", "confidence"]:
            return names[1:at]
    return None


def _label_columns(
    table: pd.DataFrame, file: str, tree: Taxonomy | None, levels: Sequence[str]
) -> tuple[list[str], Sequence[str]]:
    """The columns that hold labels, and the levels' names if these are not the columns'."""
    if levels and any(find_column(table, level, file) for level in levels):
        return named_columns(table, levels, file), ()
    if levels:  # They name no column, so they name the levels within the one column of labels.
        if len(columns := label_candidates(table, file)) > 1:
            raise no_such_column(table, levels[0], file)
        return columns, levels
    if tree and find_column(table, tree.levels[-1], file):
        return [column for name in tree.levels if (column := find_column(table, name, file))], ()
    return infer_levels(table, file) if label_candidates(table, file) else [], ()


def _read_splits(column: pd.Series, problems: Problems) -> np.ndarray:
    codes, names = pd.factorize(column)
    keys = ("train" if key in ("", "na") else key for key in map(name_key, names))
    splits = np.array([SPLITS.get(key, "") for key in keys], dtype=object)
    for code, positions in positions_by_value(codes, splits[codes] == "").items():
        message = f"Unknown split '{names[code]}'. Write train, val or test; a blank is train."
        problems.error("unknown-split", message, positions)
    return splits[codes]


def checked_proposals(table: pd.DataFrame) -> pd.Series:
    """Each row's `proposed` path where a person has checked it, and else a blank."""
    proposed, source = _proposals(table)
    return proposed.where(source == CHECKED, "")


def _report_unchecked(table: pd.DataFrame, levels: Sequence[str], problems: Problems) -> None:
    """Guesses are never labels: they would be scored as the truth, and add nothing to training."""
    proposed, source = _proposals(table)
    fix = f"To adopt a proposal that you have checked, change its source to '{CHECKED}'."
    guesses = np.flatnonzero((proposed != "") & (source != CHECKED))
    if len(guesses) and "proposed" in map(header_key, levels):
        raise HrnError(
            f"{problems.file}: 'proposed' holds a model's guesses, and none of the given labels. "
            f"Name the original levels. {fix}"
        )
    if len(guesses):
        message = f"These proposals are not read, as training infers leaves itself. {fix}"
        problems.warn("unchecked-proposal", message, guesses)


def _proposals(table: pd.DataFrame) -> tuple[pd.Series, pd.Series]:
    """The `proposed` and `source` columns of `hrn refine` and `hrn label`, or blanks."""
    places = {header_key(name): at for at, name in enumerate(table.columns)}
    if not {"proposed", "source"} <= places.keys():
        return (blank := pd.Series("", table.index, dtype="str")), blank
    proposed, source = (table.iloc[:, places[name]] for name in ("proposed", "source"))
    return proposed, source.map(cache(name_key))
