"""Whether answers can be trusted: on junk, with few labels, and on what has no leaf of its own."""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from hrn.data.collection import Collection
from hrn.encoders.embedding import embed
from hrn.images.photo import Photo
from hrn.inference.decisions import DEFAULT_ACCURACY, answers, thresholds_for
from hrn.labelling.proposals import by_self_training, propose
from hrn.metrics.paths import Paths, best_paths
from hrn.metrics.scores import answer_metrics, calibration_error
from hrn.models.model import Model
from hrn.taxonomy import ROOT, Taxonomy
from hrn.training.recipes import head_fitter
from hrn.training.setup import as_training_sees

from .common import arguments, frozen_model, photos, show
from .scenarios import quarter_of_leaves

Rows = Iterator[dict[str, Any]]


def junk(data: str, seed: int, asked: argparse.Namespace) -> Rows:
    """The share of photos that get any answer, from models of few and of many leaves."""
    full = photos(data, seed, asked.validate)
    others = [photos(other, seed, asked.validate).split("test") for other in asked.data]
    names = {path[0] for path in full.tree.paths}
    foreign = [some for some in others if not names & {path[0] for path in some.tree.paths}]
    foreign = [some for some in foreign if not ("vehicle" in names and "cars" in some.name)]
    things = [photo for some in foreign for photo in some.photos[:: len(some) // 50 + 1]]
    for leaves, per_leaf in product((2, 8, 20, 100), (6, 30)):
        few = subset(full, leaves, per_leaf, seed)
        model, test = _model(few, seed, asked), few.split("test")
        groups = {"own kind": test.photos, "blank, noise": _nothing(), "other things": things}
        shares = {name: answered(model, some) != ROOT for name, some in groups.items() if some}
        yield {"case": f"{per_leaf} photos a leaf"} | {k: v.mean() for k, v in shares.items()}


def bound(data: str, seed: int, asked: argparse.Namespace) -> Rows:
    """How often the answers are right, with 20 leaves and few photos of each."""
    for per_leaf in (5, 10):
        few = subset(photos(data, seed, asked.validate), 20, per_leaf, seed)
        model, test = _model(few, seed, asked), few.split("test")
        for accuracy in (0.9, 0.95, 0.99):
            figures = answer_metrics(few.tree, test.nodes, answered(model, test.photos, accuracy))
            del figures["mean_depth"]
            yield {"case": f"{per_leaf} photos a leaf, asked {accuracy}"} | figures


def coarse(data: str, seed: int, asked: argparse.Namespace) -> Rows:
    """One branch leaves the tree, and its photos are labelled with the top level only."""
    full = photos(data, seed, asked.validate)
    tree = full.tree
    branches = np.flatnonzero(
        (tree.level == 1) & (tree.leaf_counts[:-1] < tree.leaf_counts[tree.parent])
    )
    sizes = tree.contains(branches[:, None], full.split("train").nodes).sum(axis=1)
    branch = np.random.default_rng(seed).choice(branches[sizes >= min(20, sizes.max())])
    inside = tree.contains(np.array(branch), full.nodes)
    relabelled = full.table.assign(node=np.where(inside, tree.parent[branch], full.nodes))
    rest = _pruned(replace(full, table=relabelled))
    test = rest.select(inside).split("test")
    given = answered(_model(rest, seed, asked), test.photos)
    yield {
        "case": "",
        "that label": np.mean(given == test.nodes),
        "no answer": np.mean(given == ROOT),
    }


def unknown(data: str, seed: int, asked: argparse.Namespace) -> Rows:
    """A quarter of the leaves and a tenth of their parents are never seen."""
    full = photos(data, seed, asked.validate)
    tree, rng = full.tree, np.random.default_rng(seed)
    parents = np.setdiff1d(tree.parent[tree.leaves], [ROOT])
    in_lost = np.isin(tree.parent[full.nodes], rng.permutation(parents)[: len(parents) // 10 + 1])
    gone = np.isin(full.nodes, quarter_of_leaves(tree, seed)) & ~in_lost
    known, level = _pruned(full.select(~gone & ~in_lost)), tree.level[parents].max()
    for ratio in (0, 0.9):
        model = _model(known, seed, asked, relabel=ratio)
        own, species, family = (
            answered(model, some.photos)
            for some in (known.split("test"), full.select(gone), full.select(in_lost))
        )
        yield {
            "case": f"r = {ratio}",
            "known: a leaf": model.tree.at_leaf(own).mean(),
            "new leaf: a leaf": model.tree.at_leaf(species).mean(),
            "new parent: a parent": np.mean(model.tree.depth(family) > level),
        } | _proposals(full, gone, in_lost, model)


def _proposals(full: Collection, gone: np.ndarray, lost: np.ndarray, model: Model) -> dict:
    """`refine`, where the unseen leaves' photos have their parent's label, and the others none."""
    if not model.config.relabel:
        return {}
    train, truth = (full.table["split"] == "train").to_numpy(), full.nodes
    labels = as_training_sees(replace(full, complete=False), model.config).nodes
    labels = np.where(gone, full.tree.parent[truth], labels)
    labels = np.where(lost, ROOT, labels)[train]
    seen = replace(full, complete=False, table=full.table[train].assign(node=labels))
    fitter = head_fitter(seen.select(np.arange(len(seen))), model.encoder, model.config)
    proposals = propose(fitter, fitter.pseudo_labels(), by_self_training, labels)
    made, known = proposals.leaves != ROOT, ~(gone | lost)[train] & ~full.tree.at_leaf(labels)
    right = proposals.leaves == truth[train]
    return {
        "refine: known": made[known].mean(),
        "refine: new leaf": made[gone[train]].mean(),
        "refine: new parent": made[lost[train]].mean(),
        "refine: calibration error": calibration_error(proposals.confidence[made], right[made]),
    }


PARTS = {part.__name__: part for part in (junk, bound, coarse, unknown)}


def answered(model: Model, some: list[Photo], accuracy: float = DEFAULT_ACCURACY) -> np.ndarray:
    """[P] the nodes that `predict` gives."""
    blocks = model.blocks(embed(model.encoder, some))
    paths = Paths.joined(best_paths(model.tree, block) for block in blocks)
    return answers(paths, thresholds_for(model.calibration.held_out(), accuracy))


def subset(full: Collection, leaves: int, per_leaf: int, seed: int) -> Collection:
    """Some leaves, in whole families, each with `per_leaf` training photos and all its test's."""
    tree, rng = full.tree, np.random.default_rng(seed)
    table = full.table.sample(frac=1, random_state=seed)
    counts = table[table["split"] == "train"]["node"].value_counts()
    enough = counts.index[(counts >= 0.75 * per_leaf) & tree.at_leaf(counts.index)].sort_values()
    by_family = rng.permutation(len(tree) + 1)[tree.parent[enough]].argsort(kind="stable")
    early = table.groupby(["node", "split"]).cumcount() < per_leaf
    kept = table["node"].isin(enough[by_family][:leaves]) & (early | (table["split"] == "test"))
    return _pruned(full.select(kept.sort_index()))


def _pruned(collection: Collection) -> Collection:
    """With the tree that its labels make, as a user's table has."""
    old, used = collection.tree, np.unique(collection.nodes)
    tree = Taxonomy(old.levels, [old.paths[node] for node in used if node != ROOT])
    moved = {node: tree.index(old.paths[node]) if node != ROOT else ROOT for node in used}
    table = collection.table.assign(node=collection.table["node"].map(moved))
    return replace(collection, tree=tree, table=table, complete=False)


def _model(collection: Collection, seed: int, asked: argparse.Namespace, **more: Any) -> Model:
    return frozen_model(collection, seed=seed, **asked.encoder, **more)


def _nothing() -> list[Photo]:
    """Frames of one colour, gradients and noise, none of which is among a model's own blanks."""
    rng = np.random.default_rng(1)
    pictures: list[np.ndarray] = []
    for width, height in ((320, 240), (640, 480)):
        pictures += [np.full((height, width, 3), grey, np.uint8) for grey in (2, 60, 200, 250)]
        pictures += [np.tile(rng.integers(256, size=3), (height, width, 1)) for _ in range(3)]
        pictures += [rng.integers(top, size=(height, width, 3)) for top in (20, 128, 256)]
        pictures += [rng.integers(256, size=(height, width))]
        pictures += [np.asarray(Image.linear_gradient("L").resize((width, height)))]
    return [Photo(picture.astype(np.uint8)) for picture in pictures]


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    asked = parser.parse_args()
    for name in asked.only:
        table = pd.DataFrame(
            {"data": photos(data).name} | row
            for data, seed in product(asked.data, range(asked.seeds))
            for row in PARTS[name](data, seed, asked)
        ).set_index(["data", "case"])
        table = 100 * table.astype(float)
        for column in {"own kind", "right"} & set(table):
            table[f"{column}, least"] = table.groupby(["data", "case"])[column].transform("min")
        for column in {"blank, noise", "other things"} & set(table):
            table[f"{column}, most"] = table.groupby(["data", "case"])[column].transform("max")
        show(table.reset_index().to_dict("records"), by=["data", "case"])


if __name__ == "__main__":
    main()
