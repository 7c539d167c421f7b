"""Making labels coarser, as the paper's experiments do, and finer where the tree allows."""

from dataclasses import replace
from fractions import Fraction
from math import ceil

import numpy as np

from hrn.data.collection import Collection
from hrn.errors import HrnError
from hrn.taxonomy import ROOT, positions_by_value


def relabel(collection: Collection, ratio: float, seed: int, degrade: bool = False) -> Collection:
    """Give all but `ceil(n * (1 - ratio))` of each leaf's n train and val photos its parent.

    The seed alone orders a leaf's photos, so one that keeps its leaf at some ratio keeps it at
    every lower one.
    """
    if not 0 <= ratio <= 1:
        raise HrnError(f"--relabel is a share from 0 to 1, not {ratio}.")
    tree, table, nodes = collection.tree, collection.table, collection.nodes
    kept = 1 - Fraction(str(ratio))  # In floats, ceil(30 * (1 - 0.7)) is 10, not 9.
    lots = np.random.default_rng(seed).random(len(nodes))
    hidden = np.zeros(len(nodes), bool)
    eligible = tree.at_leaf(nodes) & (table["split"] != "test").to_numpy()
    for rows in positions_by_value(nodes, eligible).values():
        hidden[rows[np.argsort(lots[rows])][ceil(len(rows) * kept) :]] = True
    nodes[hidden] = tree.parent[nodes[hidden]]
    degraded = table["degraded"] | (hidden & degrade)
    return replace(collection, table=table.assign(node=nodes, degraded=degraded))


def settle_single_leaves(collection: Collection) -> Collection:
    """Turn each train or val label with one leaf under it into that leaf.

    This is sound only if the tree is complete.
    """
    tree, table, nodes = collection.tree, collection.table, collection.nodes
    above = tree.ancestors[tree.leaves]
    on_path = above != ROOT
    some_leaf = np.full(len(tree) + 1, ROOT)
    some_leaf[above[on_path]] = np.broadcast_to(tree.leaves[:, None], above.shape)[on_path]
    settled = (tree.leaf_counts[nodes] == 1) & (table["split"] != "test").to_numpy()
    return replace(collection, table=table.assign(node=np.where(settled, some_leaf[nodes], nodes)))
