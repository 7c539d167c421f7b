import pytest
import torch

from hrn.models.tree_index import TreeIndex
from hrn.taxonomy import ROOT


@pytest.mark.parametrize("seed", range(15))
def test_sweeps_match_the_full_matrix(seed, random_tree):
    tree = random_tree(seed)
    index, nodes = TreeIndex(tree), torch.arange(len(tree))
    above = torch.tensor([[b[: len(a)] == a for b in tree.paths] for a in tree.paths])
    values = torch.rand(5, len(tree), generator=torch.Generator().manual_seed(seed))
    assert torch.equal(index.under(nodes), above)
    assert torch.equal(index.on_path(nodes), above.T)
    torch.testing.assert_close(index.path_sum(values), values @ above.float())
    torch.testing.assert_close(index.subtree_sum(values), values @ above.T.float())
    torch.testing.assert_close(index.subtree_max(values), (values[:, None] * above).amax(dim=2))
    siblings = torch.from_numpy(tree.parent[:, None] == tree.parent)
    torch.testing.assert_close(index.best_sibling(values), (values[:, None] * siblings).amax(dim=2))


def test_no_label_allows_everything_and_asserts_nothing(random_tree):
    index = TreeIndex(random_tree(0))
    assert index.under(torch.tensor([ROOT])).all()
    assert not index.on_path(torch.tensor([ROOT])).any()
