"""The graphs of a graph convolutional network: a given one, and one rebuilt from a hidden layer.

After Ghosh et al., "Learning Graphs for Knowledge Transfer with Limited Labels", CVPR 2021.
V is the number of vertices. Nothing here makes a dense V x V matrix.
"""

import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from hrn.taxonomy import Taxonomy, positions_by_value

Graph = Callable[[Tensor], Tensor]
"""Passes messages: from values Z [V, D] to A Z, for a symmetric matrix A."""

NEIGHBOURS = 10
_PAIRS_AT_ONCE = 2**24


class Edges(NamedTuple):
    """Weighted edges, in one direction or both."""

    ends: Tensor
    """[2, E] int64 vertices."""
    weights: Tensor
    """[E], none below 0."""


def input_graph(ends: Tensor, vertices: int) -> Graph:
    """norm(adjacency + I) for the edges `ends` [2, E], whose direction and repeats do not count."""
    loops = torch.arange(vertices, device=ends.device).expand(2, -1)
    ends = torch.cat([ends, loops], dim=1)
    return sparse_graph(Edges(ends, torch.ones(ends.shape[1], device=ends.device)), vertices)


def sparse_graph(edges: Edges, vertices: int) -> Graph:
    """norm(M) = D^-1/2 M D^-1/2, where M holds each edge both ways and D its row sums."""
    both = torch.cat([edges.ends, edges.ends.flip(0)], dim=1)
    keys, places = (both[0] * vertices + both[1]).unique(return_inverse=True)
    rows, columns = keys // vertices, keys % vertices
    weights = edges.weights.new_zeros(len(keys))
    weights.scatter_reduce_(0, places, edges.weights.repeat(2), "amax")
    scale = _inverse_root(weights.new_zeros(vertices).index_add_(0, rows, weights))
    weights = scale[rows] * weights * scale[columns]
    matrix = sparse_matrix(torch.stack([rows, columns]), weights, (vertices, vertices))
    return lambda values: ConstantProduct.apply(matrix, matrix, values)


def cosine_graph(hidden: Tensor) -> Graph:
    """norm(cos(H, H)) for `hidden` [V, D], as a constant.

    With unit rows U, cos(H, H) Z is U (U^T Z). A negative cosine could make a degree negative
    and cannot be clamped in that form, so H loses its negative entries. After a ReLU it has none.
    """
    unit = F.normalize(hidden.detach().relu(), dim=1)
    factor = unit * _inverse_root(unit @ unit.sum(dim=0))[:, None]
    return lambda values: factor @ (factor.T @ values)


def nearest_edges(points: Tensor, count: int) -> Edges:
    """From each of `points` [V, D] to the `count` most like it, itself included.

    The weights are cosines, clamped at 0. `sparse_graph` of them is `cosine_graph` with top-k rows.
    """
    unit = F.normalize(points.detach(), dim=1)
    cosines, columns = most_similar(unit, unit, count)
    rows = torch.arange(len(unit), device=unit.device).repeat_interleave(columns.shape[1])
    return Edges(torch.stack([rows, columns.flatten()]), cosines.flatten().clamp(min=0))


def most_similar(queries: Tensor, keys: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """[Q, k] twice: each query's largest products with `keys` [K, D], and those keys' positions."""
    blocks = queries.split(max(1, _PAIRS_AT_ONCE // max(1, len(keys))))
    found = [(block @ keys.T).topk(min(count, len(keys)), dim=1) for block in blocks]
    return torch.cat([best.values for best in found]), torch.cat([best.indices for best in found])


def photo_graph(tree: Taxonomy, labels: np.ndarray, points: Tensor) -> Graph:
    """Joins each of `points` [P, D] to the nearest that may share its leaf, without weights."""
    return input_graph(_photo_edges(tree, labels, points).ends, len(labels))


def rebuilt_photo_graph(tree: Taxonomy, labels: np.ndarray, hidden: Tensor) -> Graph:
    """The largest cosines of each row. In a whole row, other leaves outweigh a photo's own."""
    return sparse_graph(_photo_edges(tree, labels, hidden), len(labels))


def _photo_edges(tree: Taxonomy, labels: np.ndarray, points: Tensor) -> Edges:
    """From each photo to itself and to its neighbours, weighted by cosine."""
    unit, ends, weights = F.normalize(points, dim=1), [], []
    for rows, others in _with_compatible(tree, labels, points.device):
        cosines, nearest = most_similar(unit[rows], unit[others], NEIGHBOURS + 1)
        ends.append(torch.stack([rows[:, None].expand_as(nearest), others[nearest]]).flatten(1))
        weights.append(cosines.flatten().clamp(min=0))
    return Edges(torch.cat(ends, dim=1), torch.cat(weights))


def _with_compatible(
    tree: Taxonomy, labels: np.ndarray, device: torch.device
) -> Iterator[tuple[Tensor, Tensor]]:
    """The photos with each label, and all whose label is that one or lies above or under it."""
    groups = positions_by_value(labels, np.ones(len(labels), bool))
    nodes = np.array(list(groups))
    for label, rows in groups.items():
        related = tree.contains(np.array(label), nodes) | tree.contains(nodes, np.array(label))
        others = np.concatenate([groups[node] for node in nodes[related]])
        yield torch.tensor(rows, device=device), torch.tensor(others, device=device)


def blended(given: Graph, learned: Graph, share: float) -> Graph:
    """(1 - lambda) A0 + lambda A, where lambda is `share`."""
    return lambda values: torch.lerp(given(values), learned(values), share)


def sparse_matrix(places: Tensor, values: Tensor, shape: tuple[int, int]) -> Tensor:
    """A matrix with `values` [E] at `places` [2, E], in the layout that multiplies fastest."""
    matrix = torch.sparse_coo_tensor(places, values, shape, check_invariants=False).coalesce()
    if matrix.device.type == "mps":  # which has no compressed layout
        return matrix
    with warnings.catch_warnings(action="ignore"):  # torch calls the layout a beta
        return matrix.to_sparse_csr()


class ConstantProduct(torch.autograd.Function):
    """A constant sparse matrix times dense values. torch would transpose it at every step."""

    @staticmethod
    def forward(context: Any, matrix: Tensor, transposed: Tensor, values: Tensor) -> Tensor:
        context.transposed = transposed
        return matrix @ values

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[None, None, Tensor]:
        return None, None, context.transposed @ gradients[0].contiguous()


def _inverse_root(degrees: Tensor) -> Tensor:
    """D^-1/2, with 0 for an empty row."""
    return torch.where(degrees > 0, degrees.rsqrt(), 0)
