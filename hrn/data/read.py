"""The one way in: from a benchmark, a table or a folder to a checked `Collection`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from hrn.data.collection import Collection
from hrn.data.problems import Problems
from hrn.data.readers.columns import parse_levels
from hrn.data.readers.listing import Listing, list_folder
from hrn.data.readers.tables import list_file, list_frame
from hrn.data.readers.taxonomies import read_taxonomy
from hrn.data.splits import LEFT_OUT, Ties, draw, find_conflicts, scored_as_test, seal
from hrn.data.survey import survey
from hrn.data.tree_checks import check_counts, check_names
from hrn.errors import HrnError
from hrn.files import user_path
from hrn.images.finding import is_photo_name
from hrn.progress import log
from hrn.taxonomy import ROOT, Taxonomy

type Data = str | Path | pd.DataFrame
TreeSource = str | Path | Taxonomy
Levels = str | Sequence[str]

TEST_FRACTION = 0.2


def read_collection(
    *,
    dataset: str | None = None,
    data: Data | None = None,
    taxonomy: TreeSource | None = None,
    levels: Levels | None = None,
    test_fraction: float = TEST_FRACTION,
    seed: int = 0,
) -> Collection:
    """Read and check photos to train on. Warnings are logged, and all errors raised as one."""
    _require_one(dataset, data)
    if not 0 <= test_fraction < 1:
        raise HrnError(f"--test-fraction is a share from 0 to below 1, not {test_fraction}.")
    if dataset is not None:
        if test_fraction != TEST_FRACTION:
            log.warning("--test-fraction does not apply: a benchmark keeps its official split.")
        return _read_benchmark(dataset, taxonomy)
    collection, problems = inspect(data, taxonomy, levels, test_fraction, seed)
    problems.settle()
    return collection


def inspect(
    data: Data,
    taxonomy: TreeSource | None,
    levels: Levels | None,
    test_fraction: float = TEST_FRACTION,
    seed: int = 0,
) -> tuple[Collection, Problems]:
    """A user's photos, as far as they can be read, and all that is wrong with them."""
    tree = None if taxonomy is None else read_taxonomy(taxonomy, levels)
    listing = _list(data, tree, levels)
    problems = listing.problems
    tree = tree or listing.labels.build_tree(problems.file)
    nodes = listing.nodes_in(tree)
    check_names(tree, nodes, problems)
    ties = Ties.find(survey(listing.sources, problems), listing.groups)
    conflicted = find_conflicts(listing, tree, nodes, ties)
    if test_fraction == 0:
        splits = np.full(len(nodes), "train", dtype=object)
    elif listing.splits is None:
        splits = draw(nodes, ties, conflicted, test_fraction, seed)
    else:
        splits = seal(listing, scored_as_test(listing.splits), ties, conflicted)
    _check_training(tree, nodes, splits, problems)
    _check_scoring(listing, splits[nodes != ROOT], test_fraction)
    return _collect(listing, tree, nodes, splits, ties), problems


def read_for_scoring(
    tree: Taxonomy,
    *,
    dataset: str | None = None,
    data: Data | None = None,
    levels: Levels | None = None,
) -> tuple[Collection, int]:
    """Photos to score with a model of `tree`, and how many have a label that it does not know.

    Such a label falls back to its deepest known ancestor. The photos are the scored split if the
    data names one, and otherwise all.
    """
    _require_one(dataset, data)
    if dataset is not None:
        collection, unknown = _translate(_read_benchmark(dataset, None).split("test"), tree)
    else:
        collection, unknown = _read_test_photos(data, tree, levels)
    if (collection.nodes == ROOT).all():
        raise HrnError(
            f"No photo to score in {collection.name} has a label that the model knows, such as "
            f"'{tree.full_name(tree.leaves[0])}'. Check that the model is the right one."
        )
    return collection, int(unknown.sum())


def _require_one(dataset: str | None, data: Data | None) -> None:
    if (dataset is None) == (data is None):
        raise HrnError("Give either --dataset (cub, aircraft or cars) or --data (your photos).")


def _list(data: Data, tree: Taxonomy | None, levels: Levels | None) -> Listing:
    names = parse_levels(levels)
    if isinstance(data, pd.DataFrame):
        return list_frame(data, tree, names)
    if not isinstance(data, str | Path):
        raise HrnError(f"data is a path or a DataFrame, not a {type(data).__name__}.")
    path = user_path(data)
    if path.is_dir():
        return list_folder(path, names)
    if is_photo_name(path.name):
        raise HrnError(f"{path} is one photo. Give a label table, or a folder of photos.")
    return list_file(path, tree, names)


def _collect(
    listing: Listing, tree: Taxonomy, nodes: np.ndarray, splits: np.ndarray, ties: Ties
) -> Collection:
    table = pd.DataFrame(
        {
            # pandas' own string type cannot hold a file name that is not valid Unicode.
            "image": pd.Series(listing.images, dtype=object),
            "source": pd.Series(listing.sources, dtype=object),
            "node": nodes,
            "split": splits,
            "group": ties.group,
            "degraded": False,
            "row": np.arange(len(nodes)),
        }
    )
    collection = Collection(tree, table, listing.name, input_table=listing.table)
    return collection.select(splits != LEFT_OUT)


def _check_training(
    tree: Taxonomy, nodes: np.ndarray, splits: np.ndarray, problems: Problems
) -> None:
    train = (splits == "train") & (nodes != ROOT)
    if len(tree.leaves) < 2:
        message = f"'{tree.full_name(tree.leaves[0])}' is the only class. Label two or more."
        problems.error("one-class", message)
    elif train.any():
        check_counts(tree, nodes, train, problems)
    elif not problems.errors:
        problems.error("no-training", "No labelled photo is in the train split. Put some there.")


def _check_scoring(listing: Listing, splits: np.ndarray, test_fraction: float) -> None:
    """Warn if the labelled photos' `splits` leave nothing to score, or much less than was asked."""
    held = int((splits == "test").sum())
    if not test_fraction or listing.problems.errors:
        return
    if listing.splits is not None and not held:
        message = "The split has no photo to score. Mark some as test, or name no split at all."
        listing.problems.warn("small-test", message)
    elif listing.splits is None and held < test_fraction * len(splits) / 2:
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
    ties = Ties.find(survey(listing.sources, listing.problems), None)
    listing.problems.settle()
    assert listing.splits is not None
    collection = _collect(listing, tree, nodes, listing.splits, ties)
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


def _read_test_photos(
    data: Data, tree: Taxonomy, levels: Levels | None
) -> tuple[Collection, np.ndarray]:
    listing = _list(data, tree, levels)
    nodes, unknown = listing.known_nodes_in(tree)
    splits = np.full(len(nodes), "test", dtype=object)
    if listing.splits is not None and np.isin(listing.splits, ["val", "test"]).any():
        splits = scored_as_test(listing.splits)
    # The other splits are looked at only to find leaks, so they need not be readable.
    photos = survey(listing.sources, listing.problems, needed=splits == "test")
    ties = Ties.find(photos, listing.groups)
    splits = seal(listing, splits, ties, find_conflicts(listing, tree, nodes, ties))
    listing.problems.settle()
    return _collect(listing, tree, nodes, splits, ties).split("test"), unknown[splits == "test"]
