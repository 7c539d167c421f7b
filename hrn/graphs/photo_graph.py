"""Graphs that join each photo to those most like it, among the photos that may share its leaf."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from hrn.graphs import gcn
from hrn.taxonomy import Taxonomy, positions_by_value

NEIGHBOURS = 10


def input_graph(tree: Taxonomy, labels: np.ndarray, points: Tensor) -> gcn.Graph:
    """The symmetric nearest-neighbour graph of `points` [P, D], without weights."""
    return gcn.input_graph(_edges(tree, labels, points).ends, len(labels))


def rebuilt_graph(tree: Taxonomy, labels: np.ndarray, hidden: Tensor) -> gcn.Graph:
    """The largest cosines of each row. In a whole row, other leaves outweigh a photo's own."""
    return gcn.sparse_graph(_edges(tree, labels, hidden), len(labels))


def _edges(tree: Taxonomy, labels: np.ndarray, points: Tensor) -> gcn.Edges:
    """From each photo to itself and to its neighbours, weighted by cosine."""
    unit, ends, weights = F.normalize(points, dim=1), [], []
    for rows, others in _with_compatible(tree, labels, points.device):
        cosines, nearest = gcn.most_alike(unit[rows], unit[others], NEIGHBOURS + 1)
        ends.append(torch.stack([rows[:, None].expand_as(nearest), others[nearest]]).flatten(1))
        weights.append(cosines.flatten().clamp(min=0))
    return gcn.Edges(torch.cat(ends, dim=1), torch.cat(weights))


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
