"""The few-shot methods, with and without their head start."""

from itertools import product

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from hrn import HrnError
from hrn.fitting.loop import FeatureSource
from hrn.graphs.fewshot.classifiers import PairNetwork, Prototype, Task
from hrn.graphs.fewshot.config import FewShotConfig
from hrn.graphs.fewshot.egnn import edge_loss, first_edges, next_edges, vote
from hrn.graphs.fewshot.episodes import Sampler, Shape
from hrn.graphs.fewshot.gnn import ActiveSelector
from hrn.graphs.fewshot.learner import (
    Conv4,
    Features,
    Learner,
    load_learner,
    save_learner,
    score,
    train_episodes,
)

GNN = {"method": "gnn"}
EGNN = {"method": "egnn"}
ALONE = {"method": "egnn", "transductive": False}
EVERY = pytest.mark.parametrize("settings", [GNN, EGNN, ALONE], ids=["gnn", "egnn", "egnn-alone"])
STARTS = pytest.mark.parametrize("head_start", [True, False], ids=["head-start", "paper"])

NODES = np.arange(30).repeat(10)
_draw = torch.Generator().manual_seed(0)
POINTS = torch.randn(30, 8, generator=_draw)[NODES] + 0.3 * torch.randn(300, 8, generator=_draw)


def learner(stirred=True, **settings):
    """With `stirred`, no part of a head start is left at 0, where it would hide mistakes."""
    torch.manual_seed(0)
    config = FewShotConfig(**{"ways": 3, "shots": 2} | settings)
    made = Learner(config, Features(8, "digest"))
    for parameter in made.parameters():
        if stirred and not parameter.ndim:
            parameter.data += 0.5
    return made


def episodes(ways=3, shots=2, labelled=2, count=2):
    sampler = Sampler(NODES, [np.arange(30)], Shape(ways, shots, labelled, 4))
    return sampler.draw(count, np.random.default_rng(0), uneven=True)


def judge(made, drawn):
    return made.classifier(made.task(POINTS[drawn.rows], drawn))


def close(first, second):
    torch.testing.assert_close(first, second, atol=1e-4, rtol=1e-4)


def test_the_pair_network_equals_one_pair_at_a_time():
    network, nodes = PairNetwork(8).eval(), POINTS[:8].view(2, 4, 8)
    slow = torch.zeros(2, 4, 4)
    for graph, i, j in product(range(2), range(4), range(4)):
        gap = (nodes[graph, i] - nodes[graph, j]).abs()
        slow[graph, i, j] = network.layers(gap[None, None]).squeeze() * (i != j)
    close(network(nodes), slow)


def test_prototype_picks_the_nearest_mean_of_the_labelled_supports():
    drawn = episodes(shots=3, labelled=2, count=1)
    unit = F.normalize(POINTS[drawn.rows[0]], dim=1)
    means = torch.stack([unit[3 * slot : 3 * slot + 2].mean(dim=0) for slot in range(3)])
    cosines = F.cosine_similarity(unit[9:, None], means, dim=2)
    close(Prototype()(Task(POINTS[drawn.rows], drawn.labels)).logits[0], 20 * cosines)


@EVERY
def test_a_head_start_is_the_prototype_solution(settings):
    drawn = episodes(labelled=1)
    baseline = Prototype()(Task(POINTS[drawn.rows], drawn.labels))
    close(judge(learner(stirred=False, **settings), drawn).logits, baseline.logits)


@EVERY
@STARTS
def test_the_order_of_the_supports_does_not_matter(settings, head_start):
    made, drawn = learner(**settings, head_start=head_start), episodes()
    order = torch.tensor([4, 2, 5, 0, 1, 3, 6, 7, 8, 9])
    mixed = drawn._replace(rows=drawn.rows[:, order], labels=drawn.labels[:, order[:6]])
    first, second = judge(made, drawn), judge(made, mixed)
    close(first.logits, second.logits)
    order = order[: first.edges[-1].shape[1]]
    close(first.edges[-1][:, order][:, :, order], second.edges[-1])


@EVERY
@STARTS
def test_no_hidden_or_query_label_leaks(settings, head_start):
    made, drawn = learner(**settings, head_start=head_start), episodes(labelled=1)
    other = drawn._replace(classes=(drawn.classes + 1) % 3)
    assert torch.equal(judge(made, drawn).logits, judge(made, other).logits)


@EVERY
@STARTS
def test_only_a_transductive_method_sees_the_other_queries(settings, head_start):
    made, drawn = learner(**settings, head_start=head_start), episodes()
    fewer = drawn._replace(rows=drawn.rows[:, :7])
    gap = (judge(made, drawn).logits[:, :1] - judge(made, fewer).logits).abs().max()
    assert (gap > 2e-5) == (settings is EGNN)


@STARTS
def test_gnn_edges_are_rows_of_weights_without_a_diagonal(head_start):
    for edges in judge(learner(**GNN, head_start=head_start), episodes()).edges:
        close(edges.sum(dim=2), torch.ones(8, 7))
        assert not edges.diagonal(dim1=1, dim2=2).any()


def test_gnn_has_the_papers_widths_and_refuses_other_ways():
    made = learner(**GNN, ways=5)
    assert [pair.layers[0].linear.in_features for pair in made.classifier.pairs] == [133, 181, 229]
    with pytest.raises(HrnError, match="5 ways, not 3"):
        judge(made, episodes())


