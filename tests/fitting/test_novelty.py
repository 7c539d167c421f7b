"""What a fit answers for junk, for unknown nodes, and for a coarse label that matches no leaf."""

import numpy as np
import pytest
import torch

from hrn.config import HeadSettings
from hrn.fitting.fit import fit
from hrn.fitting.head import HeadFitter
from hrn.inference.decisions import answers, shortfall, thresholds_for
from hrn.metrics.paths import best_paths
from hrn.taxonomy import ROOT, Taxonomy

WORLD = Taxonomy("ofs", [(o, f, s) for o in "AB" for f in "pqr" for s in "wxyz"])


def answerer(tree, features, labels, **more):
    result = fit(HeadFitter(tree, features, labels, **more), np.arange(len(labels)))

    @torch.no_grad()
    def answer(new):
        paths = best_paths(tree, result.calibration.probabilities(result.fitted.head, new).numpy())
        return answers(paths, thresholds_for(result.calibration.held_out(), 0.95))

    answer.calibration = result.calibration
    answer.held_out = result.calibration.held_out()
    return answer


def within(tree, features, leaves):
    """The photos of `WORLD` whose leaf is in `tree`, and their labels there."""
    moved = torch.tensor([ROOT if (n := tree.index(p)) is None else n for p in WORLD.paths])[leaves]
    return features[moved != ROOT], moved[moved != ROOT]


@pytest.mark.parametrize("leaves", [2, 12])
def test_other_things_get_no_answer_from_a_small_model_of_one_order(leaves, blobs):
    tree = Taxonomy("ofs", [WORLD.paths[leaf] for leaf in WORLD.leaves[:leaves]])
    answer = answerer(tree, *within(tree, *blobs(WORLD, 6)))
    features, truth = blobs(WORLD, 20, seed=1)
    assert (answer(within(tree, features, truth)[0]) != ROOT).mean() > 0.95
    assert (answer(features[WORLD.contains(WORLD.find("B"), truth.numpy())]) == ROOT).all()


def test_blanks_get_no_answer_unless_they_were_labelled(blobs):
    features, labels = blobs(WORLD, 6)
    near = features[labels == labels[0]].mean(dim=0)
    blank = near + 0.9 * torch.randn(32, generator=torch.manual_seed(0))
    assert answerer(WORLD, features, labels)(blank[None]) != ROOT
    assert answerer(WORLD, features, labels, blanks=blank[None])(blank[None]) == ROOT
    assert answerer(WORLD, features, labels, blanks=near[None])(near[None]) == labels[0].item()


def test_an_unknown_species_stops_at_its_family_and_an_unknown_family_above_it(blobs):
    seen = [p for p in WORLD.paths if len(p) == 3 and p[2] != "z" and p[:2] != ("A", "r")]
    tree = Taxonomy("ofs", seen)
    answer = answerer(tree, *within(tree, *blobs(WORLD, 20, spread=0.9)))
    features, truth = blobs(WORLD, 20, seed=1, spread=0.9)
    paths, depth = [WORLD.paths[leaf] for leaf in truth], tree.depth(answer(features))
    known, new_family = np.array([(p in seen, p[:2] == ("A", "r")) for p in paths]).T
    assert (depth[known] == 3).mean() > 0.8
    assert (depth[~known & ~new_family] == 3).mean() < 0.2
    assert (depth[new_family] >= 2).mean() < 0.3 and (depth[new_family] == 3).mean() < 0.05
    answer.calibration.limits[-1] = 1
    assert tree.depth(answer(features)).max() == 2


@pytest.mark.parametrize("self_training", [True, False])
def test_a_coarse_label_that_matches_no_leaf_is_a_class(self_training, blobs):
    inside = "A > r" if self_training else "B"
    branch = WORLD.find(inside)
    kept = [WORLD.paths[n] for n in WORLD.leaves if not WORLD.contains(np.array(branch), n)]
    tree = Taxonomy("ofs", [*kept, *([] if self_training else [("B", "p", "unlabelled")])])
    label = tree.find(inside[0])

    def labelled(seed):
        features, leaves = blobs(WORLD, 10, seed)
        nodes = [tree.index(WORLD.paths[leaf]) for leaf in leaves]
        return features, torch.tensor([label if node is None else node for node in nodes])

    answer = answerer(tree, *labelled(0), config=HeadSettings(self_training=self_training))
    features, truth = labelled(1)
    right = answer(features) == truth.numpy()
    assert right[truth == label].mean() > 0.9 and right[truth != label].mean() > 0.9


def test_frames_of_one_observation_are_one_piece_of_evidence(blobs):
    features, labels = blobs(WORLD, 8)
    assert not shortfall(answerer(WORLD, features, labels).held_out, 0.95)
    bursts = answerer(WORLD, features, labels, observations=labels.numpy())
    assert "24 held-out observations" in shortfall(bursts.held_out, 0.95)


def test_two_far_leaves_are_told_apart_in_every_fold():
    """Their difference lies along one principal axis, which the head's ReLU must not cut."""
    tree = Taxonomy("ofs", [("A", "p", "w"), ("B", "q", "x")])
    labels = torch.from_numpy(tree.leaves).repeat_interleave(24)
    features = torch.randn(48, 600, generator=torch.manual_seed(0))
    features[:, 0] += 40 * (labels == labels[0])
    answer = answerer(tree, features, labels, config=HeadSettings(steps=1))
    assert answer.held_out["held_out_right"].all()
