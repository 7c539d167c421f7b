import numpy as np
import pytest
import torch
from torch.nn import functional as F

from hrn.graphs import class_graph
from hrn.graphs.class_graph import (
    FROM_ATTRIBUTES,
    Classes,
    class_edges,
    hard_triplets,
    neighbour_ranking,
)
from hrn.taxonomy import Taxonomy

TREE = Taxonomy("fs", [(family, species) for family in "abcdef" for species in "uvwxyz"])
SEEN = torch.arange(36) % 6 != 0
_draw = torch.Generator().manual_seed(0)
ATTRIBUTES = torch.randn(36, 6, generator=_draw)
PROTOTYPES = F.normalize(ATTRIBUTES @ torch.randn(6, 16, generator=_draw), dim=1)


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(class_graph, "_HIDDEN", 64)


def made(method, prototypes=PROTOTYPES):
    torch.manual_seed(0)
    return FROM_ATTRIBUTES[method](Classes(TREE, ATTRIBUTES, prototypes, SEEN))


@pytest.mark.parametrize("method", FROM_ATTRIBUTES)
def test_unseen_leaves_are_found_without_reading_their_targets(method):
    prototypes = made(method, PROTOTYPES * SEEN[:, None])
    assert torch.equal(prototypes, made(method))
    torch.testing.assert_close(prototypes.norm(dim=1), torch.ones(36))
    assert (prototypes * PROTOTYPES).sum(dim=1)[~SEEN].mean() > 0.7


def test_the_graph_is_rebuilt_on_schedule_and_only_if_it_is_learned(monkeypatch):
    rebuilt, build = [], class_graph.sparse_graph
    monkeypatch.setattr(class_graph, "sparse_graph", lambda *a: rebuilt.append(a) or build(*a))
    made("fixed-graph")
    assert not rebuilt
    made("learned-graph")
    assert len(rebuilt) == 4


def test_edges_are_the_taxonomy_and_each_leafs_five_nearest():
    unit, leaves = F.normalize(ATTRIBUTES, dim=1), TREE.leaves.tolist()
    slow = {(leaf, TREE.parent[leaf]) for leaf in leaves}
    for leaf, cosines in zip(leaves, unit @ unit.T, strict=True):
        slow |= {(leaf, leaves[other]) for other in cosines.argsort(descending=True)[:6]}
    assert set(map(tuple, class_edges(TREE, ATTRIBUTES).T.tolist())) == slow


def test_triplets_pit_the_two_nearest_against_ranks_ten_to_twenty():
    hidden, unit, losses = PROTOTYPES.flip(0), F.normalize(ATTRIBUTES, dim=1), []
    for own, cosines in zip(hidden, unit @ unit.T, strict=True):
        ranks = cosines.argsort(descending=True)
        near, far = hidden[ranks[1:3]].mean(dim=0), hidden[ranks[10:21]].mean(dim=0)
        losses.append(max(0, (own - near).norm().item() - (own - far).norm().item() + 0.1))
    fast = hard_triplets(hidden, neighbour_ranking(ATTRIBUTES))
    assert fast.item() == pytest.approx(np.mean(losses), abs=1e-5)
