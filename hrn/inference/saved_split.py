"""`split.csv`: which photos a run learned from, so that none of them is ever scored."""

from base64 import b64decode, b64encode
from collections import defaultdict
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import pandas as pd

from hrn.data.collection import BOX_COLUMNS, Collection
from hrn.data.problems import Problems, some
from hrn.data.read import Data, Levels, read_for_scoring
from hrn.data.sheets.reading import read_sheet
from hrn.data.sheets.writing import write_csv
from hrn.data.similarity import nearest_copies
from hrn.data.survey import THUMBNAIL_SIDE, survey
from hrn.errors import HrnError
from hrn.images.finding import is_photo_name, locate
from hrn.images.photo import IN_MEMORY, Box, Photo
from hrn.progress import log
from hrn.runs import Run, read_json
from hrn.taxonomy import ROOT, Taxonomy


def split_table(collection: Collection) -> pd.DataFrame:
    """A label table that hrn reads like any other, with two marks of each sample's content.

    The fingerprint knows the very file again, and the thumbnail one that was saved anew.
    """
    photos = collection.photos
    boxes = collection.table.reindex(columns=BOX_COLUMNS).dropna(axis=1, how="all")
    sets = collection.table.filter(["observation", "group"])
    return pd.DataFrame(
        {
            "image": [photo.name for photo in photos],
            "label": list(map(collection.tree.full_name, collection.nodes)),
            "split": collection.table["split"],
            **boxes,
            **{name: numbers for name, numbers in sets.items() if not numbers.is_unique},
            "fingerprint": list(map(_fingerprint, photos)),
            "thumbnail": [f"x{b64encode(grey).decode()}" for grey in _look_at(photos)[0]],
        }
    )


def record_split(collection: Collection, run: Run) -> None:
    """Write `split.csv`. A run that has one goes on only with the same photos and labels."""
    table = split_table(collection)
    if not run.split.exists():
        write_csv([table], run.split)
        return
    saved = read_sheet(run.split)
    for column in ("fingerprint", "label", "split"):
        if column in saved and list(saved[column]) != list(table[column]):
            raise HrnError(
                f"The photos or their labels have changed since {run.folder} started, so it "
                "cannot be resumed. Start a new run; cached features are used again."
            )


def photos_to_score(
    tree: Taxonomy,
    run: Run | None,
    dataset: str | None,
    data: Data | None,
    levels: Levels | None,
    **reading: Any,
) -> tuple[Collection, int]:
    """The labelled samples that `evaluate` scores, and how many have a label that `tree` lacks.

    `reading` holds the further options of `read_for_scoring`.
    """
    if run is None or not run.split.is_file():
        if dataset is None and data is None:
            raise HrnError("This model has no test split with it. Give --data or --dataset.")
        log.warning(
            "This model is not in its run folder, so hrn cannot tell whether it learned from "
            "these photos. If it did, the figures are too high."
        )
        return read_for_scoring(tree, dataset=dataset, data=data, levels=levels, **reading)
    if data is None:
        dataset = dataset or read_json(run.config).get("dataset")
    if data is None and dataset is None:
        return _own_test_split(tree, run, reading.get("skip_unreadable", False)), 0
    test, unknown = read_for_scoring(tree, dataset=dataset, data=data, levels=levels, **reading)
    return _without_learned(test, _Saved(tree, run)), unknown


class _Saved:
    """The samples of a run's `split.csv`."""

    def __init__(self, tree: Taxonomy, run: Run) -> None:
        self.table = table = read_sheet(run.split).reset_index(drop=True)
        self.tested = (table["split"] == "test").to_numpy(bool)
        nodes = {tree.full_name(node): node for node in range(ROOT, len(tree))}
        samples = table.reindex(columns=BOX_COLUMNS).apply(pd.to_numeric, errors="coerce")
        samples = samples.assign(
            id=table.index.map(str),
            image=table["image"],
            source=pd.Series(locate(table["image"].tolist(), run.folder), dtype=object),
            node=table["label"].map(nodes),
            split=table["split"],
            **{
                name: pd.factorize(table.get(name, table.index))[0]
                for name in ("observation", "group")
            },
            degraded=False,
        )
        self.collection = Collection(tree, samples, "")

    def thumbnails(self) -> tuple[np.ndarray, np.ndarray]:
        """[P, pixels] uint8, and [P] which are known.

        A run from before thumbnails were saved has those of the files that are still as they were.
        """
        if "thumbnail" in self.table:
            pixels = b"".join(b64decode(text[1:]) for text in self.table["thumbnail"])
            greys = np.frombuffer(pixels, np.uint8).reshape(len(self.table), -1)
            return greys, np.ones(len(greys), bool)
        greys, known = _look_at(photos := self.collection.photos)
        for at in np.flatnonzero(known):
            known[at] = _fingerprint(photos[at]) == self.table["fingerprint"].iloc[at]
        return greys, known


