"""HMCN-F (Wehrmann, Cerri and Barros, 2018), with the cross-entropy terms of its loss only."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from hrn.config import HeadSettings
from hrn.models.method import method
from hrn.models.methods._light import hidden_layers, start_at_prototypes
from hrn.models.methods._per_node import PerNode
from hrn.models.prototypes import FeaturesOf
from hrn.models.pseudo_labels import PseudoLabels
from hrn.taxonomy import Taxonomy

HIDDEN = 384
DROPOUT = 0.6


@method("hmcn")
class HMCN(PerNode):
    """A main flow with a layer per level. Each layer has a local head, and the last a global one.

    Outputs are [B, 2 N]: the local logits, then the global ones.
    """

    defaults: ClassVar = {"learning_rate": 1.5e-4, "noise": 0.5}

    def __init__(self, tree: Taxonomy, width: int, config: HeadSettings) -> None:
        super().__init__(tree, width, config)
        hidden, layer = hidden_layers(self, HIDDEN, _paper_layer)
        flow_inputs = [width] + [hidden + width] * (len(tree.levels) - 1)
        self.flow = nn.ModuleList(map(layer, flow_inputs))
        self.transitions = nn.ModuleList(layer(hidden) for _ in tree.levels)
        self.local_heads = nn.ModuleList(self.output_layer(hidden, size) for size in tree.sizes)
        self.global_head = self.output_layer(hidden, len(tree))

    def prepare(self, features_of: FeaturesOf, targets: PseudoLabels) -> None:
        start_at_prototypes(self.index, features_of, targets, self.local_heads, [self.global_head])

    def forward(self, features: Tensor) -> Tensor:
        local, inputs = [], features
        levels = zip(self.flow, self.transitions, self.local_heads, strict=True)
        for layer, transition, head in levels:
            hidden = layer(inputs)
            local.append(head(transition(hidden)))
            inputs = torch.cat([hidden, features], dim=1)
        return torch.cat([*local, self.global_head(hidden)], dim=1)

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        local, overall = outputs.chunk(2, dim=1)
        return super().loss(local, labels) + super().loss(overall, labels)

    def scores(self, outputs: Tensor) -> Tensor:
        local, overall = outputs.sigmoid().chunk(2, dim=1)
        return (local + overall) / 2

    def evidence(self, outputs: Tensor) -> Tensor:
        """The two heads' mean, taken before the sigmoids can saturate."""
        local, overall = outputs.chunk(2, dim=1)
        return super().evidence((local + overall) / 2)


def _paper_layer(inputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, HIDDEN), nn.ReLU(), nn.BatchNorm1d(HIDDEN), nn.Dropout(DROPOUT)
    )
