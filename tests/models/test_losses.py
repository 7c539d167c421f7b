import math

import pytest
import torch

from hrn.config import HeadSettings
from hrn.models.losses import cross_entropy, tree_loss
from hrn.models.methods.hrn import HRN
from hrn.models.tree_index import TreeIndex
from hrn.taxonomy import ROOT, Taxonomy

#   A     B
#  / \    |
# a1 a2   b1
TREE = Taxonomy(["top", "leaf"], [("A", "a1"), ("A", "a2"), ("B", "b1")])
SIGMOIDS = torch.tensor([0.9, 0.2, 0.8, 0.3, 0.1])


def enumerated_loss(tree, potentials, labels):
    """List every legal state as a set of nodes, and add up those that hold the label."""
    nodes = range(len(tree))
    states = [[]] + [[tree.index(path[: n + 1]) for n in range(len(path))] for path in tree.paths]
    assert len(states) == len(nodes) + 1
    losses = []
    for row, label in zip(potentials, labels.tolist(), strict=True):
        weights = [row[state].sum().exp() for state in states]
        holding = [w for w, state in zip(weights, states, strict=True) if label in state]
        if label != ROOT:
            losses.append(-(sum(holding) / sum(weights)).log())
    return torch.stack(losses).mean()


@pytest.mark.parametrize(
    ("node", "expected"), list(enumerate([0.275616, 1.751913, 0.996310, 1.496310, 2.396310]))
)
def test_worked_example_per_node(node, expected):
    loss = tree_loss(TreeIndex(TREE), SIGMOIDS[None], torch.tensor([node]))
    assert loss.item() == pytest.approx(expected, abs=1e-5)


def test_worked_example_of_the_combined_loss():
    head = HRN(TREE, 8, HeadSettings(recipe="paper"))
    outputs = torch.cat([SIGMOIDS.logit(), torch.tensor([2, 1, -0.5])]).expand(3, -1)
    labels = torch.tensor([TREE.find(name) for name in ("a1", "A", "b1")])
    assert head.loss(outputs, labels).item() == pytest.approx(2.844284, abs=1e-5)


@pytest.mark.parametrize("seed", range(15))
def test_tree_loss_matches_enumeration_with_gradients(seed, random_tree):
    tree = random_tree(seed)
    torch.manual_seed(seed)
    potentials = (3 * torch.randn(9, len(tree), dtype=torch.float64)).requires_grad_()
    labels = torch.cat([torch.randint(len(tree), (8,)), torch.tensor([ROOT])])
    fast = tree_loss(TreeIndex(tree), potentials, labels)
    slow = enumerated_loss(tree, potentials, labels)
    torch.testing.assert_close(fast, slow)
    torch.testing.assert_close(*(torch.autograd.grad(loss, potentials) for loss in (fast, slow)))


def test_huge_potentials_stay_finite():
    potentials = torch.tensor([[500.0, -500, 500, -500, -500]], requires_grad=True)
    loss = tree_loss(TreeIndex(TREE), potentials, torch.tensor([4]))
    loss.backward()
    assert loss.item() == pytest.approx(2000)
    assert potentials.grad.isfinite().all()


def test_cross_entropy_is_a_mean_over_the_rows_with_a_column():
    logits = torch.zeros(3, 4)
    assert cross_entropy(logits, torch.tensor([1, -1, -1])).item() == pytest.approx(math.log(4))
    assert cross_entropy(logits, torch.tensor([-1, -1, -1])).item() == 0