def _own_test_split(tree: Taxonomy, run: Run, skip_unreadable: bool) -> Collection:
    """The held-out samples, but for those whose file now shows another picture."""
    saved = _Saved(tree, run)
    rows = np.flatnonzero(saved.tested)
    if (saved.collection.nodes[rows] == ROOT).all():
        raise HrnError(f"{run.folder} held out no photos. Give --data or --dataset.")
    test = replace(saved.collection.select(rows), name=read_json(run.metrics)["data"])
    if test.table["image"].isin(IN_MEMORY).any():
        raise HrnError(f"{run.folder} was trained on pictures in memory. Pass them as data.")
    problems = Problems(str(run.split), rows + 2)
    sound = survey(photos := test.photos, problems, skip_unreadable=skip_unreadable).sound
    problems.settle()
    marks = zip(photos, sound, saved.table["fingerprint"].iloc[rows], strict=True)
    same = np.array([readable and _fingerprint(photo) == mark for photo, readable, mark in marks])
    if "thumbnail" in saved.table and (changed := np.flatnonzero(sound & ~same)).size:
        now = _look_at([photos[at] for at in changed])[0]
        nearest, _, is_copy = nearest_copies(now, saved.thumbnails()[0])
        same[changed] = is_copy & (nearest == rows[changed])
    if not same.any():
        raise HrnError(
            f"Every test photo of {run.folder} has changed since it was trained, so its labels "
            "may not hold. Give --data."
        )
    if replaced := test.table["image"][sound & ~same].tolist():
        log.warning(
            f"{len(replaced):,} test photos have changed since training, and are not scored: "
            f"{some(replaced)}."
        )
    return test.select(same)


def _without_learned(test: Collection, saved: _Saved) -> Collection:
    """`test` without the photos that the run lists only as train or val, even if saved anew.

    A benchmark's official test split stays whole, even where it repeats a training photo.
    """
    marks, photos = saved.table["fingerprint"], test.photos
    tested = set(marks[saved.tested])
    learned = set(marks) - tested
    boxes: dict[str, set[Box | None]] = defaultdict(set)
    for photo in saved.collection.select(marks.isin(learned).to_numpy(bool)).photos:
        boxes[PurePath(photo.name).name].add(photo.box)

    def is_learned(photo: Photo) -> bool:
        """Whether this sample was learned, or its whole frame, or another box in that frame."""
        known = boxes.get(PurePath(photo.name).name, set())
        others = {None, *known} if isinstance(photo.source, str) else set()
        if any(_fingerprint(replace(photo, box=box)) in learned for box in {photo.box, *others}):
            return True
        return bool(known) and _other_fingerprint(photo) in learned

    fresh = ~np.array(list(map(is_learned, photos)), bool)
    unmatched = [at for at in np.flatnonzero(fresh) if _fingerprint(photos[at]) not in tested]
    if unmatched and not test.complete:
        fresh[unmatched] = ~_saved_anew([photos[at] for at in unmatched], saved)
    if not fresh.any():
        raise HrnError(f"The model learned from every photo in {test.name}. Score other photos.")
    if not fresh.all():
        log.warning(f"{(~fresh).sum():,} photos are not scored: the model learned from them.")
    return test.select(fresh)


def _saved_anew(photos: list[Photo], saved: _Saved) -> np.ndarray:
    """[P] which photos are learned ones, resized or compressed again. Warns where it is unsure."""
    greys, known = saved.thumbnails()
    if gone := (~known & ~saved.tested).sum():
        log.warning(
            f"{gone:,} of the photos that this run learned from have changed or moved, so hrn "
            "cannot tell whether copies of them are scored here."
        )
    if not known.any():
        return np.zeros(len(photos), bool)
    nearest, is_alike, is_copy = nearest_copies(_look_at(photos)[0], greys[known])
    nearest = np.flatnonzero(known)[nearest]
    # Of all the run's photos, the one of the same name is not the most alike by chance.
    names = zip(photos, saved.table["image"].iloc[nearest], strict=True)
    is_alike &= [is_photo_name(b) and PurePath(a.name).stem == PurePath(b).stem for a, b in names]
    is_copy |= is_alike
    if 0.5 < is_copy.mean() < 1:
        log.warning(
            "Most of these photos are the run's own, saved again, and hrn cannot tell whether "
            "the others are too. If they are, the figures are too high."
        )
    return is_copy & ~saved.tested[nearest]


def _look_at(photos: list[Photo]) -> tuple[np.ndarray, np.ndarray]:
    """[P, pixels] uint8 grey thumbnails, and [P] which photos can be read."""
    found = survey(photos, Problems("", np.arange(len(photos))))
    greys = np.zeros((len(photos), THUMBNAIL_SIDE**2), np.uint8)
    totals = found.thumbnails.sum(axis=3, dtype=np.uint16).reshape(-1, THUMBNAIL_SIDE**2)
    greys[found.sound] = totals // 3
    return greys, found.sound


def _fingerprint(photo: Photo) -> str:
    # The letter keeps a spreadsheet from taking one for a number.
    return f"x{photo.fingerprint().hex()}"


def _other_fingerprint(photo: Photo) -> str | None:
    """A file's as a PIL image, or a PIL image's as its file: a run may have learned either."""
    if isinstance(photo.source, str | Path):
        return _fingerprint(Photo(Photo(photo.source).open(), box=photo.box))
    return _fingerprint(Photo(photo.name, box=photo.box)) if Path(photo.name).is_file() else None
