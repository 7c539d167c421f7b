"""From a method's evidence to probabilities that are calibrated and coherent with the tree."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hrn.models.losses import IMPOSSIBLE
from hrn.models.tree_index import TreeIndex

OPEN_GATE = (0.0, 30.0)
"""The slope and offset of a gate that lets everything through."""


class Calibration(nn.Module):
    """A node's probability is its subtree's share of the evidence, if the photo is familiar.

    A softmax always picks something, even for a species or a car that the model never saw. So
    each level has a gate: the chance that the photo's node at that level is a known one, judged
    by how like the nearest leaf's prototype it is. Gates multiply down the path.
    """

    sharpness: Tensor
    """The inverse temperature."""
    sibling_sharpness: Tensor
    """A factor on it among sibling leaves, where a head errs more than its evidence suggests."""
    unlisted: Tensor
    """Added to the logit of each inner node, which stands for an unlisted leaf under it."""
    gates: Tensor
    """[L, 2] each level's slope and offset."""
    prototypes: Tensor
    """[C, D] each leaf's mean direction after the neck; 0 for a leaf without photos."""

    def __init__(self, levels: int, prototypes: Tensor) -> None:
        super().__init__()
        self.register_buffer("sharpness", torch.tensor(1.0))
        self.register_buffer("sibling_sharpness", torch.tensor(1.0))
        self.register_buffer("unlisted", torch.tensor(IMPOSSIBLE))
        self.register_buffer("gates", torch.tensor([OPEN_GATE] * levels))
        self.register_buffer("prototypes", prototypes)

    def forward(self, index: TreeIndex, evidence: Tensor, familiarity: Tensor) -> Tensor:
        """[B, N] from `evidence` [B, N] and the best `likeness` of each photo [B]."""
        shares = index.subtree_sum(self.logits(index, evidence).softmax(dim=1))
        gates = F.logsigmoid(familiarity[:, None] * self.gates[:, 0] + self.gates[:, 1])
        return (shares * gates.cumsum(dim=1).exp().index_select(1, index.level)).clamp(max=1)

    def logits(self, index: TreeIndex, evidence: Tensor) -> Tensor:
        """[B, N] of where the photo belongs."""
        inner = index.leaf_column[:-1] < 0
        return self.sharpness * self.among_siblings(index, evidence) + self.unlisted * inner

    def among_siblings(self, index: TreeIndex, evidence: Tensor) -> Tensor:
        """[B, N] `evidence` with each leaf's lag behind its best sibling scaled."""
        inner = index.leaf_column[:-1] < 0
        lag = index.best_sibling(evidence.masked_fill(inner, IMPOSSIBLE)) - evidence
        return evidence + (1 - self.sibling_sharpness) * lag.masked_fill(inner, 0)


def likeness(necked: Tensor, prototypes: Tensor) -> Tensor:
    """[B, C] the cosine of each photo to each leaf's prototype."""
    return F.normalize(necked, dim=1) @ prototypes.T
