"""The contract, which every method in the dict passes."""

import numpy as np
import pytest
import torch

import hrn
from hrn.fitting.head import HeadFitter
from hrn.metrics.paths import best_paths
from hrn.models import prototypes
from hrn.models.method import METHODS
from hrn.models.methods import method_named
from hrn.taxonomy import ROOT, Taxonomy
from hrn.training.setup import resolve

pytestmark = pytest.mark.parametrize("name", sorted(METHODS))

EVEN = Taxonomy("ofs", [(o, f, s) for o in "ab" for f in "cd" for s in "ef"])
UNEVEN = Taxonomy("ofs", [("a",), ("b", "c"), ("b", "d", "e"), ("b", "d", "f"), ("g", "h", "i")])
ONE_LEVEL = Taxonomy(["class"], "abc")


def fitted(name, tree, features, labels, **settings):
    config, device = resolve(method=name, recipe="frozen", device="cpu", **settings)
    fitter = HeadFitter(tree, features, labels, True, config, device)
    return fitter.fit().head


@pytest.mark.parametrize("tree", [EVEN, UNEVEN, ONE_LEVEL], ids=["even", "uneven", "one-level"])
def test_learns_from_mixed_labels(name, tree, blobs, monkeypatch):
    """Heads start at the prototypes, which alone would pass. Here they start at nothing."""
    monkeypatch.setattr(prototypes, "INVERSE_TEMPERATURE", 0)
    features, leaves = blobs(tree, 20)
    labels = leaves.clone()
    labels[::3] = torch.from_numpy(tree.parent)[leaves[::3]]
    labels[::10] = ROOT
    head = fitted(name, tree, features, labels, batch_size=32, learning_rate=3e-3)
    new, truth = blobs(tree, 10, seed=1)
    with torch.no_grad():
        outputs = head(new)
        scores, evidence = head.method.scores(outputs), head.method.evidence(outputs)
        alone = head.method.scores(head(new[:1]))
    assert scores.shape == evidence.shape == (len(new), len(tree))
    assert scores.min() >= 0 and scores.max() <= 1 + 1e-5 and evidence.isfinite().all()
    torch.testing.assert_close(alone, scores[:1], atol=1e-4, rtol=0)
    shares = evidence.masked_fill(torch.from_numpy(~tree.is_leaf), -torch.inf).softmax(dim=1)
    paths = best_paths(tree, head.method.index.subtree_sum(shares).numpy())
    assert (paths.leaves == truth.numpy()).mean() > 0.85


@pytest.mark.parametrize("label", [0, ROOT], ids=["coarse", "unlabelled"])
def test_a_batch_without_leaf_labels_has_finite_gradients(name, label, blobs):
    features, leaves = blobs(EVEN, 3)
    head = fitted(name, EVEN, features, leaves, epochs=1).train()
    extra = head.method.anchor_rows()
    labels = torch.cat([torch.full((4,), label), leaves[extra]])
    loss = head.method.loss(head(torch.cat([features[:4], features[extra]])), labels)
    loss.backward()
    assert loss.ndim == 0 and loss.isfinite()
    assert all(p.grad.isfinite().all() for p in head.parameters() if p.grad is not None)


def test_trains_saves_predicts_and_explains(name, quick):
    classifier = hrn.train(**quick, method=name, relabel=0.5, epochs=2, out="run")
    photos = sorted((quick["data"].parent / "photos").iterdir())[::30]
    again, tree = hrn.load("run", "cpu"), classifier.tree
    probabilities = again.probabilities(photos).to_numpy()
    np.testing.assert_allclose(probabilities, classifier.probabilities(photos), atol=1e-6)
    for node in np.flatnonzero(~tree.is_leaf):
        children = probabilities[:, tree.parent == node].sum(axis=1)
        assert (probabilities[:, node] >= children - 1e-5).all()
    assert again.explain(photos[0]).maps.shape == (3, 64, 64)
    assert isinstance(again.model.head.method, method_named(name))
