"""Each ablation differs from HRN in the one thing that it names."""

import pytest
import torch

from hrn.models.losses import tree_loss
from hrn.models.methods import method_named
from hrn.taxonomy import Taxonomy
from hrn.training.setup import resolve

TREE = Taxonomy("ofs", [(o, f, s) for o in "ab" for f in "cd" for s in "ef"])
FEATURES = torch.randn(5, 3 * 8, generator=torch.Generator().manual_seed(0))
LABELS = torch.tensor([0, 3, 6, 9, 13])


def build(name):
    torch.manual_seed(0)
    config, _ = resolve(method=name, recipe="paper", device="cpu")
    return method_named(name)(TREE, 8, config).eval()


def test_the_heads_read_the_blocks_then_their_sums_then_relu():
    f1, f2, f3 = build("hrn").specific(FEATURES)
    sums = [f1, f1 + f2, f1 + f2 + f3]
    torch.testing.assert_close(build("hrn-gsb").hidden(FEATURES), [f1, f2, f3])
    torch.testing.assert_close(build("hrn-gsb-lc").hidden(FEATURES), sums)
    torch.testing.assert_close(build("hrn").hidden(FEATURES), [total.relu() for total in sums])


def test_trunk_only_has_nothing_but_hrns_two_heads():
    head = build("hrn-trunk-only")
    outputs = len(TREE) + len(TREE.leaves)
    assert head.width == 8 and head(FEATURES[:, :8]).shape == (5, outputs)
    assert sum(weights.numel() for weights in head.parameters()) == (8 + 1) * outputs


@pytest.mark.parametrize("name", ["hrn-trunk-only", "hrn-gsb", "hrn-gsb-lc"])
def test_a_smaller_network_keeps_the_combined_loss(name):
    outputs = build("hrn")(FEATURES)
    assert build(name).loss(outputs, LABELS) == build("hrn").loss(outputs, LABELS)


@pytest.mark.parametrize("name", ["hrn-tree-loss-only", "hrn-level-ce", "hrn-node-bce"])
def test_another_loss_keeps_the_network_and_leaves_the_softmax_head_alone(name):
    head = build(name)
    outputs = head(FEATURES)
    torch.testing.assert_close(outputs, build("hrn")(FEATURES)[:, : len(TREE)])
    head.loss(outputs, LABELS).backward()
    assert not head.leaf_head.weight.grad.any()
    assert all(level.weight.grad.any() for level in head.node_heads)


def test_tree_loss_only_is_trained_and_scored_on_the_sigmoids():
    head = build("hrn-tree-loss-only")
    logits = head(FEATURES)
    assert head.loss(logits, LABELS) == tree_loss(head.index, logits.sigmoid(), LABELS)
    torch.testing.assert_close(head.scores(logits), logits.sigmoid())
