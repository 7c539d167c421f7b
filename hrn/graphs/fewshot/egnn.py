"""Edge-Labeling Graph Neural Network for Few-shot Learning (Kim et al., CVPR 2019).

Edges are [G, 2, n, n]: the strength of "same class", then of "different class".
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hrn.graphs.fewshot.classifiers import (
    NODE_WIDTH,
    ColdStart,
    Dense,
    FewShotClassifier,
    HeadStart,
    PairNetwork,
    Prediction,
    Task,
    diagonal,
    entry,
    graph_per_query,
)
from hrn.graphs.fewshot.config import FewShotConfig
from hrn.graphs.fewshot.episodes import Episodes
from hrn.models.losses import masked_mean

_HIDDEN = 96
_DROPOUT = 0.1
_TINY = 1e-6


class EGNN(FewShotClassifier):
    """Updates nodes and edges in turn. Labels enter only as edges, so any N will do."""

    def __init__(self, width: int, config: FewShotConfig) -> None:
        super().__init__()
        self.transductive, self.head_start = config.shares_graph, config.head_start
        widths = [NODE_WIDTH] + [_HIDDEN] * (config.layers - 1)
        dropouts = [_DROPOUT] * (config.layers - 1) + [0.0]
        self.entry = entry(width)
        self.updates = nn.ModuleList(
            nn.Sequential(Dense(3 * inputs, 2 * _HIDDEN), Dense(2 * _HIDDEN, _HIDDEN, dropout))
            for inputs, dropout in zip(widths, dropouts, strict=True)
        )
        self.pairs = nn.ModuleList(PairNetwork(_HIDDEN, dropout) for dropout in dropouts)
        self.start = HeadStart(config.layers) if config.head_start else ColdStart()

    def forward(self, task: Task) -> Prediction:
        episodes, supports, ways = task.labels.shape
        nodes = self.entry(task.points.flatten(0, 1)).unflatten(0, (episodes, -1))
        points, nodes = self._as_graphs(task.points, supports), self._as_graphs(nodes, supports)
        labels = task.labels.repeat_interleave(len(nodes) // episodes, dim=0)
        edges, history = first_edges(labels, nodes.shape[1]), []
        for layer, (update, pair) in enumerate(zip(self.updates, self.pairs, strict=True)):
            edges = edges.masked_fill(diagonal(nodes), 0)
            messages = F.normalize(edges, p=1, dim=3) @ nodes[:, None]
            nodes = update(torch.cat([nodes, *messages.unbind(1)], dim=2))
            edges = next_edges(edges, (pair(nodes) + self.start.bias(layer, points)).sigmoid())
            points = self.start.propagate(layer, points, edges[:, 0])
            history.append(edges[:, 0])
        logits = self.start.decide(points, labels, vote(edges[:, 0], labels))
        return Prediction(logits.reshape(episodes, -1, ways), history)

    def loss(self, prediction: Prediction, episodes: Episodes) -> Tensor:
        """The edge loss. A head start has a say in the answer, so that is judged as well."""
        supports = episodes.labels.shape[1]
        classes = self._as_graphs(episodes.classes, supports)
        losses = [edge_loss(edges, classes, supports) for edges in prediction.edges]
        on_edges = torch.stack([loss / 2 for loss in losses[:-1]] + losses[-1:]).mean()
        return on_edges + super().loss(prediction, episodes) if self.head_start else on_edges

    def _as_graphs(self, values: Tensor, supports: int) -> Tensor:
        return values if self.transductive else graph_per_query(values, supports)


def first_edges(labels: Tensor, nodes: int) -> Tensor:
    """Certain between two labelled supports, and undecided wherever either label is unknown."""
    field = F.pad(labels, (0, 0, 0, nodes - labels.shape[1]))
    known = field.any(dim=2)
    same = torch.where(known[:, :, None] & known[:, None], field @ field.mT, 0.5)
    return torch.stack([same, 1 - same], dim=1)


def next_edges(edges: Tensor, alike: Tensor) -> Tensor:
    """Reweigh `edges`, whose diagonal is 0, by `alike` [G, n, n]. Each row keeps its strength."""
    weighted = torch.stack([alike, 1 - alike], dim=1) * edges
    scaled = F.normalize(weighted, p=1, dim=3) * edges.sum(dim=3, keepdim=True)
    loops = diagonal(alike)
    scaled = scaled + torch.stack([loops, torch.zeros_like(loops)]) + _TINY
    return scaled / scaled.sum(dim=1, keepdim=True)


def vote(same: Tensor, labels: Tensor) -> Tensor:
    """[G, Q, N] the sum of each query's edges to a class, as if all had equally many shots."""
    supports, shots = labels.shape[1], labels.sum(dim=1, keepdim=True)
    return same[:, supports:, :supports] @ labels * (shots.mean(dim=2, keepdim=True) / shots)


def edge_loss(same: Tensor, classes: Tensor, supports: int) -> Tensor:
    """Binary cross-entropy on the edges that touch a query, true and false ones averaged apart."""
    truth = classes[:, :, None] == classes[:, None]
    is_query = torch.arange(same.shape[1], device=same.device) >= supports
    judged = (is_query[:, None] | is_query) & ~diagonal(same)
    losses = -torch.where(truth, same, 1 - same).clamp(min=_TINY).log()
    return masked_mean(losses, judged & truth) + masked_mean(losses, judged & ~truth)
