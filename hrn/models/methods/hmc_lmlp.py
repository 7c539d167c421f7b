"""HMC-LMLP (Cerri, Barros, de Carvalho and Jin, 2016): a chain of local classifiers."""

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

HIDDEN = 512


@method("hmc-lmlp")
class HMCLMLP(PerNode):
    """An MLP per level, which reads the features and the scores of the level above."""

    defaults: ClassVar = {"learning_rate": 4e-4, "noise": 0.5}

    def __init__(self, tree: Taxonomy, width: int, config: HeadSettings) -> None:
        super().__init__(tree, width, config)
        hidden, layer = hidden_layers(self, HIDDEN, _paper_layer)
        self.layers = nn.ModuleList(layer(width + above) for above in [0, *tree.sizes[:-1]])
        self.heads = nn.ModuleList(self.output_layer(hidden, size) for size in tree.sizes)

    def prepare(self, features_of: FeaturesOf, targets: PseudoLabels) -> None:
        start_at_prototypes(self.index, features_of, targets, self.heads)

    def forward(self, features: Tensor) -> Tensor:
        logits, inputs = [], features
        for layer, head in zip(self.layers, self.heads, strict=True):
            logits.append(head(layer(inputs)))
            # The original trains one level after another, so no gradient reaches the one above.
            inputs = torch.cat([features, logits[-1].detach().sigmoid()], dim=1)
        return torch.cat(logits, dim=1)


def _paper_layer(inputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, HIDDEN), nn.ReLU())
