"""What a few-shot method is, and the simplest one: the nearest prototype."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hrn.graphs.fewshot.episodes import Episodes

NODE_WIDTH = 128
SHARPNESS = 20.0
"""Cosines to prototypes start out multiplied by this."""


class Task(NamedTuple):
    """What a method is told about E episodes, or about G graphs made of them."""

    points: Tensor
    """[E, S + Q, D] the encoded photos: the supports, then the queries."""
    labels: Tensor
    """[E, S, N] one-hot, and zeros where a label is hidden."""
    oracle: Tensor | None = None
    """[E, S, N] the labels that an active learner may ask for."""


class Verdict(NamedTuple):
    logits: Tensor
    """[E, Q, N]"""
    edges: list[Tensor]
    """[G, n, n] for each layer: how strongly each row's node is tied to each column's."""


class Reasoner(nn.Module):
    """From a `Task` to a `Verdict`."""

    def forward(self, task: Task) -> Verdict:
        raise NotImplementedError

    def loss(self, verdict: Verdict, episodes: Episodes) -> Tensor:
        return F.cross_entropy(verdict.logits.mT, episodes.query_classes)


class Prototype(Reasoner):
    """The class whose labelled supports have the nearest mean direction."""

    def __init__(self) -> None:
        super().__init__()
        self.log_sharpness = nn.Parameter(torch.tensor(SHARPNESS).log())

    def forward(self, task: Task) -> Verdict:
        points, supports = F.normalize(task.points, dim=2), task.labels.shape[1]
        prototypes = F.normalize(task.labels.mT @ points[:, :supports], dim=2)
        return Verdict(self.log_sharpness.exp() * points[:, supports:] @ prototypes.mT, [])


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
