"""C-HMCNN (Giunchiglia and Lukasiewicz, NeurIPS 2020): no node scores above its parent."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from hrn.config import HeadSettings
from hrn.models.losses import IMPOSSIBLE
from hrn.models.method import method
from hrn.models.methods._light import hidden_layers, start_at_prototypes
from hrn.models.methods._per_node import PerNode
from hrn.models.prototypes import FeaturesOf
from hrn.models.pseudo_labels import PseudoLabels
from hrn.taxonomy import Taxonomy

HIDDEN = 1000
DROPOUT = 0.7


@method("c-hmcnn")
class CHMCNN(PerNode):
    """An MLP with a sigmoid per node, where a node scores the maximum over its subtree.

    The sigmoid is monotonic, so maxima are taken over logits, where the loss is stable.
    """

    reserve = 2.0
    defaults: ClassVar = {"learning_rate": 4e-4, "noise": 0.5}

    def __init__(self, tree: Taxonomy, width: int, config: HeadSettings) -> None:
        super().__init__(tree, width, config)
        hidden, layer = hidden_layers(self, HIDDEN, _paper_layer)
        self.layers = nn.Sequential(layer(width), layer(hidden))
        self.head = self.output_layer(hidden, len(tree))

    def prepare(self, features_of: FeaturesOf, targets: PseudoLabels) -> None:
        start_at_prototypes(self.index, features_of, targets, [self.head])

    def forward(self, features: Tensor) -> Tensor:
        return self.head(self.layers(features))

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """MCLoss: a true node may not owe its score to a descendant that is known to be false."""
        true = self.index.on_path(labels)
        possible = outputs.masked_fill(~(true | self.masked(labels)), IMPOSSIBLE)
        maxima = self.index.subtree_max(possible), self.index.subtree_max(outputs)
        return super().loss(torch.where(true, *maxima), labels)

    def scores(self, outputs: Tensor) -> Tensor:
        return super().scores(self.index.subtree_max(outputs))

    def evidence(self, outputs: Tensor) -> Tensor:
        return super().evidence(self.index.subtree_max(outputs))


def _paper_layer(inputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, HIDDEN), nn.ReLU(), nn.Dropout(DROPOUT))
