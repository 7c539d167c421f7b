"""The one way in: from a benchmark, a table, an export or a folder to a checked `Collection`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from hrn.data.collection import BOX_COLUMNS, Collection
from hrn.data.problems import Problems
from hrn.data.readers.columns import parse_levels
from hrn.data.readers.listing import Listing, list_folder, list_table
from hrn.data.readers.tables import PhotoTable
from hrn.data.readers.taxonomies import read_taxonomy
from hrn.data.samples import Detections
from hrn.data.splits import LEFT_OUT, Ties, draw, find_conflicts, scored_as_test, seal
from hrn.data.survey import Survey, survey
from hrn.data.tree_checks import check_counts, check_names
from hrn.errors import HrnError
from hrn.files import user_path
from hrn.images.finding import is_photo_name
from hrn.progress import log
from hrn.taxonomy import ROOT, Taxonomy

type Data = str | Path | pd.DataFrame
TreeSource = str | Path | Taxonomy
Levels = str | Sequence[str]
Names = str | Sequence[str]

TEST_FRACTION = 0.2


def read_collection(
    *,
    dataset: str | None = None,
    data: Data | None = None,
    taxonomy: TreeSource | None = None,
    levels: Levels | None = None,
    test_fraction: float = TEST_FRACTION,
    seed: int = 0,
    boxes: str | Path | None = None,
    skip_unreadable: bool = False,
    keep_names: Names | None = None,
) -> Collection:
    """Read and check photos to train on. Warnings are logged, and all errors raised as one.

    `boxes` is MegaDetector's JSON. `keep_names` are real classes that look like placeholders.
    """
    _require_one(dataset, data, boxes)
    if not 0 <= test_fraction < 1:
        raise HrnError(f"--test-fraction is a share from 0 to below 1, not {test_fraction}.")
    if dataset is not None:
        if test_fraction != TEST_FRACTION:
            log.warning("--test-fraction does not apply: a benchmark keeps its official split.")
        return _read_benchmark(dataset, taxonomy)
    collection, problems = inspect(
        data, taxonomy, levels, test_fraction, seed, boxes, skip_unreadable, keep_names
    )
    problems.settle()
    return collection


def read_listing(
    data: Data,
    tree: Taxonomy | None = None,
    levels: Levels | None = None,
    boxes: str | Path | None = None,
    keep_names: Names | None = None,
) -> Listing:
    """A user's samples and their labels, if they have any. No photo is opened."""
    names = parse_levels(levels)
    if isinstance(data, pd.DataFrame):
        listing = list_table("photos", PhotoTable.from_frame(data, names), tree, names)
    elif not isinstance(data, str | Path):
        raise HrnError(f"data is a path or a DataFrame, not a {type(data).__name__}.")
    elif not (path := user_path(data)).is_dir() and is_photo_name(path.name):
        raise HrnError(f"{path} is one photo. Give a label table, or a folder of photos.")
    elif table := PhotoTable.from_path(path, names):
        named = path.absolute().parent if path.stem.lower() == "labels" else path.resolve()
        listing = list_table(named.name if named.is_dir() else path.stem, table, tree, names)
    else:
        listing = list_folder(path, names)
    keep = keep_names.split(",") if isinstance(keep_names, str) else keep_names or ()
    listing = replace(listing, labels=listing.labels.identified(tree, keep, listing.problems))
    return listing if boxes is None else listing.with_boxes(Detections(boxes))


