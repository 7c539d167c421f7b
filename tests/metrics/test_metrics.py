import numpy as np
import pytest
from sklearn import metrics as sk
from sklearn.calibration import calibration_curve

from hrn.metrics.paths import best_paths, best_per_level
from hrn.metrics.scores import (
    answer_metrics,
    calibration_error,
    compute_metrics,
    node_precision,
    node_recall,
)
from hrn.taxonomy import ROOT, Taxonomy

TREE = Taxonomy("ofs", [(o, f, s) for o in "ab" for f in "cd" for s in "efg"])


def scored(tree, truth, scores, decide=best_per_level):
    return compute_metrics(tree, truth, decide(tree, scores), lambda: np.array_split(scores, 3))


def one_hot(tree, nodes):
    return tree.contains(np.arange(len(tree))[None], np.asarray(nodes)[:, None])


def nodes(*names):
    return np.array([TREE.index(name) for name in names])


@pytest.mark.parametrize("seed", range(8))
def test_figures_match_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    truth = rng.choice(TREE.leaves if seed % 2 else len(TREE), 300)
    targets = one_hot(TREE, truth)
    # Rounding makes ties, which average precision must treat as one threshold.
    scores = (0.3 * targets + 0.7 * rng.random(targets.shape)).round(1 + seed).astype(np.float32)
    figures = scored(TREE, truth, scores)
    for level, (found, columns) in enumerate(zip(figures["levels"], TREE.slices, strict=True)):
        rows = TREE.depth(truth) > level
        wanted, given = targets[rows, columns], scores[rows, columns]
        assert found["count"] == rows.sum()
        assert found["oa"] == pytest.approx(sk.accuracy_score(wanted.argmax(1), given.argmax(1)))
        assert found["map"] == pytest.approx(sk.average_precision_score(wanted, given))
    known = TREE.level < TREE.depth(truth)[:, None]
    assert figures["auprc"] == pytest.approx(
        sk.average_precision_score(targets[known], scores[known])
    )


@pytest.mark.parametrize("seed", range(8))
def test_hierarchical_figures_are_micro_averages_over_paths(seed, random_tree):
    tree, rng = random_tree(seed), np.random.default_rng(seed)
    truth, guesses = rng.choice(tree.leaves, (2, 60))
    figures = scored(tree, truth, one_hot(tree, guesses).astype(np.float32), best_paths)
    pairs = one_hot(tree, truth).ravel(), one_hot(tree, guesses).ravel()
    wanted = sk.precision_recall_fscore_support(*pairs, average="binary")[:3]
    found = [figures[f"hierarchical_{name}"] for name in ("precision", "recall", "f")]
    assert found == pytest.approx(wanted)
    assert figures["leaf_accuracy"] == figures["full_path_accuracy"] == (truth == guesses).mean()
    assert figures["inconsistency"] == 0


def test_calibration_error_matches_scikit_learns_curve():
    rng = np.random.default_rng(0)
    confidence = rng.random(2000)
    correct = rng.random(2000) < 0.25 + confidence / 2
    achieved, claimed = calibration_curve(correct, confidence, n_bins=15, strategy="uniform")
    weights = np.histogram(confidence, 15, (0, 1))[0]
    wanted = np.average(abs(achieved - claimed), weights=weights)
    assert calibration_error(confidence, correct) == pytest.approx(wanted)


def test_severity_is_the_height_of_the_common_ancestor():
    guesses = one_hot(TREE, nodes("ace", "acf", "ade", "bce")).astype(np.float32)
    assert scored(TREE, nodes(*["ace"] * 4), guesses)["mistake_severity"] == (1 + 2 + 3) / 3


def test_levels_chosen_alone_can_contradict_each_other():
    scores = np.zeros((2, len(TREE)), np.float32)
    scores[0, nodes("a", "ac", "ace")] = scores[1, nodes("b", "ac", "ace")] = 1
    figures = scored(TREE, nodes("ace", "ace"), scores)
    assert (figures["inconsistency"], figures["full_path_accuracy"]) == (0.5, 0.5)
    assert figures["levels"][2]["oa"] == 1


def test_a_leaf_that_ends_early_is_not_outvoted_by_a_longer_path():
    tree = Taxonomy("fs", [("a",), ("b", "x")])
    assert best_paths(tree, np.array([[0.55, 0.45, 0.45]])).nodes.tolist() == [[0, ROOT]]


def test_answers_are_judged_only_where_the_truth_can_tell():
    truth = nodes("ace", "ace", "ace", "ac", "ac", "ace")
    figures = answer_metrics(TREE, truth, nodes("ace", "a", "acf", "ace", "bce", ""))
    assert figures == {
        "right": 2 / 4,
        "leaf_share": 4 / 6,
        "no_answer": 1 / 6,
        "mean_depth": 13 / 6,
    }


@pytest.mark.parametrize("seed", range(8))
def test_each_nodes_precision_and_recall_match_a_count_by_hand(seed, random_tree):
    tree, rng = random_tree(seed), np.random.default_rng(seed)
    truth, answers = rng.integers(ROOT, len(tree), (2, 200))
    paths = [
        [(*tree.paths, ())[node] for node in pair] for pair in zip(truth, answers, strict=True)
    ]
    precision, recall = (
        rate(tree, truth, answers, np.arange(200))["share"]
        for rate in (node_precision, node_recall)
    )
    for node, own in enumerate(tree.paths):
        depth = len(own)
        found = [answer[:depth] == own for true, answer in paths if true[:depth] == own]
        right = [
            true[:depth] == own
            for true, answer in paths
            if answer[:depth] == own and not (len(true) < depth and own[: len(true)] == true)
        ]
        wanted = [np.mean(hits) if hits else np.nan for hits in (right, found)]
        assert [precision[node], recall[node]] == pytest.approx(wanted, nan_ok=True)
