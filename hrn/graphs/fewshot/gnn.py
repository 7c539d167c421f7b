"""Few-Shot Learning with Graph Neural Networks (Garcia and Bruna, ICLR 2018)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hrn.errors import HrnError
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

_GROWTH = 48


class GNN(FewShotClassifier):
    """One graph per query. A node holds an embedding and a label field, and grows in each block."""

    def __init__(self, width: int, config: FewShotConfig) -> None:
        super().__init__()
        self.ways = config.ways
        widths = [NODE_WIDTH + config.ways + _GROWTH * layer for layer in range(config.layers)]
        self.entry = entry(width)
        self.pairs = nn.ModuleList(map(PairNetwork, widths))
        self.blocks = nn.ModuleList(Dense(2 * inputs, _GROWTH) for inputs in widths[:-1])
        self.readout = nn.Linear(2 * widths[-1], config.ways)
        self.selector = (
            ActiveSelector(widths[1], config.active == "learned") if config.active else None
        )
        self.start = HeadStart(config.layers) if config.head_start else ColdStart()

    def forward(self, task: Task) -> Prediction:
        episodes, supports, ways = task.labels.shape
        if ways != self.ways:
            raise HrnError(f"This GNN's weights are for {self.ways} ways, not {ways}. Train anew.")
        queries = task.points.shape[1] - supports
        embedded = self.entry(task.points.flatten(0, 1)).unflatten(0, (episodes, -1))
        points, embedded = (graph_per_query(part, supports) for part in (task.points, embedded))
        labels = task.labels.repeat_interleave(queries, dim=0)
        nodes, edges = torch.cat([embedded, F.pad(labels, (0, 0, 0, 1))], dim=2), []
        for layer, pair in enumerate(self.pairs):
            if layer == 1 and self.selector is not None and task.oracle is not None:
                told = self.selector(nodes, labels) * task.oracle.repeat_interleave(queries, dim=0)
                field = NODE_WIDTH, nodes.shape[2] - NODE_WIDTH - ways
                nodes, labels = nodes + F.pad(told, (*field, 0, 1)), labels + told
            scores = pair(nodes) + self.start.bias(layer, points)
            edges.append(scores.masked_fill(diagonal(nodes), -torch.inf).softmax(dim=2))
            points = self.start.propagate(layer, points, edges[-1])
            gathered = torch.cat([nodes, edges[-1] @ nodes], dim=2)
            if layer < len(self.blocks):
                nodes = torch.cat([nodes, self.blocks[layer](gathered)], dim=2)
        logits = self.start.decide(points, labels, self.readout(gathered[:, supports:]))
        return Prediction(logits.reshape(episodes, queries, ways), edges)


class ActiveSelector(nn.Module):
    """Picks the one hidden support whose label is revealed, as the authors' code does."""

    def __init__(self, width: int, learned: bool) -> None:
        super().__init__()
        self.weights = nn.Parameter(torch.rand(width)) if learned else None

    def forward(self, nodes: Tensor, labels: Tensor) -> Tensor:
        """[G, S, 1] one-hot over the supports, from `nodes` [G, S + 1, width]."""
        gaps = (nodes[:, :-1] - nodes[:, -1:]).detach().square()
        scores = torch.rand_like(gaps[..., 0]) if self.weights is None else -gaps @ self.weights
        scores = scores.masked_fill(labels.any(dim=2), -torch.inf)
        if self.training and self.weights is not None:
            return F.gumbel_softmax(scores, hard=True)[..., None]
        return F.one_hot(scores.argmax(dim=1), scores.shape[1]).float()[..., None]