def inspect(
    data: Data,
    taxonomy: TreeSource | None,
    levels: Levels | None,
    test_fraction: float = TEST_FRACTION,
    seed: int = 0,
    boxes: str | Path | None = None,
    skip_unreadable: bool = False,
    keep_names: Names | None = None,
) -> tuple[Collection, Problems]:
    """A user's samples, as far as they can be read, and all that is wrong with them."""
    given = None if taxonomy is None else read_taxonomy(taxonomy, levels)
    listing = read_listing(data, given, levels, boxes, keep_names).subjects()
    tree = given or _own_tree(listing)
    nodes = listing.nodes_in(tree)
    photos = survey(listing.photos, listing.problems, skip_unreadable=skip_unreadable)
    if skip_unreadable and not photos.sound.all() and not listing.problems.errors:
        listing, photos = _readable(listing, photos)
        tree = given or _own_tree(listing)
        nodes = listing.nodes_in(tree)
    check_names(tree, nodes, listing.problems)
    ties = Ties.find(listing, photos)
    conflicted = find_conflicts(listing, tree, nodes, ties)
    collection = _collect(listing, tree, nodes, ties, conflicted)
    if test_fraction == 0:
        splits = np.full(len(nodes), "train", dtype=object)
    elif listing.splits is None:
        splits = draw(tree, collection.table, test_fraction, seed)
        collection = replace(collection, drawn=(test_fraction, seed))
    else:
        splits = seal(listing, scored_as_test(listing.splits), ties, conflicted)
    _check_training(tree, nodes, splits, listing.problems)
    _check_scoring(listing, splits[nodes != ROOT], test_fraction)
    return _with_splits(collection, splits), listing.problems


def read_for_scoring(
    tree: Taxonomy,
    *,
    dataset: str | None = None,
    data: Data | None = None,
    levels: Levels | None = None,
    boxes: str | Path | None = None,
    skip_unreadable: bool = False,
    keep_names: Names | None = None,
) -> tuple[Collection, int]:
    """Photos to score with a model of `tree`, and how many have a label that it does not know.

    Such a label falls back to its deepest known ancestor. The photos are the scored split if the
    data names one, and otherwise all.
    """
    _require_one(dataset, data, boxes)
    if dataset is not None:
        collection, unknown = _translate(_read_benchmark(dataset, None).split("test"), tree)
    else:
        listing = read_listing(data, tree, levels, boxes, keep_names).subjects()
        collection, unknown = _test_samples(listing, tree, skip_unreadable)
    if (collection.nodes == ROOT).all():
        raise HrnError(
            f"No photo to score in {collection.name} has a label that the model knows, such as "
            f"'{tree.full_name(tree.leaves[0])}'. Check that the model is the right one."
        )
    return collection, int(unknown.sum())


def _require_one(dataset: str | None, data: Data | None, boxes: str | Path | None) -> None:
    if (dataset is None) == (data is None):
        raise HrnError("Give either --dataset (cub, aircraft or cars) or --data (your photos).")
    if dataset is not None and boxes is not None:
        raise HrnError("A benchmark's photos are read whole. Leave out --boxes, or use --data.")


def _own_tree(listing: Listing) -> Taxonomy:
    labels, problems = listing.labels, listing.problems
    if any(labels.paths):
        return labels.build_tree(problems.file)
    notes = [problem.message for problem in problems.warnings if problem.kind == "placeholder"]
    message = (
        f"{problems.file} has no label: no column of labels or subfolder names a class. Add a "
        "column per level, name yours with --levels, or give a --taxonomy."
    )
    raise HrnError(" ".join([message, *notes]))


def _readable(listing: Listing, photos: Survey) -> tuple[Listing, Survey]:
    kept = np.flatnonzero(photos.sound)
    return listing.take(kept), replace(photos, sound=photos.sound[kept])


def _collect(
    listing: Listing, tree: Taxonomy, nodes: np.ndarray, ties: Ties, conflicted: np.ndarray | bool
) -> Collection:
    """The samples, before they are split."""
    table = pd.DataFrame(
        {
            "id": listing.ids,
            "image": listing.images,
            # pandas' own string type cannot hold a file name that is not valid Unicode.
            "source": pd.Series(listing.sources, dtype=object),
            **dict(zip(BOX_COLUMNS, listing.boxes.T, strict=True)),
            "node": nodes,
            "observation": ties.observation,
            "group": ties.group,
            "grouped": ties.grouped,
            "key": ties.key,
            "conflict": conflicted,
            "degraded": False,
            "row": listing.rows,
        }
    )
    return Collection(tree, table, listing.name, input_table=listing.table)


def _with_splits(collection: Collection, splits: np.ndarray) -> Collection:
    return replace(collection, table=collection.table.assign(split=splits)).select(
        splits != LEFT_OUT
    )


