"""HRN with a part of its network taken away, or with another loss."""

from itertools import accumulate
from typing import ClassVar

from torch import Tensor, nn
from torch.nn import functional as F

from hrn.config import HeadSettings
from hrn.models.losses import tree_loss
from hrn.models.method import Method, method
from hrn.models.methods._per_level import PerLevel
from hrn.models.methods._per_node import PerNode
from hrn.models.methods.flat import Flat
from hrn.models.methods.hrn import HRN
from hrn.models.prototypes import FeaturesOf
from hrn.models.pseudo_labels import PseudoLabels
from hrn.taxonomy import Taxonomy


@method("hrn-trunk-only")
class TrunkOnly(HRN):
    """Both heads read the trunk's pooled features."""

    defaults: ClassVar = Flat.defaults  # a single linear layer, as there
    pool = Method.pool

    def __init__(self, tree: Taxonomy, width: int, config: HeadSettings) -> None:
        Method.__init__(self, tree, width, config)  # HRN's own would build the blocks
        self.node_heads = nn.ModuleList(self.output_layer(width, size) for size in tree.sizes)
        self.leaf_head = self.output_layer(width, len(tree.leaves))

    def hidden(self, features: Tensor) -> list[Tensor]:
        return [features] * len(self.node_heads)


@method("hrn-gsb")
class BlocksOnly(HRN):
    """Each level reads its own granularity-specific block, and no other."""

    def combine(self, specific: list[Tensor]) -> list[Tensor]:
        return specific


@method("hrn-gsb-lc")
class WithoutReLU(HRN):
    """The blocks are summed from coarse to fine, with no ReLU after the sum."""

    def combine(self, specific: list[Tensor]) -> list[Tensor]:
        return list(accumulate(specific))


class _NodeHeads(HRN):
    """Outputs are the nodes' logits [B, N]. The softmax leaf head is neither trained nor read."""

    def forward(self, features: Tensor) -> Tensor:
        return self.split(super().forward(features))[0]


@method("hrn-level-ce")
class LevelCE(PerLevel, _NodeHeads):
    """A cross-entropy per level in place of the combined loss."""

    def prepare(self, features_of: FeaturesOf, targets: PseudoLabels) -> None:
        """An inner node that shares a softmax with leaves needs a prototype too, or they win."""
        super().prepare(features_of, targets)
        index = self.index
        below = F.normalize(index.subtree_sum(index.spread(self.leaf_head.weight.T, 0)).T, dim=1)
        for layer, nodes in zip(self.node_heads[:-1], index.slices, strict=False):
            weight = layer.get_parameter("weight")
            weight.copy_(below[nodes] * weight.norm(dim=1).max())  # still 0 where no leaf is


@method("hrn-node-bce")
class NodeBCE(PerNode, _NodeHeads):
    """A binary cross-entropy per node in place of the combined loss."""


@method("hrn-tree-loss-only")
class TreeLossOnly(PerNode, _NodeHeads):
    """The tree loss without the leaves' cross-entropy, scored on the sigmoids at every level."""

    options = ()
    output_layer = HRN.output_layer

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return tree_loss(self.index, self.potentials(outputs), labels)
