"""What the methods with a sigmoid per node share: the loss, and the policy for coarse labels."""

import math
from typing import ClassVar

from torch import Tensor, nn
from torch.nn import functional as F

from hrn.models.losses import masked_mean
from hrn.models.method import Method
from hrn.taxonomy import ROOT


class PerNode(Method):
    """Outputs are [B, N], a logit for each node, trained by binary cross-entropy."""

    options: ClassVar[tuple[str, ...]] = ("coarse_policy",)
    reserve: ClassVar[float] = 1.5
    """Outside the paper recipe, a layer of n sigmoids starts at odds of 1 to n ** `reserve`."""

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Summed over the nodes, and averaged over the labelled photos."""
        targets = self.index.on_path(labels).to(outputs.dtype)
        losses = F.binary_cross_entropy_with_logits(outputs, targets, reduction="none")
        return masked_mean(losses.masked_fill(self.masked(labels), 0).sum(dim=1), labels != ROOT)

    def masked(self, labels: Tensor) -> Tensor:
        """[B, N] bool: the nodes below a label, unless the policy takes them for negatives."""
        below = self.index.under(labels) & ~self.index.on_path(labels)
        return below & (self.config.coarse_policy == "masked")

    def scores(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid()

    def evidence(self, outputs: Tensor) -> Tensor:
        """As by default, but from the logits: a saturated sigmoid would give ties."""
        return self.index.path_sum(outputs)

    def output_layer(self, inputs: int, outputs: int) -> nn.Linear:
        """Nearly every target is 0, which a short fit would spend all its steps on learning."""
        layer = super().output_layer(inputs, outputs)
        if not self.config.spatial:
            nn.init.constant_(layer.bias, -self.reserve * math.log(outputs))
        return layer
