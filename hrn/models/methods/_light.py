"""The baselines' hidden layers. Outside the paper recipe they get the start that HRN's get.

There a hidden layer is as wide as the features and at first passes them on, and the last layers
begin by picking the nearest prototype. A comparison then shows the methods, and not who starts
better. The neck and its noise take the place of batch normalisation and dropout.
"""

from collections.abc import Callable, Iterable
from typing import cast

import torch
from torch import Tensor, nn

from hrn.models.method import Method
from hrn.models.methods.hrn import KNEE
from hrn.models.prototypes import FeaturesOf, nearest_prototype_weights
from hrn.models.pseudo_labels import PseudoLabels
from hrn.models.tree_index import TreeIndex


class LightLayer(nn.Module):
    """A linear layer and its activation, which at first give `copies` of the first inputs."""

    def __init__(self, inputs: int, width: int, activation: nn.Module, copies: int = 1) -> None:
        super().__init__()
        self.linear = nn.Linear(inputs, copies * width)
        self.activation = activation
        passing = torch.eye(width, inputs).repeat(copies, 1)
        self.linear.load_state_dict({"weight": passing, "bias": torch.zeros(copies * width)})

    def forward(self, inputs: Tensor) -> Tensor:
        return self.activation(self.linear(inputs) - KNEE) + KNEE


def hidden_layers(
    method: Method,
    paper_width: int,
    paper_layer: Callable[[int], nn.Module],
    activation: type[nn.Module] = nn.ReLU,
    copies: int = 1,
) -> tuple[int, Callable[[int], nn.Module]]:
    """The width of `method`'s hidden layers, and what makes one for a number of inputs."""
    if method.config.spatial:
        return paper_width, paper_layer
    return method.width, lambda inputs: LightLayer(inputs, method.width, activation(), copies)


def start_at_prototypes(
    index: TreeIndex, features_of: FeaturesOf, targets: PseudoLabels, *heads: Iterable[nn.Module]
) -> None:
    """Start each of `heads`: linear layers whose outputs, side by side, are the N nodes' logits."""
    leaves = nearest_prototype_weights(index, features_of, targets.likeliest)
    nodes = index.spread(leaves.T, 0).T
    for layers in heads:
        weights = [cast(Tensor, layer.weight) for layer in layers]
        for weight, rows in zip(weights, nodes.split([len(w) for w in weights]), strict=True):
            weight[:, : rows.shape[1]] = rows
