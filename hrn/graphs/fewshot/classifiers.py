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
_SIMILARITY_SCALE = 10.0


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

    def loss(self, prediction: Prediction, episodes: Episodes) -> Tensor:
        return F.cross_entropy(prediction.logits.mT, episodes.query_classes)


class Prototype(FewShotClassifier):
    """The class whose labelled supports have the nearest mean direction."""

    def __init__(self) -> None:
        super().__init__()
        self.log_inverse_temperature = nn.Parameter(torch.tensor(INVERSE_TEMPERATURE).log())

    def forward(self, task: Task) -> Prediction:
        points, supports = F.normalize(task.points, dim=2), task.labels.shape[1]
        prototypes = F.normalize(task.labels.mT @ points[:, :supports], dim=2)
        return Prediction(
            self.log_inverse_temperature.exp() * points[:, supports:] @ prototypes.mT, []
        )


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


class ColdStart(nn.Module):
    """The papers' form, in which the graph is on its own. `points` are [G, n, D]."""

    def bias(self, layer: int, points: Tensor) -> Tensor | float:
        """What is added to the pair network's [G, n, n]."""
        return 0.0

    def propagate(self, layer: int, points: Tensor, edges: Tensor) -> Tensor:
        return points

    def decide(self, points: Tensor, labels: Tensor, logits: Tensor) -> Tensor:
        """The final [G, Q, N], from the graph's own `logits`."""
        return logits


class HeadStart(ColdStart):
    """Starts a graph method from the prototype solution, which neither paper does.

    A few dozen training classes are too few to learn a similarity from scratch. So the encoded
    photos travel beside the graph's nodes: their cosines bias each layer's edges, they are
    propagated along those edges, and the answer adds the graph's logits to their prototypes'. The
    last two start at a weight of 0, so an untrained network answers exactly as `Prototype` does.
    """

    def __init__(self, layers: int) -> None:
        super().__init__()

        def scalars(value: float) -> nn.ParameterList:
            return nn.ParameterList(torch.tensor(value) for _ in range(layers))

        self.edge_scale, self.propagation_scale = scalars(1.0), scalars(1.0)
        self.propagation_rate = scalars(0.0)
        self.share = nn.Parameter(torch.tensor(0.0))
        self.prototype = Prototype()

    def bias(self, layer: int, points: Tensor) -> Tensor:
        return self.edge_scale[layer] * _centred_cosines(points)

    def propagate(self, layer: int, points: Tensor, edges: Tensor) -> Tensor:
        """Move each point towards the nearest of those that `edges` [G, n, n] tie it to."""
        ties = edges.clamp(min=1e-9).log() + self.propagation_scale[layer] * _centred_cosines(
            points
        )
        weights = ties.masked_fill(diagonal(points), -torch.inf).softmax(dim=2)
        unit = F.normalize(points, dim=2)
        return unit + self.propagation_rate[layer] * weights @ unit

    def decide(self, points: Tensor, labels: Tensor, logits: Tensor) -> Tensor:
        return self.prototype(Task(points, labels)).logits + self.share * logits


def _centred_cosines(points: Tensor) -> Tensor:
    """[G, n, n] cosines, less the graph's mean one, as siblings are all somewhat alike."""
    unit = F.normalize(points, dim=2)
    cosines = unit @ unit.mT
    return _SIMILARITY_SCALE * (cosines - cosines.mean(dim=(1, 2), keepdim=True))