@pytest.mark.parametrize(("learned", "training"), list(product([True, False], repeat=2)))
def test_the_selector_picks_exactly_one_hidden_support(learned, training):
    labels = episodes(shots=3, labelled=1, count=20).labels
    picks = ActiveSelector(8, learned).train(training)(POINTS[:200].view(20, 10, 8), labels)[..., 0]
    close(picks.sum(dim=1), torch.ones(20))
    close(picks.amax(dim=1), torch.ones(20))
    assert not picks[labels.any(dim=2)].any()


@STARTS
def test_only_the_picked_label_reaches_an_active_gnn(head_start):
    made = learner(**GNN, labelled=1, active="learned", head_start=head_start)
    drawn = episodes(labelled=1, count=1)
    drawn = drawn._replace(rows=drawn.rows[:, :7])
    matters = []
    for hidden in (1, 3, 5):
        lie = drawn.classes.clone()
        lie[0, hidden] = (lie[0, hidden] + 1) % 3
        answers = (judge(made, some).logits for some in (drawn, drawn._replace(classes=lie)))
        matters.append(not torch.equal(*answers))
    assert sum(matters) == 1


def test_the_selectors_weights_get_a_gradient():
    made, drawn = learner(**GNN, labelled=1, active="learned").train(), episodes(labelled=1)
    made.classifier.selector.weights.data *= 0.01
    made.classifier.loss(judge(made, drawn), drawn).backward()
    assert made.classifier.selector.weights.grad.abs().sum() > 0


@pytest.mark.parametrize("shots", [1, 2])
def test_egnn_edges_follow_the_papers_update(shots):
    labels = episodes(shots=shots, labelled=1, count=1).labels
    count = 3 * shots + 2
    edges = first_edges(labels, count) * (1 - torch.eye(count))
    assert edges[0, :, 0, shots].tolist() == [0, 1]
    assert edges[0, :, 0, -1].tolist() == [0.5, 0.5]
    alike = torch.rand(1, count, count)
    both, slow = torch.stack([alike[0], 1 - alike[0]]), torch.zeros(2, count, count)
    for c, i, j in product(range(2), range(count), range(count)):
        row = edges[0, c, i]
        update = both[c, i, j] * row[j] * row.sum() / (both[c, i] * row).sum()
        slow[c, i, j] = (update if i != j else 1 - c) + 1e-6
    updated = next_edges(edges, alike)[0]
    close(updated, slow / slow.sum(dim=0))
    close(updated.sum(dim=0), torch.ones(count, count))
    assert 0 <= updated.min() <= updated.max() <= 1


def test_the_edge_loss_averages_true_and_false_edges_apart():
    same, classes = torch.rand(1, 5, 5), torch.tensor([[0, 1, 0, 0, 1]])
    pairs = [(i, j) for i, j in product(range(5), repeat=2) if i != j and max(i, j) >= 2]
    true = [same[0, i, j] for i, j in pairs if classes[0, i] == classes[0, j]]
    false = [1 - same[0, i, j] for i, j in pairs if classes[0, i] != classes[0, j]]
    slow = -torch.stack(true).log().mean() - torch.stack(false).log().mean()
    close(edge_loss(same, classes, supports=2), slow)


def test_the_vote_does_not_favour_a_class_with_more_shots():
    labels = F.one_hot(torch.tensor([[0, 0, 0, 1]])).float()
    close(vote(torch.full((1, 5, 5), 0.5), labels), torch.ones(1, 1, 2))


@STARTS
def test_renaming_classes_permutes_egnns_answers(head_start):
    made, drawn, names = learner(**EGNN, head_start=head_start), episodes(), [2, 0, 1]
    renamed = drawn._replace(labels=drawn.labels[..., names])
    close(judge(made, renamed).logits, judge(made, drawn).logits[..., names])


@pytest.mark.parametrize(("ways", "layers"), [(3, 1), (10, 2), (10, 3)])
def test_egnn_runs_at_other_ways_and_depths(ways, layers):
    prediction = judge(learner(**EGNN, ways=5, layers=layers), episodes(ways, 1, 1))
    assert prediction.logits.shape == (2, 4, ways)
    assert prediction.logits.isfinite().all()
    assert len(prediction.edges) == layers


@EVERY
def test_the_papers_forms_learn_classes_that_they_never_saw(settings):
    sizes = {"ways": 2, "shots": 1, "queries": 3, "layers": 2, "steps": 100, "batch_size": 8}
    made = learner(**settings, **sizes, head_start=False, learning_rate=1e-2)
    pools = np.split(np.arange(30), [20, 25])
    train, val, test = (Sampler(NODES, [pool], made.config.shape()) for pool in pools)
    source = FeatureSource(POINTS, torch.device("cpu"))
    train_episodes(made, source, train, val, seed=0)
    assert score(made, source, test.draw(50, np.random.default_rng(0), True)).method.mean() > 0.75


def test_conv4_gives_the_papers_embedding():
    assert Conv4().eval()(torch.zeros(2, 3, 84, 84, dtype=torch.uint8)).shape == (2, 128)


def test_a_saved_network_answers_the_same_and_a_damaged_one_is_named(tmp_path):
    made, path = learner(**EGNN), tmp_path / "fewshot.safetensors"
    save_learner(made, path)
    loaded = load_learner(tmp_path)
    assert torch.equal(judge(loaded, episodes()).logits, judge(made, episodes()).logits)
    path.write_bytes(path.read_bytes().replace(b'_version":"3"', b'_version":"4"'))
    with pytest.raises(HrnError, match="Upgrade"):
        load_learner(path)
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(HrnError, match="damaged"):
        load_learner(path)
