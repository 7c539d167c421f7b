"""From a method's evidence to probabilities that are calibrated and coherent with the tree."""

from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hrn.models.head import Head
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

    inverse_temperature: Tensor
    """The inverse temperature."""
    sibling_scale: Tensor
    """A factor on it among sibling leaves, where a head errs more than its evidence suggests."""
    unlisted: Tensor
    """Added to the logit of each inner node, which stands for an unlisted leaf under it."""
    gates: Tensor
    """[L, 2] each level's slope and offset."""
    prototypes: Tensor
    """[C, D] each leaf's mean direction after the neck; 0 for a leaf without photos."""

    held_out_scores: Tensor
    """[T, L] the probabilities along the paths that were predicted for held-out photos."""
    held_out_right: Tensor
    """[T, L] bool, where those paths were right."""

    def __init__(self, levels: int, prototypes: Tensor, held_out: int = 0) -> None:
        super().__init__()
        self.register_buffer("inverse_temperature", torch.tensor(1.0))
        self.register_buffer("sibling_scale", torch.tensor(1.0))
        self.register_buffer("unlisted", torch.tensor(IMPOSSIBLE))
        self.register_buffer("gates", torch.tensor([OPEN_GATE] * levels))
        self.register_buffer("prototypes", prototypes)
        self.register_buffer("held_out_scores", torch.zeros(held_out, levels))
        self.register_buffer("held_out_right", torch.zeros(held_out, levels, dtype=torch.bool))

    @classmethod
    def from_state(cls, state: dict[str, Tensor]) -> Self:
        """The calibration whose `state_dict` this is."""
        calibration = cls(len(state["gates"]), state["prototypes"], len(state["held_out_scores"]))
        calibration.load_state_dict(state)
        return calibration

    def held_out(self) -> dict[str, np.ndarray]:
        """What `hrn.inference.decisions` needs, without torch."""
        named = self.named_buffers()
        return {name: rows.cpu().numpy() for name, rows in named if name.startswith("held_out")}

    def probabilities(self, head: Head, features: Tensor) -> Tensor:
        """[B, N] from the encoder's `features` [B, F]."""
        necked = head.neck(features)
        nearest = similarity(necked, self.prototypes).amax(dim=1)
        return self(head.method.index, head.method.evidence(head.method(necked)), nearest)

    def forward(self, index: TreeIndex, evidence: Tensor, familiarity: Tensor) -> Tensor:
        """[B, N] from `evidence` [B, N] and the best `similarity` of each photo [B]."""
        shares = index.subtree_sum(self.logits(index, evidence).softmax(dim=1))
        gates = F.logsigmoid(familiarity[:, None] * self.gates[:, 0] + self.gates[:, 1])
        return (shares * gates.cumsum(dim=1).exp().index_select(1, index.level)).clamp(max=1)

    def logits(self, index: TreeIndex, evidence: Tensor) -> Tensor:
        """[B, N] of where the photo belongs."""
        inner = index.leaf_column[:-1] < 0
        return (
            self.inverse_temperature * self.among_siblings(index, evidence) + self.unlisted * inner
        )

    def among_siblings(self, index: TreeIndex, evidence: Tensor) -> Tensor:
        """[B, N] `evidence` with each leaf's lag behind its best sibling scaled."""
        inner = index.leaf_column[:-1] < 0
        lag = index.best_sibling(evidence.masked_fill(inner, IMPOSSIBLE)) - evidence
        return evidence + (1 - self.sibling_scale) * lag.masked_fill(inner, 0)


def similarity(necked: Tensor, prototypes: Tensor) -> Tensor:
    """[B, C] the cosine of each photo to each leaf's prototype."""
    return F.normalize(necked, dim=1) @ prototypes.T