def _check_training(
    tree: Taxonomy, nodes: np.ndarray, splits: np.ndarray, problems: Problems
) -> None:
    train = (splits == "train") & (nodes != ROOT)
    if len(tree.leaves) < 2:
        message = f"'{tree.full_name(tree.leaves[0])}' is the only class. Label two or more."
        problems.error("one-class", message)
    elif train.any():
        check_counts(tree, nodes, train, problems)
    elif (nodes != ROOT).any() and not problems.errors:  # With no label, names alone teach.
        problems.error("no-training", "No labelled photo is in the train split. Put some there.")


def _check_scoring(listing: Listing, splits: np.ndarray, test_fraction: float) -> None:
    """Warn if the labelled photos' `splits` leave nothing to score, or much less than was asked."""
    held = int((splits == "test").sum())
    if not test_fraction or not len(splits) or listing.problems.errors:
        return
    if listing.splits is not None and not held:
        message = "The split has no photo to score. Mark some as test, or name no split at all."
        listing.problems.warn("small-test", message)
    elif listing.splits is None and held < test_fraction * len(splits) / 3:
        message = (
            f"Only {held:,} of {len(splits):,} labelled photos can be held out: every class keeps "
            "one to train on, and groups and near-identical photos stay together. Add photos, or "
            "name a split yourself."
        )
        listing.problems.warn("small-test", message)


def _read_benchmark(name: str, taxonomy: TreeSource | None) -> Collection:
    from hrn.data.readers.benchmarks import find_benchmark

    benchmark = find_benchmark(name)
    tree = read_taxonomy(benchmark.name if taxonomy is None else taxonomy)
    listing = benchmark.list(tree)
    nodes = listing.nodes_in(tree)
    ties = Ties.find(listing, survey(listing.photos, listing.problems))
    listing.problems.settle()
    assert listing.splits is not None
    collection = _with_splits(_collect(listing, tree, nodes, ties, False), listing.splits)
    present = Taxonomy(tree.levels, [tree.paths[node] for node in np.unique(nodes)])
    collection, _ = _translate(collection, present)
    count, official = len(present.leaves), len(read_taxonomy(benchmark.name).leaves)
    if count < official:
        collection = replace(collection, name=f"{benchmark.name}-{count}")
        log.info(
            "This copy of %s has %d of its %d classes. The tree is pruned to them, as %s.",
            *(benchmark.name, count, official, collection.name),
        )
    return replace(collection, complete=True, banner=benchmark.banner)


def _translate(collection: Collection, tree: Taxonomy) -> tuple[Collection, np.ndarray]:
    """A benchmark's photos labelled in another tree, and [P] which labels that tree lacks.

    A benchmark's leaves have unique names, so one is found even where its parents differ.
    """

    def find(path: tuple[str, ...]) -> tuple[int, bool]:
        if (node := tree.index(path)) is not None:
            return node, False
        if len(leaves := [node for node in tree.matches(path[-1:]) if tree.is_leaf[node]]) == 1:
            return leaves[0], False
        ancestors = (tree.index(path[:depth]) for depth in reversed(range(len(path))))
        return next(node for node in ancestors if node is not None), True

    nodes, unknown = np.array([find(path) for path in collection.tree.paths])[collection.nodes].T
    return replace(collection, tree=tree, table=collection.table.assign(node=nodes)), unknown


def _test_samples(
    listing: Listing, tree: Taxonomy, skip_unreadable: bool
) -> tuple[Collection, np.ndarray]:
    """The scored split, and [P] which of its labels `tree` lacks."""
    nodes, unknown = listing.known_nodes_in(tree)
    splits = np.full(len(nodes), "test", dtype=object)
    if listing.splits is not None and np.isin(listing.splits, ["val", "test"]).any():
        splits = scored_as_test(listing.splits)
    # The other splits are looked at only to find leaks, so they need not be readable.
    photos = survey(listing.photos, listing.problems, splits == "test", skip_unreadable)
    ties = Ties.find(listing, photos)
    conflicted = find_conflicts(listing, tree, nodes, ties)
    scored = (seal(listing, splits, ties, conflicted) == "test") & photos.sound
    listing.problems.settle()
    collection = _collect(listing, tree, nodes, ties, conflicted)
    return _with_splits(collection, np.where(scored, "test", LEFT_OUT)), unknown[scored]
