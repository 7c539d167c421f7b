"""`split.csv`: which photos a run learned from, so that none of them is ever scored."""

from pathlib import Path, PurePath

import numpy as np
import pandas as pd

from hrn.data.collection import Collection
from hrn.data.read import Data, Levels, read_for_scoring
from hrn.data.sheets.reading import read_sheet
from hrn.errors import HrnError
from hrn.images.photo import IN_MEMORY, Photo
from hrn.progress import log
from hrn.runs import Run, read_json
from hrn.taxonomy import ROOT, Taxonomy


def split_table(collection: Collection) -> pd.DataFrame:
    """A label table that hrn reads like any other, with a fingerprint of each photo's content."""
    return pd.DataFrame(
        {
            "image": [photo.name for photo in collection.photos],
            "label": list(map(collection.tree.full_name, collection.nodes)),
            "split": collection.table["split"],
            "fingerprint": list(map(_fingerprint, collection.photos)),
        }
    )


def require_same_split(table: pd.DataFrame, path: Path) -> None:
    """A run can be resumed only on the photos and labels that it started with."""
    saved = read_sheet(path)
    for column in ("fingerprint", "label", "split"):
        if column in saved and list(saved[column]) != list(table[column]):
            raise HrnError(
                f"The photos or their labels have changed since {path.parent} started, so it "
                "cannot be resumed. Start a new run; cached features are used again."
            )


def photos_to_score(
    tree: Taxonomy, run: Run | None, dataset: str | None, data: Data | None, levels: Levels | None
) -> tuple[Collection, int]:
    """The photos that `evaluate` scores, and how many have a label that `tree` lacks."""
    if run is None or not run.split.is_file():
        if dataset is None and data is None:
            raise HrnError("This model has no test split with it. Give --data or --dataset.")
        return read_for_scoring(tree, dataset=dataset, data=data, levels=levels)
    if data is None:
        dataset = dataset or read_json(run.config).get("dataset")
    if data is None and dataset is None:
        return _own_test_split(tree, run), 0
    test, unknown = read_for_scoring(tree, dataset=dataset, data=data, levels=levels)
    return _without_learned(test, run.split), unknown


def _own_test_split(tree: Taxonomy, run: Run) -> Collection:
    saved = read_sheet(run.split).query("split == 'test'")
    if saved.empty:
        raise HrnError(f"{run.folder} held out no photos. Give --data or --dataset.")
    if saved["image"].isin(IN_MEMORY).any():
        raise HrnError(f"{run.folder} was trained on pictures in memory. Pass them as data.")
    nodes = {tree.full_name(node): node for node in range(ROOT, len(tree))}
    table = pd.DataFrame({"image": saved["image"], "source": saved["image"]}).assign(
        node=saved["label"].map(nodes), split="test", degraded=False
    )
    return Collection(tree, table.reset_index(drop=True), read_json(run.metrics)["data"])


def _without_learned(test: Collection, path: Path) -> Collection:
    """`test` without the photos that the run's `split.csv` lists only as train or val.

    A benchmark's official test split stays whole, even where it repeats a training photo.
    """
    saved = read_sheet(path)
    learned = set(saved["fingerprint"]) - set(saved.loc[saved["split"] == "test", "fingerprint"])
    names = {PurePath(name).name for name in saved.loc[saved["fingerprint"].isin(learned), "image"]}

    def is_learned(photo: Photo) -> bool:
        if _fingerprint(photo) in learned:
            return True
        return PurePath(photo.name).name in names and _other_fingerprint(photo) in learned

    fresh = ~np.array(list(map(is_learned, test.photos)), bool)
    if not fresh.any():
        raise HrnError(f"The model learned from every photo in {test.name}. Score other photos.")
    if not fresh.all():
        log.warning(f"{(~fresh).sum():,} photos are not scored: the model learned from them.")
    return test.select(fresh)


def _fingerprint(photo: Photo) -> str:
    # The letter keeps a spreadsheet from taking one for a number.
    return f"x{photo.fingerprint().hex()}"


def _other_fingerprint(photo: Photo) -> str | None:
    """A file's as a PIL image, or a PIL image's as its file: a run may have learned either."""
    if isinstance(photo.source, str | Path):
        return _fingerprint(Photo(photo.open()))
    return _fingerprint(Photo(photo.name)) if Path(photo.name).is_file() else None
