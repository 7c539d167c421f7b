"""Each graph against the dense matrix that the paper writes."""

import pytest
import torch
from torch.nn import functional as F

from hrn.graphs import gcn

SIZE = 12


def norm(matrix):
    scale = matrix.sum(dim=1).rsqrt().nan_to_num(posinf=0)
    return scale[:, None] * matrix * scale


def cosines(points):
    return F.normalize(points) @ F.normalize(points).T


def assert_is(graph, matrix):
    values, weights = torch.randn(SIZE, 3, requires_grad=True), torch.randn(SIZE, 3)
    torch.testing.assert_close(graph(torch.eye(SIZE)), matrix)
    torch.testing.assert_close(matrix, matrix.T)
    (graph(values) * weights).sum().backward()
    torch.testing.assert_close(values.grad, matrix.T @ weights)


@pytest.fixture
def hidden():
    torch.manual_seed(0)
    return torch.randn(SIZE, 5).relu().index_fill(0, torch.tensor(3), 0)


def test_the_input_graph_ignores_direction_and_repeats():
    ends = torch.tensor([[0, 1, 1, 2, 5, 5], [1, 0, 2, 2, 7, 7]])
    adjacency = torch.eye(SIZE)
    adjacency[ends[0], ends[1]] = adjacency[ends[1], ends[0]] = 1
    assert_is(gcn.input_graph(ends, SIZE), norm(adjacency))


def test_the_factored_cosine_graph_is_the_dense_one_even_with_a_zero_row(hidden):
    assert_is(gcn.cosine_graph(hidden), norm(cosines(hidden)))


def test_blending_mixes_the_matrices(hidden):
    alone = gcn.input_graph(torch.zeros(2, 0, dtype=torch.int64), SIZE)
    mixed = 0.2 * torch.eye(SIZE) + 0.8 * norm(cosines(hidden))
    assert_is(gcn.blended(alone, gcn.cosine_graph(hidden), 0.8), mixed)


@pytest.mark.parametrize("count", [3, SIZE, 100])
def test_top_rows_of_signed_points_keep_no_negative_cosine(count, monkeypatch):
    monkeypatch.setattr(gcn, "_PAIRS_AT_ONCE", 5 * SIZE)
    torch.manual_seed(0)
    points = torch.randn(SIZE, 4)
    dense = cosines(points)
    kept = dense >= dense.topk(min(count, SIZE)).values[:, -1:]
    graph = gcn.sparse_graph(gcn.nearest_edges(points, count), SIZE)
    assert_is(graph, norm(dense.clamp(min=0) * (kept | kept.T)))
