import numpy as np
import pandas as pd
import pytest

from hrn.data.collection import Collection
from hrn.data.relabel import relabel, settle_single_leaves
from hrn.errors import HrnError
from hrn.taxonomy import ROOT, Taxonomy


def collect(tree, nodes, splits):
    return Collection(tree, pd.DataFrame({"node": nodes, "split": splits, "degraded": False}), "x")


def random_collection(seed):
    rng = np.random.default_rng(seed)
    tree = Taxonomy("1234", [rng.choice(list("abc"), rng.integers(1, 5)) for _ in range(8)])
    nodes = rng.integers(ROOT, len(tree), 400)
    return collect(tree, nodes, rng.choice(["train", "val", "test"], 400))


@pytest.mark.parametrize("seed", range(5))
def test_relabelling_is_exact_and_nested(seed):
    collection = random_collection(seed)
    tree, before = collection.tree, collection.nodes
    eligible = tree.at_leaf(before) & (collection.table["split"] != "test").to_numpy()
    earlier = np.zeros(len(before), bool)
    for tenths in range(11):
        after = relabel(collection, tenths / 10, seed, degrade=True)
        hidden = after.nodes != before
        assert (hidden <= eligible).all()
        assert (hidden >= earlier).all()
        assert (after.nodes[hidden] == tree.parent[before[hidden]]).all()
        assert (after.table["degraded"] == hidden).all()
        for leaf in tree.leaves:
            rows = eligible & (before == leaf)
            assert hidden[rows].sum() == rows.sum() * tenths // 10
        earlier = hidden


def test_the_seed_picks_the_photos():
    collection = collect(Taxonomy("12", [("a", "x")]), [1] * 30, "train")
    first, same, other = (relabel(collection, 0.7, seed) for seed in (0, 0, 1))
    assert (first.nodes == 1).sum() == 9
    assert first.nodes.tolist() == same.nodes.tolist() != other.nodes.tolist()
    assert not first.table["degraded"].any()


@pytest.mark.parametrize("ratio", [-0.1, 50, float("nan")])
def test_a_ratio_is_a_share(ratio):
    with pytest.raises(HrnError, match="--relabel"):
        relabel(random_collection(0), ratio, 0)


@pytest.mark.parametrize("seed", range(5))
def test_settling_agrees_with_counting_leaves(seed):
    collection = random_collection(seed)
    tree, expected = collection.tree, []
    for node, split in zip(collection.nodes, collection.table["split"], strict=True):
        under = [leaf for leaf in tree.leaves if node in tree.ancestors[leaf]]
        expected.append(under[0] if len(under) == 1 and node != ROOT and split != "test" else node)
    assert settle_single_leaves(collection).nodes.tolist() == expected
