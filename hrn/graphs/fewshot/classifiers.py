"""What a few-shot classifier is, the nearest prototype, and the parts that both graphs share."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hrn.graphs.fewshot.episodes import Episodes

NODE_WIDTH = 128
INVERSE_TEMPERATURE = 20.0
"""Cosines to prototypes start out multiplied by this."""


class Task(NamedTuple):
    """What a method is told about E episodes, or about G graphs made of them."""

    points: Tensor
    """[E, S + Q, D] the encoded photos: the supports, then the queries."""
    labels: Tensor
    """[E, S, N] one-hot, and zeros where a label is hidden."""
    oracle: Tensor | None = None
    """[E, S, N] the labels that an active learner may ask for."""


class Prediction(NamedTuple):
    logits: Tensor
    """[E, Q, N]"""
    edges: list[Tensor]
    """[G, n, n] for each layer: how strongly each row's node is tied to each column's."""


class FewShotClassifier(nn.Module):
    """From a `Task` to a `Prediction`."""

    def forward(self, task: Task) -> Prediction:
        raise NotImplementedError

    def loss(self, verdict: Prediction, episodes: Episodes) -> Tensor:
        return F.cross_entropy(verdict.logits.mT, episodes.query_classes)


class Prototype(FewShotClassifier):
    """The class whose labelled supports have the nearest mean direction."""

    def __init__(self) -> None:
        super().__init__()
        self.log_sharpness = nn.Parameter(torch.tensor(INVERSE_TEMPERATURE).log())

    def forward(self, task: Task) -> Prediction:
        points, supports = F.normalize(task.points, dim=2), task.labels.shape[1]
        prototypes = F.normalize(task.labels.mT @ points[:, :supports], dim=2)
        return Prediction(self.log_sharpness.exp() * points[:, supports:] @ prototypes.mT, [])


def entry(width: int) -> nn.Module:
    """From points [R, width] to nodes. Conv-4 has this layer as its last, so it needs no other."""
    if width == NODE_WIDTH:
        return nn.Identity()
    return nn.Sequential(nn.Linear(width, NODE_WIDTH), nn.BatchNorm1d(NODE_WIDTH))


def graph_per_query(values: Tensor, supports: int) -> Tensor:
    """[E * Q, S + 1, ...] from [E, S + Q, ...]: each query alone with its episode's supports."""
    queries = values[:, supports:]
    shared = values[:, :supports].repeat_interleave(queries.shape[1], dim=0)
    return torch.cat([shared, queries.flatten(0, 1)[:, None]], dim=1)


class Dense(nn.Module):
    """Linear, batch norm over all rows of all graphs, leaky ReLU. [G, R, inputs] to outputs."""

    def __init__(self, inputs: int, outputs: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.linear = nn.Linear(inputs, outputs, bias=False)
        self.norm = nn.BatchNorm1d(outputs)
        self.dropout = dropout

    def forward(self, rows: Tensor) -> Tensor:
        flat = F.leaky_relu(self.norm(self.linear(rows.flatten(0, 1))), inplace=True)
        rows = flat.unflatten(0, rows.shape[:2])
        if self.training and self.dropout:
            # A graph loses a channel in all its rows at once.
            return rows * F.dropout(torch.ones_like(rows[:, :1]), self.dropout)
        return rows


class PairNetwork(nn.Module):
    """f(|x_i - x_j|) for every two nodes."""

    def __init__(self, width: int, dropout: float = 0.0) -> None:
        super().__init__()
        widths = [width, 192, 192, 96, 96]
        hidden = [Dense(inputs, outputs, dropout) for inputs, outputs in pairwise(widths)]
        self.layers = nn.Sequential(*hidden, nn.Linear(widths[-1], 1))

    def forward(self, nodes: Tensor) -> Tensor:
        """[G, n, n] from [G, n, width]. It is symmetric, so half is computed; the diagonal is 0."""
        graphs, count, _ = nodes.shape
        first, second = torch.triu_indices(count, count, 1, device=nodes.device)
        gaps = (nodes.index_select(1, first) - nodes.index_select(1, second)).abs()
        upper = nodes.new_zeros(graphs, count, count)
        upper[:, first, second] = self.layers(gaps)[..., 0]
        return upper + upper.mT


def diagonal(nodes: Tensor) -> Tensor:
    """[n, n] bool, for graphs whose `nodes` are [G, n, ...]."""
    return torch.eye(nodes.shape[1], dtype=torch.bool, device=nodes.device)
