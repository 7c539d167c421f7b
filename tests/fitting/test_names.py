import numpy as np
import pytest
import torch
from torch.nn import functional as F

from hrn.fitting.head import HeadFitter
from hrn.fitting.names import NamePrior
from hrn.taxonomy import ROOT, Taxonomy

TREE = Taxonomy("ab", [(family, leaf) for family in "wxyz" for leaf in "pqr"])


@pytest.fixture
def photos(blobs):
    """Features, true leaves and a text for each leaf. Classes have from 8 to 96 photos."""
    features, leaves = blobs(TREE, 8 * np.arange(1, 13), spread=1.6)
    means = torch.stack([features[leaves == leaf].mean(dim=0) for leaf in TREE.leaves])
    noise = torch.randn(means.shape, generator=torch.Generator().manual_seed(0))
    return features, leaves, 0.25 * F.normalize(means + 0.7 * noise)


def inferred(features, texts, labels):
    names = None if texts is None else NamePrior.fit(TREE, F.normalize(features), texts, labels)
    return HeadFitter(TREE, features, labels, names=names).pseudo_labels().leaves[:, 0], names


def with_few_leaves(leaves, per_leaf):
    place = torch.arange(len(leaves)) - torch.searchsorted(leaves, leaves)
    return leaves.where(place < per_leaf, torch.from_numpy(TREE.parent)[leaves])


def test_names_alone_teach_classes_of_any_size(photos):
    features, leaves, texts = photos
    found, names = inferred(features, texts, torch.full_like(leaves, ROOT))
    zero_shot = torch.from_numpy(TREE.leaves)[names.logits(torch.arange(len(leaves))).argmax(dim=1)]
    assert (found == leaves).float().mean() > (zero_shot == leaves).float().mean() > 0.5
    assert (found == TREE.leaves[-1]).sum() > 4 * (found == TREE.leaves[0]).sum()


def test_names_help_few_labels(photos):
    features, leaves, texts = photos
    labels = with_few_leaves(leaves, 1)
    features = features + 2 * torch.randn(features.shape, generator=torch.manual_seed(2))
    named, plain = ((inferred(features, t, labels)[0] == leaves).sum() for t in (texts, None))
    assert named > plain + 0.02 * len(leaves)


def test_names_that_say_nothing_do_no_harm(photos):
    features, leaves, texts = photos
    labels = with_few_leaves(leaves, 4)
    nonsense = 0.25 * F.normalize(torch.randn(texts.shape, generator=torch.manual_seed(1)))
    found, names = inferred(features, nonsense, labels)
    assert (
        names.inverse_temperature <= 25 < inferred(features, texts, labels)[1].inverse_temperature
    )
    assert (found == leaves).sum() >= (inferred(features, None, labels)[0] == leaves).sum() - 5


def test_without_labels_names_must_fit_better_than_decoys(photos):
    features, leaves, texts = photos
    nonsense, decoys = 0.25 * F.normalize(
        torch.randn(2, 12, 32, generator=torch.manual_seed(1)), dim=2
    )
    images, none = F.normalize(features), torch.full_like(leaves, ROOT)
    assert NamePrior.fit(TREE, images, nonsense, none, decoys).inverse_temperature == 0
    assert NamePrior.fit(TREE, images, texts, none, decoys).inverse_temperature == 100
