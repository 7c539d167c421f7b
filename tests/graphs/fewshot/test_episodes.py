import numpy as np
import pytest
import torch

from hrn import HrnError
from hrn.graphs.fewshot.episodes import (
    Sampler,
    Shape,
    most_sibling_ways,
    split_leaves,
    split_parents,
)
from hrn.taxonomy import Taxonomy

SIZES = {"a": 6, "b": 5, "c": 4, "d": 4, "e": 2, "f": 1}
TREE = Taxonomy("fs", [(name, str(n)) for name, size in SIZES.items() for n in range(size)])
NODES = np.repeat(TREE.leaves, 9)


def draw(shape, uneven, pools=(TREE.leaves,), count=200):
    return Sampler(NODES, list(pools), shape).draw(count, np.random.default_rng(0), uneven)


def test_every_leaf_is_in_exactly_one_part():
    parts = [np.concatenate(pools) for pools in split_leaves(np.arange(100), 5, seed=0)]
    assert list(map(len, parts)) == [64, 16, 20]
    assert sorted(np.concatenate(parts)) == list(range(100))


def test_too_few_leaves_are_refused():
    with pytest.raises(HrnError, match="need 15 leaves"):
        split_leaves(np.arange(14), 5, seed=0)


@pytest.mark.parametrize("seed", range(5))
def test_whole_parents_are_held_out(seed):
    split = split_parents(TREE, TREE.leaves, 4, seed)
    parents = [set(TREE.parent[np.concatenate(pools)]) for pools in split]
    assert sum(map(len, parents)) == len(set.union(*parents)) == len(SIZES)
    for pools in split:
        leaves = NODES[draw(Shape(4, 1, 1, 4), False, pools, 20).rows]
        assert np.isin(leaves, np.concatenate(pools)).all()
        assert (TREE.parent[leaves] == TREE.parent[leaves[:, :1]]).all()


def test_the_third_largest_parent_limits_the_ways():
    assert most_sibling_ways(TREE, TREE.leaves) == 4
    with pytest.raises(HrnError, match="three parents"):
        most_sibling_ways(TREE, TREE.leaves[:12])


@pytest.mark.parametrize("uneven", [False, True])
def test_an_episode_has_distinct_photos_and_a_leaf_per_class(uneven):
    episodes = draw(Shape(3, 2, 1, 18), uneven)
    for rows, classes in zip(episodes.rows.tolist(), episodes.classes.tolist(), strict=True):
        assert len(set(rows)) == 3 * 2 + 18
        assert len(set(zip(NODES[rows], classes, strict=True))) == len(set(NODES[rows])) == 3
    assert (episodes.labels.sum(dim=1) == 1).all()
    shown = episodes.labels.any(dim=2)
    assert torch.equal(episodes.labels.argmax(dim=2)[shown], episodes.classes[:, :6][shown])


def test_uneven_queries_vary_as_a_dirichlet_multinomial():
    def counts(uneven):
        return (draw(Shape(3, 1, 1, 6), uneven, count=2000).query_classes == 0).sum(dim=1).float()

    assert (counts(False) == 2).all()
    binomial = 6 * (1 / 3) * (2 / 3)
    assert counts(True).var() == pytest.approx(binomial * (6 + 6) / (1 + 6), rel=0.1)
