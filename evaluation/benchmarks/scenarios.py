"""The ways in which real collections differ from a benchmark, made from one."""

from dataclasses import replace

import numpy as np
import torch

from hrn.data.collection import Collection
from hrn.data.relabel import relabel
from hrn.taxonomy import ROOT, Taxonomy

RATIO = 0.7


def long_tail(collection: Collection, seed: int) -> Collection:
    """Training photos per leaf fall geometrically to a tenth, but three are always left."""
    rng, nodes, keep = np.random.default_rng(seed), collection.nodes, _is_test(collection)
    leaves = rng.permutation(collection.tree.leaves)
    for leaf, share in zip(leaves, np.geomspace(1, 0.1, len(leaves)), strict=True):
        rows = rng.permutation(np.flatnonzero((nodes == leaf) & ~_is_test(collection)))
        keep[rows[: max(3, round(share * len(rows)))]] = True
    return relabel(collection.select(keep), RATIO, seed)


def unlisted_leaves(collection: Collection, seed: int) -> Collection:
    """A quarter of the leaves leave the tree. Their photos, test ones too, keep the parent."""
    return relabel(
        without_leaves(collection, quarter_of_leaves(collection.tree, seed)), RATIO, seed
    )


def small(collection: Collection, seed: int) -> Collection:
    """Twenty leaves, in whole families as far as they go, with 15 training photos each."""
    tree, rng, keep = collection.tree, np.random.default_rng(seed), _is_test(collection)
    turn = rng.permutation(len(tree))[tree.parent[tree.leaves]]
    leaves = tree.leaves[np.argsort(turn, kind="stable")]
    for leaf in leaves:
        rows = np.flatnonzero((collection.nodes == leaf) & ~_is_test(collection))
        keep[rng.permutation(rows)[:15]] = True
    few = collection.select(keep & np.isin(collection.nodes, leaves[:20]))
    return relabel(without_leaves(few, leaves[20:]), RATIO, seed)


def hardest_coarse(collection: Collection, features: torch.Tensor) -> Collection:
    """Coarse labels go to each leaf's training photos that look the most like another leaf."""
    tree, nodes = collection.tree, collection.nodes
    train, labels = ~_is_test(collection), torch.from_numpy(nodes)
    unit = torch.nn.functional.normalize(features.float() - features[train].float().mean(dim=0))
    means = torch.zeros(len(tree), unit.shape[1]).index_add_(0, labels[train], unit[train])
    cosines = unit @ torch.nn.functional.normalize(means).T
    rival = cosines.scatter(1, labels[:, None], -1).amax(dim=1)
    ease = (cosines.gather(1, labels[:, None])[:, 0] - rival).numpy()
    counts = np.bincount(relabel(collection, RATIO, 0).nodes[train], minlength=len(tree))
    for leaf in tree.leaves:
        rows = np.flatnonzero((collection.nodes == leaf) & train)
        nodes[rows[np.argsort(-ease[rows])[counts[leaf] :]]] = tree.parent[leaf]
    return replace(collection, table=collection.table.assign(node=nodes))


def quarter_of_leaves(tree: Taxonomy, seed: int) -> np.ndarray:
    """Up to a quarter of the leaves, at random, but never a parent's last one."""
    leaves = np.random.default_rng(seed).permutation(tree.leaves)
    _, firsts = np.unique(tree.parent[leaves], return_index=True)
    return np.delete(leaves, firsts)[: len(leaves) // 4]


def without_leaves(collection: Collection, gone: np.ndarray) -> Collection:
    """The same photos in a tree that lacks some leaves; theirs are labelled with the parent."""
    old = collection.tree
    tree = Taxonomy(old.levels, [old.paths[leaf] for leaf in np.setdiff1d(old.leaves, gone)])
    found = (tree.index(path[:-1] if node in gone else path) for node, path in enumerate(old.paths))
    moved = [ROOT if node is None else node for node in found]
    table = collection.table.assign(node=np.array([*moved, ROOT])[collection.nodes])
    return replace(collection, tree=tree, table=table, complete=False)


def _is_test(collection: Collection) -> np.ndarray:
    return (collection.table["split"] == "test").to_numpy(copy=True)
