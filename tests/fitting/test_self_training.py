import numpy as np
import pytest
import torch

from hrn.fitting import self_training
from hrn.fitting.self_training import infer_leaves
from hrn.fitting.whitening import PCA, Whitening
from hrn.models.pseudo_labels import PseudoLabels
from hrn.taxonomy import ROOT, Taxonomy

TREE = Taxonomy("fs", [(family, species) for family in "abc" for species in "wxyz"])


def coarsened(tree, leaves, keep_every):
    labels = torch.from_numpy(tree.parent)[leaves]
    labels[::keep_every] = leaves[::keep_every]
    return labels


def infer(tree, features, labels, complete=True):
    return infer_leaves(tree, PCA.of(features).points, labels, torch.arange(len(labels)), complete)


@pytest.mark.parametrize("pool", [2048, 50])
def test_hidden_leaves_are_found(pool, blobs, monkeypatch):
    monkeypatch.setattr(self_training, "_MOST_IN_POOL", pool)
    features, leaves = blobs(TREE, 30, spread=1)
    labels = coarsened(TREE, leaves, 10)
    labels[1::10] = ROOT
    assert (infer(TREE, features, labels).likeliest == leaves).float().mean() > 0.95


@pytest.mark.parametrize("seed", range(6))
def test_a_drawn_label_never_leaves_the_given_subtree(seed, random_tree):
    tree, rng = random_tree(seed), np.random.default_rng(seed)
    labels = torch.tensor([*tree.leaves, *rng.integers(ROOT, len(tree), 100)])
    features = torch.tensor(rng.normal(size=(len(labels), 8)), dtype=torch.float32)
    targets = infer(tree, features, labels, complete=seed % 2 == 0)
    drawn = targets.sample(torch.Generator().manual_seed(seed))
    assert tree.contains(labels.numpy(), drawn.numpy()).all()
    assert (drawn != labels).any()


def test_photos_of_an_unlisted_leaf_keep_their_coarse_label(blobs):
    features, leaves = blobs(TREE, 40)
    labels, unlisted = coarsened(TREE, leaves, 3), leaves == TREE.find("a > w")
    labels[unlisted] = TREE.find("a")
    likeliest = infer(TREE, features, labels, complete=False).likeliest
    assert (likeliest[unlisted] == TREE.find("a")).float().mean() > 0.8
    assert (likeliest == leaves)[~unlisted].float().mean() > 0.95


def test_siblings_with_fewer_photos_than_dimensions_do_not_merge():
    tree = Taxonomy("fs", [(family, species) for family in "abcdef" for species in "xyz"])
    leaves, torch_rng = torch.from_numpy(tree.leaves).repeat_interleave(16), torch.manual_seed(0)
    steps = torch.randn(len(tree), 512, generator=torch_rng)
    features = 3 * steps[torch.from_numpy(tree.parent)[leaves]] + 0.7 * steps[leaves]
    features += torch.randn(features.shape, generator=torch_rng)
    targets = infer(tree, features, coarsened(tree, leaves, 2))
    assert (targets.likeliest == leaves).float().mean() > 0.9


def test_held_out_photos_have_no_say(blobs):
    features, leaves = blobs(TREE, 12)
    labels, rows = coarsened(TREE, leaves, 4), torch.arange(20, len(leaves))
    labels[:20] = ROOT
    points = PCA.of(features).points
    first = infer_leaves(TREE, points, labels, rows, True)
    points[:20] = 7
    assert torch.equal(infer_leaves(TREE, points, labels, rows, True).weights, first.weights)
    assert not first.weights[:20].any()


def test_gaussians_match_a_loop_over_the_leaves():
    torch.manual_seed(0)
    points, columns = torch.randn(6000, 4) @ torch.randn(4, 4), torch.randint(3, (6000, 1))
    points += columns
    fitted = Whitening.fit(points, columns[:, 0], torch.ones(6000), 3, 0.2)
    means = torch.stack([points[columns[:, 0] == leaf].mean(dim=0) for leaf in range(3)])
    within = (points - means[columns[:, 0]]).T.cov()
    shrunk = within.lerp(within.trace() / 4 * torch.eye(4), 0.2)
    torch.testing.assert_close(fitted.means, means, atol=1e-4, rtol=0)
    sphere = fitted.whitener.T @ shrunk @ fitted.whitener
    torch.testing.assert_close(sphere, torch.eye(4), atol=0.1, rtol=0)


def test_one_photo_per_leaf_gives_a_finite_neck():
    fitted = Whitening.fit(torch.eye(3), torch.arange(3), torch.ones(3), 3, 0.2)
    assert fitted.whitener.isfinite().all()


def test_labels_are_drawn_in_proportion():
    one = PseudoLabels(torch.tensor([0]), torch.tensor([[5, 6]]), torch.tensor([[0.5, 0.2]]))
    many = PseudoLabels(*(part.repeat_interleave(20_000, dim=0) for part in one))
    shares = many.sample(torch.Generator().manual_seed(0)).bincount() / 20_000
    assert shares[[5, 6, 0]].tolist() == pytest.approx([0.5, 0.2, 0.3], abs=0.02)


def test_admission_is_by_confidence_within_each_leaf():
    leaves = torch.tensor([[5], [6], [5], [6], [5], [5]])
    weights = torch.tensor([[0.9], [0.3], [0.6], [0.4], [0.95], [0.7]])
    kept = PseudoLabels(torch.zeros(6, dtype=torch.int64), leaves, weights).most_confident(0.5)
    assert (kept.weights[:, 0] > 0).tolist() == [True, False, False, True, True, False]


def test_no_leaf_swallows_its_siblings_photos():
    logits = torch.stack([torch.linspace(0.5, 4, 100), torch.zeros(100)], dim=1)
    shares = self_training._balanced(logits, torch.tensor([3.0, 3.0]), torch.ones(100))
    assert logits.softmax(dim=1)[:, 0].sum() > 85 and 50 < shares[:, 0].sum() < 65
