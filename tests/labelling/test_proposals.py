import numpy as np
import pytest
import torch

from hrn.config import Config
from hrn.fitting.head import HeadFitter
from hrn.labelling.proposals import METHODS, Proposals, propose, score_proposals
from hrn.labelling.suspects import Suspects, find_suspects
from hrn.taxonomy import ROOT, Taxonomy

TREE = Taxonomy("fs", ["ab", "ac", "ad", "ef", "eg", "hi"])

every_method = pytest.mark.parametrize("method", METHODS)


def fitted(features, labels, tree=TREE, complete=False):
    photos = HeadFitter(
        tree, features, torch.tensor(labels), complete, Config(), torch.device("cpu")
    )
    return photos, photos.pseudo_labels()


def coarsened(tree, leaves):
    """One photo in four keeps its leaf, and one in eight has no label."""
    turn = np.arange(len(leaves))
    return np.select([turn % 4 == 0, turn % 8 == 1], [leaves, ROOT], tree.parent[leaves])


@every_method
def test_hidden_leaves_are_found(method, blobs):
    features, leaves = blobs(TREE, 24)
    given = coarsened(TREE, leaves.numpy())
    proposals = propose(*fitted(features, given), METHODS[method], given)
    assert score_proposals(TREE, given, leaves.numpy(), proposals)["accuracy"] > 0.9
    assert (proposals.leaves[TREE.at_leaf(given)] == ROOT).all()
    assert ((proposals.confidence > 0) == (proposals.leaves != ROOT)).all()


@every_method
@pytest.mark.parametrize("seed", range(3))
def test_a_proposal_lies_under_the_label_whatever_the_photo_shows(method, seed, random_tree, blobs):
    tree = random_tree(seed)
    features, leaves = blobs(tree, 8)
    given = np.random.default_rng(seed).permutation(coarsened(tree, leaves.numpy()))
    proposed, _ = propose(*fitted(features, given, tree, True), METHODS[method], given)
    made = proposed != ROOT
    assert made.any() and tree.at_leaf(proposed[made]).all()
    assert tree.contains(given[made], proposed[made]).all()


@every_method
def test_none_is_proposed_for_a_leaf_without_labels_or_a_stray_photo(method, blobs):
    features, leaves = blobs(TREE, 24)
    given, unknown = coarsened(TREE, leaves.numpy()), leaves.numpy() == TREE.find("d")
    given[unknown], stray = TREE.find("a"), 2
    features[stray] = features[-1]
    proposed, _ = propose(*fitted(features, given), METHODS[method], given)
    assert (proposed[unknown] == ROOT).mean() > 0.9 and proposed[stray] == ROOT
    assert (proposed[~unknown & ~TREE.at_leaf(given)] != ROOT).mean() > 0.9


def test_the_score_skips_only_children_and_counts_no_proposal_as_a_miss():
    b, c, i, a, h = map(TREE.find, "bciah")
    given, truth = np.array([a, a, ROOT, h, b]), np.array([b, c, i, i, b])
    proposals = Proposals(np.array([b, ROOT, i, i, ROOT]), np.ones(5))
    assert score_proposals(TREE, given, truth, proposals) == {"hidden": 3, "accuracy": 2 / 3}


def test_wrong_labels_at_any_level_are_listed_and_nothing_else(blobs):
    features, leaves = blobs(TREE, 12)
    labels = leaves.numpy().copy()
    labels[[0, 13, 40]] = TREE.find("c"), TREE.find("e"), ROOT
    labels[-11:] = TREE.find("h")  # which leaves one photo of i, with no labelled one to match
    suspects = find_suspects(*fitted(features, labels))
    assert dict(zip(*suspects[:2], strict=True)) == {0: TREE.find("b"), 13: TREE.find("c")}
    sure = Proposals(labels, np.ones(len(labels)))
    assert np.flatnonzero(sure.doubting(suspects, labels).confidence <= 0.1).tolist() == [0, 13]


def test_a_leaf_whose_only_photo_is_doubted_is_not_proposed_as_sure():
    typo, sound = TREE.leaves[:2]
    labels = np.array([typo, sound, sound, ROOT, ROOT])
    suspects = Suspects(np.array([0, 1]), np.array([sound, typo]), np.array([0.99, 0.99]))
    proposals = Proposals(np.array([ROOT, ROOT, ROOT, typo, sound]), np.ones(5))
    assert proposals.doubting(suspects, labels).confidence[3:] == pytest.approx([0.01, 1], rel=0.01)
