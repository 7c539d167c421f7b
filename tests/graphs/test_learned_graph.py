from dataclasses import replace

import numpy as np
import pytest
import torch
from hrn_evaluation.benchmarks.citation import Citations, selected_topics
from torch.nn import functional as F

from hrn.graphs import gcn, learned_graph
from hrn.graphs.learned_graph import GraphSettings, train_gcn
from hrn.models.tree_index import TreeIndex
from hrn.taxonomy import ROOT, Taxonomy

TREE = Taxonomy("fs", ["ab", "ac", "de", "df"])
SETTINGS = GraphSettings(hidden=6, dropout=0, epochs=7, period=3)
SIZE = 24


@pytest.fixture
def problem(blobs):
    features, leaves = blobs(TREE, SIZE // 4)
    ends = torch.randint(SIZE, (2, 30), generator=torch.Generator().manual_seed(0))
    return features, ends, leaves.index_fill(0, torch.arange(0, SIZE, 2), ROOT)


def logits(features, ends, labels, settings=SETTINGS):
    *_, last = train_gcn(features, gcn.input_graph(ends, SIZE), TreeIndex(TREE), labels, settings)
    return torch.cat([block for _, block in last.logits(torch.arange(SIZE))])


@pytest.mark.parametrize("hidden", [3, 6], ids=["narrow", "wide"])
def test_without_lambda_and_beta_it_is_a_plain_gcn(problem, hidden):
    features, ends, labels = problem
    adjacency, known = gcn.input_graph(ends, SIZE)(torch.eye(SIZE)), labels != ROOT
    torch.manual_seed(0)
    first, second = learned_graph._layer(32, hidden), learned_graph._layer(hidden, 4)
    weights = [*first.parameters(), *second.parameters()]
    optimizer = torch.optim.Adam(weights, 0.005, weight_decay=5e-4)

    def forward():
        return second(adjacency @ first(adjacency @ features).relu())

    for _ in range(SETTINGS.epochs):
        optimizer.zero_grad()
        F.cross_entropy(forward()[known], labels[known] - TREE.leaves[0]).backward()
        optimizer.step()
    plain = replace(SETTINGS, hidden=hidden).plain()
    torch.testing.assert_close(logits(*problem, plain), forward())


def test_the_graph_is_rebuilt_from_the_hidden_layer_once_a_period(problem):
    features, ends, labels = problem
    graph, identity = gcn.input_graph(ends, SIZE), torch.eye(SIZE)
    expected = given = graph(identity)
    for number, epoch in enumerate(train_gcn(features, graph, TreeIndex(TREE), labels, SETTINGS)):
        torch.testing.assert_close(epoch.graph(identity), expected)
        if number in (2, 5):
            expected = 0.2 * given + 0.8 * gcn.cosine_graph(epoch.hidden)(identity)
    assert not expected.allclose(given)


def test_permuting_vertices_permutes_outputs(problem):
    features, ends, labels = problem
    order = torch.randperm(SIZE)
    moved = logits(features[order], order.argsort()[ends], labels[order])
    torch.testing.assert_close(moved, logits(*problem)[order], atol=1e-4, rtol=0)


def test_sparse_features_and_small_blocks_change_nothing(problem, monkeypatch):
    features, ends, labels = problem
    expected = logits(*problem)
    monkeypatch.setattr(learned_graph, "_LOGITS_AT_ONCE", 20)
    torch.testing.assert_close(logits(features.to_sparse(), ends, labels), expected)


def test_the_citation_benchmark_never_reads_a_test_label(problem):
    features, ends, _ = problem
    topics, splits = torch.arange(SIZE) // 6, torch.arange(SIZE).view(-1, 3).T
    papers = Citations(features, gcn.input_graph(ends, SIZE), topics, *splits)
    changed = papers._replace(labels=topics.index_fill(0, papers.test, 9))
    assert selected_topics(papers, SETTINGS, 0).equal(selected_topics(changed, SETTINGS, 0))


def test_photos_are_joined_to_their_nearest_that_may_share_a_leaf(problem, monkeypatch):
    monkeypatch.setattr(gcn, "NEIGHBOURS", 3)
    features, labels = problem[0], np.resize(np.arange(ROOT, len(TREE)), SIZE)
    under = TREE.contains(labels[:, None], TREE.leaves)
    cosines = F.normalize(features) @ F.normalize(features).T
    cosines[torch.from_numpy(~(under @ under.T))] = -2
    near = cosines >= cosines.topk(4).values[:, -1:]
    joined = gcn.photo_graph(TREE, labels, features)(torch.eye(SIZE)) > 0
    assert joined.equal(near | near.T)
