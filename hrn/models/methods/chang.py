"""The method of Chang et al. (CVPR 2021), in which finer features help the coarser levels."""

from functools import partial
from typing import ClassVar

import torch
from torch import Tensor, nn

from hrn.config import HeadSettings
from hrn.encoders.backbone import Backbone
from hrn.models.method import method
from hrn.models.methods._light import hidden_layers, start_at_prototypes
from hrn.models.methods._per_level import PerLevel
from hrn.models.prototypes import FeaturesOf
from hrn.models.pseudo_labels import PseudoLabels
from hrn.taxonomy import Taxonomy

HIDDEN = 600


@method("chang")
class Chang(PerLevel):
    """One hidden vector, cut into a part per level. A level reads its part and all finer ones."""

    defaults: ClassVar = {"learning_rate": 4e-4, "noise": 0.5}

    def __init__(self, tree: Taxonomy, width: int, config: HeadSettings) -> None:
        super().__init__(tree, width, config)
        depth = len(tree.levels)
        paper_layer = partial(_paper_layer, outputs=HIDDEN // depth * depth)
        self.part, layer = hidden_layers(self, HIDDEN // depth, paper_layer, nn.ELU, copies=depth)
        self.hidden = layer(width)
        self.heads = nn.ModuleList(
            self.output_layer((depth - level) * self.part, size)
            for level, size in enumerate(tree.sizes)
        )

    def pool(self, backbone: Backbone, feature_map: Tensor) -> Tensor:
        return backbone.as_image(feature_map).amax(dim=(2, 3))

    def prepare(self, features_of: FeaturesOf, targets: PseudoLabels) -> None:
        start_at_prototypes(self.index, features_of, targets, self.heads)

    def forward(self, features: Tensor) -> Tensor:
        parts = self.hidden(features).split(self.part, dim=1)
        # A coarse level may use the finer parts, but must not shape them.
        fixed = [part.detach() for part in parts]
        logits = [
            head(torch.cat([parts[level], *fixed[level + 1 :]], dim=1))
            for level, head in enumerate(self.heads)
        ]
        return torch.cat(logits, dim=1)


def _paper_layer(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.BatchNorm1d(inputs), nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs), nn.ELU()
    )
