"""The Hierarchical Residual Network (Chen et al., CVPR 2022)."""

from itertools import accumulate
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from hrn.config import HeadSettings
from hrn.encoders.backbone import Backbone
from hrn.models.losses import IMPOSSIBLE, cross_entropy, tree_loss
from hrn.models.method import Method, method
from hrn.models.prototypes import FeaturesOf, nearest_prototype_weights
from hrn.models.pseudo_labels import PseudoLabels
from hrn.taxonomy import Taxonomy

BLOCK_WIDTH = 512

KNEE = -2.0
"""Where a light block's ReLU bends. The biases on either side could move it just as well, but
from here nearly all of a whitened feature passes, and what the heads read is centred."""


@method("hrn")
class HRN(Method):
    """A granularity-specific block per level, summed from coarse to fine, under two heads.

    Outputs are [B, N + C]: a logit for each node's sigmoid, then the leaves' softmax logits.
    """

    defaults: ClassVar[dict[str, Any]] = {"learning_rate": 3e-4}

    def __init__(self, tree: Taxonomy, width: int, config: HeadSettings) -> None:
        super().__init__(tree, width, config)
        depth, self.convolutions = len(tree.levels), nn.ModuleList()
        if config.spatial:
            self.convolutions.extend(_convolutions(width) for _ in range(depth))
            self.blocks = nn.ModuleList(_paper_block(width) for _ in range(depth))
            self.width, self.knee, hidden = depth * width, 0.0, BLOCK_WIDTH
        else:
            self.blocks = nn.ModuleList(_light_block(width, depth) for _ in range(depth))
            self.knee, hidden = KNEE, width
        self.node_heads = nn.ModuleList(self.output_layer(hidden, size) for size in tree.sizes)
        self.leaf_head = self.output_layer(hidden, len(tree.leaves))

    def pool(self, backbone: Backbone, feature_map: Tensor) -> Tensor:
        """[B, L * F]: each block's convolutional half, side by side."""
        image = backbone.as_image(feature_map)
        return torch.cat([convolve(image) for convolve in self.convolutions], dim=1)

    def prepare(self, features_of: FeaturesOf, targets: PseudoLabels) -> None:
        """Both heads start by picking the leaf with the nearest prototype."""
        index, deepest = self.index, len(self.node_heads) - 1

        def start(level: int) -> Tensor:
            def hidden_of(rows: Tensor) -> Tensor:
                return self.hidden(features_of(rows))[level]

            return nearest_prototype_weights(index, hidden_of, targets.likeliest)

        self.leaf_head.weight.copy_(start(deepest))
        for level in index.level[index.leaves].unique().tolist():
            weights = self.leaf_head.weight if level == deepest else start(level)
            per_node = index.spread(weights.T, 0).T
            self.node_heads[level].get_parameter("weight").copy_(per_node[index.slices[level]])

    def forward(self, features: Tensor) -> Tensor:
        hidden = self.hidden(features)
        nodes = [head(level) for head, level in zip(self.node_heads, hidden, strict=True)]
        return torch.cat([*nodes, self.leaf_head(hidden[-1])], dim=1)

    def hidden(self, features: Tensor) -> list[Tensor]:
        """What each level's head reads."""
        return self.combine(self.specific(features))

    def specific(self, features: Tensor) -> list[Tensor]:
        """Each level's granularity-specific features, the paper's f."""
        count = len(self.blocks)
        inputs = features.chunk(count, dim=1) if self.convolutions else [features] * count
        return [block(part) for block, part in zip(self.blocks, inputs, strict=True)]

    def combine(self, specific: list[Tensor]) -> list[Tensor]:
        """The residual sum from coarse to fine, then ReLU."""
        return [(total - self.knee).relu() + self.knee for total in accumulate(specific)]

    def split(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """The nodes' logits [B, N] and the leaves' [B, C]."""
        nodes = len(self.index.level)
        return outputs[:, :nodes], outputs[:, nodes:]

    def potentials(self, node_logits: Tensor) -> Tensor:
        """The paper takes the sigmoids' outputs, which caps a leaf's probability at a few %."""
        return node_logits.sigmoid() if self.config.spatial else node_logits

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        node_logits, leaf_logits = self.split(outputs)
        columns = self.index.leaf_column[labels]
        leaf_loss = cross_entropy(leaf_logits, columns, self.config.label_smoothing)
        return tree_loss(self.index, self.potentials(node_logits), labels) + leaf_loss

    def scores(self, outputs: Tensor) -> Tensor:
        node_logits, leaf_logits = self.split(outputs)
        leaves = self.index.spread(leaf_logits.softmax(dim=1), 0)
        return torch.where(self.index.leaf_column[:-1] < 0, node_logits.sigmoid(), leaves)

    def evidence(self, outputs: Tensor) -> Tensor:
        """The two heads' log-probabilities: their mean at a leaf, the tree head's elsewhere."""
        node_logits, leaf_logits = self.split(outputs)
        leaves = self.index.spread(leaf_logits.log_softmax(dim=1), IMPOSSIBLE)
        states = self.index.path_sum(self.potentials(node_logits)).log_softmax(dim=1)
        if self.config.spatial:
            return leaves + states
        return torch.where(self.index.leaf_column[:-1] < 0, states, (states + leaves) / 2)


def _convolutions(width: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(width, width // 2, 1, bias=False),
        nn.BatchNorm2d(width // 2, momentum=0.01),
        nn.ReLU(inplace=True),
        nn.Conv2d(width // 2, width, 3, padding=1, bias=False),
        nn.BatchNorm2d(width, momentum=0.01),
        nn.ReLU(inplace=True),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
    )


def _paper_block(width: int) -> nn.Module:
    return nn.Sequential(
        nn.BatchNorm1d(width),
        nn.Linear(width, 2 * BLOCK_WIDTH),
        nn.BatchNorm1d(2 * BLOCK_WIDTH),
        nn.ELU(),
        nn.Linear(2 * BLOCK_WIDTH, BLOCK_WIDTH),
    )


def _light_block(width: int, levels: int) -> nn.Module:
    """One layer. At first the blocks' sum is the features themselves."""
    block = nn.Linear(width, width)
    block.load_state_dict({"weight": torch.eye(width) / levels, "bias": torch.zeros(width)})
    return block
