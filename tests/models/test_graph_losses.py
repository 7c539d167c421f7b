"""Each loss against loops that follow the paper's formula."""

from itertools import combinations, product

import pytest
import torch
from torch.nn import functional as F

from hrn.graphs.learned_graph import SoftTriple
from hrn.models.methods import cnn2graph as losses
from hrn.models.tree_index import TreeIndex
from hrn.taxonomy import ROOT, Taxonomy

TREE = Taxonomy("fs", ["ab", "ac", "de"])
INDEX = TreeIndex(TREE)
LABELS = torch.tensor([*TREE.leaves, *TREE.leaves[:2], TREE.find("a"), ROOT])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def distance(a, b):
    return (a / a.norm() - b / b.norm()).norm()


def assert_same(fast, slow, *inputs):
    torch.testing.assert_close(fast, slow)
    gradients = (torch.autograd.grad(loss, inputs) for loss in (fast, slow))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)  # float32 sums, in another order


def triplets(sources, present, others, labels):
    columns, allowed = INDEX.leaf_column[labels], losses.leaves_under(INDEX, labels)
    return losses.triplet_loss(sources, present, others, columns, allowed)


def test_a_coarse_label_costs_the_summed_probability_of_its_leaves():
    logits = torch.randn(len(LABELS), 3)
    under = torch.from_numpy(TREE.contains(LABELS.numpy()[:, None], TREE.leaves))
    fast = losses.summed_cross_entropy(logits, losses.leaves_under(INDEX, LABELS))
    torch.testing.assert_close(fast, -(logits.softmax(dim=1) * under).sum(dim=1).log())


def test_triplets_take_a_coarse_photo_only_as_a_negative_outside_its_label():
    sources, others = (torch.randn(*shape, 4, requires_grad=True) for shape in ((3, 2), (7,)))
    present = torch.tensor([[True, True], [True, False], [True, True]])
    hinges = [
        (distance(source, others[g]) ** 2 - distance(source, others[n]) ** 2 + 0.2).relu()
        for column, leaf in enumerate(TREE.leaves)
        for source in sources[column][present[column]]
        for g, n in product(range(len(LABELS)), repeat=2)
        if LABELS[g] == leaf and not TREE.contains(LABELS[n].numpy(), leaf)
    ]
    fast = triplets(sources, present, others, LABELS)
    assert_same(fast, torch.stack(hinges).mean(), sources, others)


@pytest.mark.parametrize("rows", [[0, 3], [5, 6]], ids=["no-negative", "no-positive"])
def test_no_valid_triplet_costs_nothing(rows):
    present = torch.ones(3, 1, dtype=torch.bool)
    assert triplets(torch.randn(3, 1, 4), present, torch.randn(2, 4), LABELS[rows]) == 0


def test_pairs():
    proxies = (torch.randn(3, 2, 4) + 1).requires_grad_()
    costs = []
    for first, second in combinations(product(range(3), range(2)), 2):
        apart = distance(proxies[first], proxies[second])
        costs.append((apart if first[0] == second[0] else (1 - apart).relu()) ** 2 / 2)
    assert_same(losses.pair_loss(proxies), torch.stack(costs).mean(), proxies)


def test_distant_proxies_cost_nothing_and_identical_ones_have_finite_gradients():
    assert losses.pair_loss(torch.eye(4)[:, None]) == 0
    same = torch.ones(3, 1, 4, requires_grad=True)
    (loss := losses.pair_loss(same)).backward()
    assert loss > 0 and same.grad.isfinite().all()


@pytest.mark.parametrize("count", [1, 3])
def test_soft_triple(count):
    triple, hidden = SoftTriple(4, 3, count), torch.randn(4, requires_grad=True)
    similarity, spread = [], 0
    for centres in F.normalize(triple.centres, dim=2).unbind(dim=1):
        similarity.append((centres @ hidden / 0.1).softmax(dim=0) @ (centres @ hidden))
        for first, second in combinations(centres, 2):
            spread += (2 + 1e-5 - 2 * first @ second).sqrt() / (3 * count * (count - 1))
    logits = 20 * (torch.stack(similarity) - torch.tensor([0, 0.01, 0]))
    slow = -logits.log_softmax(dim=0)[1] + 0.2 * spread
    assert_same(triple(hidden[None], torch.tensor([1]))[0], slow, hidden, triple.centres)
