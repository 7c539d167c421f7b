"""The baseline that ignores the tree: a linear classifier of leaves."""

from typing import ClassVar

from torch import Tensor

from hrn.config import HeadSettings
from hrn.models.losses import IMPOSSIBLE, cross_entropy
from hrn.models.method import Method, method
from hrn.models.prototypes import FeaturesOf, nearest_prototype_weights
from hrn.models.pseudo_labels import PseudoLabels
from hrn.taxonomy import Taxonomy


@method("flat")
class Flat(Method):
    """Learns from leaf labels alone. An inner node scores the sum of its leaves."""

    self_trains = False
    leaves_only = True
    defaults: ClassVar = {"learning_rate": 2e-3}

    def __init__(self, tree: Taxonomy, width: int, config: HeadSettings) -> None:
        super().__init__(tree, width, config)
        self.leaf_head = self.output_layer(width, len(tree.leaves))

    def prepare(self, features_of: FeaturesOf, targets: PseudoLabels) -> None:
        weights = nearest_prototype_weights(self.index, features_of, targets.likeliest)
        self.leaf_head.weight.copy_(weights)

    def forward(self, features: Tensor) -> Tensor:
        return self.leaf_head(features)

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return cross_entropy(outputs, self.index.leaf_column[labels], self.config.label_smoothing)

    def scores(self, outputs: Tensor) -> Tensor:
        return self.index.subtree_sum(self.index.spread(outputs.softmax(dim=1), 0))

    def evidence(self, outputs: Tensor) -> Tensor:
        return self.index.spread(outputs, IMPOSSIBLE)
