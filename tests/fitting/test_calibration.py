import numpy as np
import pytest
import torch

from hrn.fitting.calibration import HeldOutOutputs, calibrate
from hrn.fitting.folds import fold_bias, held_out_folds, representative
from hrn.metrics.scores import calibration_error
from hrn.models.losses import IMPOSSIBLE
from hrn.models.pseudo_labels import PseudoLabels
from hrn.models.tree_index import TreeIndex
from hrn.taxonomy import ROOT, Taxonomy

TREE = Taxonomy("fs", [(family, species) for family in "abc" for species in "xyz"])
INDEX = TreeIndex(TREE)


def held_out(count, exaggeration, seed=0):
    """Labels drawn from known probabilities, with evidence that over- or understates them."""
    torch.manual_seed(seed)
    logits = 3 * torch.randn(count, 9)
    columns = torch.multinomial(logits.softmax(dim=1), 1)
    similarity = (0.2 + 0.05 * torch.randn(count, 9)).scatter_add(
        1, columns, torch.full((count, 1), 0.5)
    )
    evidence = INDEX.spread(exaggeration * logits, IMPOSSIBLE)
    return HeldOutOutputs(evidence, similarity, INDEX.leaves[columns[:, 0]], torch.arange(count))


@pytest.mark.parametrize("exaggeration", [0.25, 1, 4])
def test_the_true_temperature_is_recovered(exaggeration):
    calibration = calibrate(TREE, torch.eye(9), [held_out(3000, exaggeration)], True)
    assert calibration.inverse_temperature.item() == pytest.approx(1 / exaggeration, rel=0.12)
    assert (
        calibration_error(
            calibration.held_out_scores[:, -1].numpy(), calibration.held_out_right[:, -1].numpy()
        )
        < 0.04
    )


def test_an_unfamiliar_photo_gets_no_leaf_however_sure_the_softmax_is():
    calibration = calibrate(TREE, torch.eye(9), [held_out(500, 1)], True)
    evidence = INDEX.spread(30 * torch.eye(9)[[0, 0]], IMPOSSIBLE)
    familiar, strange = calibration(INDEX, evidence, torch.tensor([0.7, 0.1]))[:, TREE.leaves[0]]
    assert familiar > 0.95 and strange < 0.1


@pytest.mark.parametrize("complete", [True, False])
def test_a_parent_is_at_least_the_sum_of_its_children(complete):
    calibration = calibrate(TREE, torch.eye(9), [held_out(200, 1)], complete)
    calibration.gates[1] = torch.tensor([0, 5])  # more open than the gate above it
    probabilities = calibration(INDEX, torch.randn(50, len(TREE)), torch.rand(50))
    families, species = probabilities.split(TREE.sizes, dim=1)
    assert (families >= species.view(50, 3, 3).sum(dim=2) - 1e-6).all()
    assert (families.sum(dim=1) <= 1 + 1e-6).all()


@pytest.mark.parametrize("seed", range(5))
def test_folds_keep_groups_whole_and_leave_each_leaf_a_photo(seed):
    rng = np.random.default_rng(seed)
    groups = rng.integers(40, size=90)
    nodes = rng.integers(ROOT, len(TREE), 40)[groups]
    folds = [fold.numpy() for fold in held_out_folds(TREE, nodes, groups, 5, 5, seed)]
    assert len(np.unique(np.concatenate(folds))) == sum(map(len, folds)) > 0
    for fold in folds:
        rest = np.delete(np.arange(90), fold)
        assert not set(groups[fold]) & set(groups[rest])
        assert set(nodes[fold]) <= set(nodes[rest]) - {ROOT}


def test_a_leaf_that_is_always_labelled_does_not_flood_the_trials():
    leaves = torch.from_numpy(TREE.leaves).repeat_interleave(200)
    given = torch.where((torch.arange(1800) % 10 == 0) | (leaves == leaves[0]), leaves, ROOT)
    targets = PseudoLabels(given, leaves[:, None], (given == ROOT).float()[:, None])
    counts = leaves[representative(TREE, torch.nonzero(given != ROOT)[:, 0], targets)].bincount()
    assert counts[leaves[0]] < 50 and counts[leaves[-1]] == 20


def test_a_head_that_is_too_sure_only_among_siblings_is_calibrated_at_both_levels():
    held = held_out(4000, 1)
    leaves = held.evidence[:, 3:].view(-1, 3, 3)
    best = leaves.amax(dim=2, keepdim=True)
    held = held._replace(evidence=INDEX.spread((best + 4 * (leaves - best)).flatten(1), IMPOSSIBLE))
    calibration = calibrate(TREE, torch.eye(9), [held], True)
    assert calibration.sibling_scale.item() == pytest.approx(1 / 4, rel=0.25)
    for level in range(2):
        assert (
            calibration_error(
                calibration.held_out_scores[:, level].numpy(),
                calibration.held_out_right[:, level].numpy(),
            )
            < 0.04
        )


def test_folds_are_allowed_for_only_where_labels_are_few():
    def labels(per_leaf):
        nodes = [*TREE.leaves.repeat(per_leaf), *[ROOT] * 500]
        return np.array(nodes)

    assert fold_bias(TREE, labels(3)) > 0.1 and fold_bias(TREE, labels(100)) < 0.01
