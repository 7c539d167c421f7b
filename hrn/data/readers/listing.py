"""What a table, a folder or a benchmark says about its photos, before anything is checked."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

from hrn.data.problems import Problems, some
from hrn.data.readers.columns import header_key
from hrn.data.readers.labels import Labels
from hrn.data.sheets.reading import TABLE_SUFFIXES
from hrn.errors import HrnError
from hrn.images.finding import is_photo_name, no_photos, walk
from hrn.limits import enforce
from hrn.taxonomy import ROOT, Taxonomy, name_key

SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}


@dataclass(frozen=True, eq=False)
class Listing:
    """Every array has an entry per row of `table`."""

    name: str
    table: pd.DataFrame
    """The input as read, every column as text."""
    images: np.ndarray
    """The photos as the user named them."""
    sources: np.ndarray
    """What `Photo` opens; None where a row names no photo."""
    labels: Labels
    problems: Problems
    splits: np.ndarray | None = None
    """`train`, `val` or `test`, if the input names a split."""
    groups: np.ndarray | None = None
    """The name of each row's group, or an empty one, if the input has groups."""
    checked: Labels | None = None
    """Proposals that a person has adopted. They replace their rows' labels; the rest are blank."""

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
    images = np.array(["/".join(parts) for parts in photos], dtype=object)
    paths = [parts[:-1] for parts in photos]
    splits = None
    if _has_split_folders(folder, {path[0] for path in paths if path}):
        splits = np.array([SPLITS[path[0].lower()] if path else "train" for path in paths], object)
        paths = [path[1:] for path in paths]
    labels = Labels.from_paths(paths, levels)
    problems = Problems(str(folder), f"{folder}/" + images)
    _report_others(folder, others, problems)
    return Listing(
        name=folder.resolve().name,
        table=label_table(images, labels, splits),
        images=images,
        sources=f"{folder.absolute()}/" + images,
        labels=labels,
        problems=problems,
        splits=splits,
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
    if skipped := ["/".join(parts) for parts in others if len(parts) > 1]:
        problems.warn("not-photos", f"Left out, as their names are not photos': {some(skipped)}.")


ADDED_COLUMNS = ("proposed", "confidence", "source")
CHECKED = "checked"
"""The `source` by which a person adopts a row's proposal."""


def checked_proposals(table: pd.DataFrame) -> pd.Series:
    """Each row's `proposed` path where it is checked, and else a blank."""
    proposed, is_checked = _proposals(table)
    return proposed.where(is_checked, "")


def report_unchecked(table: pd.DataFrame, levels: Sequence[str], problems: Problems) -> None:
    """Guesses are never labels: they would be scored as the truth, and add nothing to training."""
    proposed, is_checked = _proposals(table)
    fix = f"To adopt a proposal that you have checked, change its source to '{CHECKED}'."
    guesses = np.flatnonzero((proposed != "") & ~is_checked)
    if len(guesses) and "proposed" in map(header_key, levels):
        raise HrnError(
            f"{problems.file}: 'proposed' holds a model's guesses, and none of the given labels. "
            f"Name the original levels. {fix}"
        )
    if len(guesses):
        message = f"These proposals are not read, as training infers leaves itself. {fix}"
        problems.warn("unchecked-proposal", message, guesses)


def _proposals(table: pd.DataFrame) -> tuple[pd.Series, pd.Series]:
    """The `proposed` column and which rows are checked; blanks for any other table."""
    places = {header_key(name): at for at, name in enumerate(table.columns)}
    if not {"proposed", "source"} <= places.keys():
        return pd.Series("", table.index, dtype=object), pd.Series(False, table.index)
    proposed, source = (table.iloc[:, places[name]] for name in ("proposed", "source"))
    return proposed, source.map(cache(name_key)) == CHECKED
