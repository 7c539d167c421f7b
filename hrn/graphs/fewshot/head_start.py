"""Starting a graph method from the prototype solution, which neither paper does.

A few dozen training classes are too few to learn from scratch what makes two photos alike. So
the encoded photos travel beside the graph's nodes: their cosines bias each layer's edges, they
drift along those edges, and the answer adds the graph's logits to their prototypes'. Drift and
the graph's share start at 0, so an untrained network answers exactly as `Prototype` does.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hrn.graphs.fewshot.classifiers import Prototype, Task, diagonal

_FOCUS = 10.0


class ColdStart(nn.Module):
    """The papers' form, in which the graph is on its own. `points` are [G, n, D]."""

    def bias(self, layer: int, points: Tensor) -> Tensor | float:
        """What is added to the pair network's [G, n, n]."""
        return 0.0

    def drift(self, layer: int, points: Tensor, edges: Tensor) -> Tensor:
        return points

    def decide(self, points: Tensor, labels: Tensor, logits: Tensor) -> Tensor:
        """The final [G, Q, N], from the graph's own `logits`."""
        return logits


class HeadStart(ColdStart):
    def __init__(self, layers: int) -> None:
        super().__init__()

        def dials(value: float) -> nn.ParameterList:
            return nn.ParameterList(torch.tensor(value) for _ in range(layers))

        self.edge_focus, self.drift_focus, self.pull = dials(1.0), dials(1.0), dials(0.0)
        self.share = nn.Parameter(torch.tensor(0.0))
        self.prototype = Prototype()

    def bias(self, layer: int, points: Tensor) -> Tensor:
        return self.edge_focus[layer] * _contrast(points)

    def drift(self, layer: int, points: Tensor, edges: Tensor) -> Tensor:
        """Move each point towards the nearest of those that `edges` [G, n, n] tie it to."""
        ties = edges.clamp(min=1e-9).log() + self.drift_focus[layer] * _contrast(points)
        weights = ties.masked_fill(diagonal(points), -torch.inf).softmax(dim=2)
        unit = F.normalize(points, dim=2)
        return unit + self.pull[layer] * weights @ unit

    def decide(self, points: Tensor, labels: Tensor, logits: Tensor) -> Tensor:
        return self.prototype(Task(points, labels)).logits + self.share * logits


def start(layers: int, head_start: bool) -> ColdStart:
    return HeadStart(layers) if head_start else ColdStart()


def _contrast(points: Tensor) -> Tensor:
    """[G, n, n] cosines, less the graph's mean one, as siblings are all somewhat alike."""
    unit = F.normalize(points, dim=2)
    cosines = unit @ unit.mT
    return _FOCUS * (cosines - cosines.mean(dim=(1, 2), keepdim=True))
