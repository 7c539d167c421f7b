"""Reading a folder of photos, in which the path to each photo is its label."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hrn.data.problems import Problems, some
from hrn.data.readers.labels import Labels
from hrn.data.readers.listing import SPLITS, Listing, label_table
from hrn.data.sheets.reading import TABLE_SUFFIXES
from hrn.errors import HrnError
from hrn.images.finding import is_photo_name, no_photos, walk
from hrn.limits import enforce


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
