"""From a method's evidence to probabilities that are calibrated and coherent with the tree."""

import math
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hrn.models.head import Head
from hrn.models.losses import IMPOSSIBLE
from hrn.models.tree_index import TreeIndex

NOVELTY = 0.02
"""The share of photos that are taken, beforehand, to show an unknown leaf."""
CLIP_INVERSE_TEMPERATURE = 100.0
"""About what contrastive models are trained with."""
OPEN_GATE = (0.0, 30.0)
"""The slope and offset of a gate that lets everything through."""
NO_LIMIT = -2.0
"""Below any cosine."""
UNFAMILIAR = (0.4, 0.78)
"""The most probability that an unfamiliar photo gives a node: at the top level, and below it.
Each is less than an answer there needs by default."""

_CEILING_SLOPE = 20.0
_DOMAIN_SLOPE = 200.0
_COARSE_SLOPE = 30.0
_MOST_EVIDENCE = 4.0


class Calibration(nn.Module):
    """A node's probability is its subtree's share of the evidence, if the photo is familiar.

    A softmax always picks something, even for a species or a car that the model never saw. So a
    photo must be near some training photo at all, and each level has a gate: the chance that the
    photo's node at that level is a known one, judged by its cosine to the nearest prototype.
    """

    inverse_temperature: Tensor
    sibling_scale: Tensor
    """A factor on it among sibling leaves, where a head errs more than its evidence suggests."""
    unlisted: Tensor
    """Added to the logit of each inner node, which stands for an unlisted leaf under it."""
    gates: Tensor
    """[L, 2] each level's slope and offset. Gates multiply down the path."""
    limits: Tensor
    """[L] below this cosine, a photo is `UNFAMILIAR` at the level, however sure the softmax is."""
    prototypes: Tensor
    """[C, D] each leaf's mean direction after the neck; 0 for a leaf without photos."""

    coarse_prototypes: Tensor
    """[K, D] the same for clusters of coarse-labelled photos that look like no leaf."""
    coarse_nodes: Tensor
    """[K] their labels."""

    named_nodes: Tensor
    """[K] leaves that `extend` added by their names alone."""
    name_texts: Tensor
    """[K + R, D] the text vectors of those names, and then of their rivals'."""
    name_projection: Tensor
    """[F, D] from features to the texts' space."""

    references: Tensor
    """[R, F] float16 unit features of training photos, from the first backbone."""
    blanks: Tensor
    """[Z, F] the same of plain frames and noise."""
    least_cosine: Tensor
    """A photo needs this cosine to its nearest reference, and more than to any blank."""

    held_out_scores: Tensor
    """[T, L] the probabilities along the paths that were predicted for held-out photos."""
    held_out_right: Tensor
    """[T, L] bool, where those paths were right."""
    held_out_observations: Tensor
    """[T] which observation each shows. Empty in a model of format 1 or 2."""

    def __init__(self, levels: int, prototypes: Tensor) -> None:
        super().__init__()
        defaults = {
            "inverse_temperature": torch.tensor(1.0),
            "sibling_scale": torch.tensor(1.0),
            "unlisted": torch.tensor(IMPOSSIBLE),
            "gates": torch.tensor([OPEN_GATE] * levels),
            "limits": torch.full((levels,), NO_LIMIT),
            "prototypes": prototypes,
            "coarse_prototypes": torch.zeros(0, prototypes.shape[1]),
            "coarse_nodes": torch.zeros(0, dtype=torch.int64),
            "named_nodes": torch.zeros(0, dtype=torch.int64),
            "name_texts": torch.zeros(0, 0),
            "name_projection": torch.zeros(0, 0),
            "references": torch.zeros(0, 0, dtype=torch.float16),
            "blanks": torch.zeros(0, 0, dtype=torch.float16),
            "least_cosine": torch.tensor(NO_LIMIT),
            "held_out_scores": torch.zeros(0, levels),
            "held_out_right": torch.zeros(0, levels, dtype=torch.bool),
            "held_out_observations": torch.zeros(0, dtype=torch.int64),
        }
        for name, tensor in defaults.items():
            self.register_buffer(name, tensor)

    @classmethod
    def from_state(cls, state: dict[str, Tensor]) -> Self:
        """The calibration whose `state_dict` this is. What an older one lacks has no effect."""
        calibration = cls(len(state["gates"]), state["prototypes"])
        for name, tensor in state.items():
            setattr(calibration, name, tensor.to(calibration.get_buffer(name).dtype))
        return calibration

    def grown(self, moved: Tensor, features: Tensor) -> dict[str, Tensor]:
        """`state_dict` for a tree whose nodes have `moved` [N], and for new photos [K, F]."""
        state = self.state_dict()
        state |= {name: moved[state[name].cpu()] for name in ("coarse_nodes", "named_nodes")}
        if len(self.references):
            new = F.normalize(features[:, : self.references.shape[1]].float()).to(self.references)
            state["references"] = torch.cat([self.references, new])
        return state

    def held_out(self) -> dict[str, np.ndarray]:
        """What `hrn.inference.decisions` needs, without torch."""
        named = self.named_buffers()
        return {name: rows.cpu().numpy() for name, rows in named if name.startswith("held_out")}

    def probabilities(self, head: Head, features: Tensor) -> Tensor:
        """[B, N] from the encoder's `features` [B, F]."""
        necked, index = head.neck(features), head.method.index
        nearest = similarity(necked, self.prototypes).amax(dim=1)
        result = self(index, head.method.evidence(head.method(necked)), nearest)
        if len(self.coarse_nodes):
            result = self._with_coarse_classes(index, result, necked, nearest)
        if len(self.named_nodes):
            result = self._with_named_leaves(index, result, features, nearest)
        return result * self.in_domain(features)[:, None] if len(self.references) else result

    def forward(self, index: TreeIndex, evidence: Tensor, familiarity: Tensor) -> Tensor:
        """[B, N] from `evidence` [B, N] and the best `similarity` of each photo [B]."""
        return self.gated(
            index, index.subtree_sum(self.logits(index, evidence).softmax(dim=1)), familiarity
        )

    def gated(self, index: TreeIndex, shares: Tensor, familiarity: Tensor) -> Tensor:
        """[B, N] the nodes' `shares` of the evidence, lowered for an unfamiliar photo."""
        gates = F.logsigmoid(familiarity[:, None] * self.gates[:, 0] + self.gates[:, 1])
        levels = (shares * gates.cumsum(dim=1).exp()[:, index.level]).split(index.sizes, dim=1)
        ceiling, parts = torch.ones_like(familiarity), []
        for level, (part, limit) in enumerate(zip(levels, self.limits, strict=True)):
            rise = (_CEILING_SLOPE * (familiarity - limit)).clamp(min=0)
            ceiling = ceiling.minimum(UNFAMILIAR[min(level, 1)] + rise)
            parts.append(part.minimum(ceiling[:, None]))
        return index.within_parents(torch.cat(parts, dim=1))

    def in_domain(self, features: Tensor) -> Tensor:
        """[B] the chance that a photo is of the kind that the model learned from at all."""
        features = features[:, : self.references.shape[1]]
        nearest, needed = similarity(features, self.references.float()).amax(1), self.least_cosine
        if len(self.blanks):
            needed = needed.maximum(similarity(features, self.blanks.float()).amax(dim=1))
        return torch.sigmoid(_DOMAIN_SLOPE * (nearest - needed))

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

    def _with_coarse_classes(
        self, index: TreeIndex, by_leaves: Tensor, necked: Tensor, nearest_leaf: Tensor
    ) -> Tensor:
        """[B, N] in which the coarse prototypes compete with the nearest leaf's for each photo."""
        cosines = similarity(necked, self.coarse_prototypes)
        rivals = torch.cat([nearest_leaf[:, None], cosines], dim=1)
        shares = (_COARSE_SLOPE * rivals).softmax(dim=1)
        paths = (_COARSE_SLOPE * cosines).softmax(dim=1) @ index.on_path(self.coarse_nodes).float()
        return self.gated(index, paths, cosines.amax(dim=1)).lerp(by_leaves, shares[:, :1])

    def _with_named_leaves(
        self, index: TreeIndex, by_photos: Tensor, features: Tensor, nearest_leaf: Tensor
    ) -> Tensor:
        """[B, N] in which a name takes a photo that it fits and that is unlike the other leaves."""
        logits = CLIP_INVERSE_TEMPERATURE * similarity(
            features @ self.name_projection, self.name_texts
        )
        named, rivals = logits.tensor_split([len(self.named_nodes)], dim=1)
        familiar = nearest_leaf * self.gates[-1, 0] + self.gates[-1, 1] - math.log(1 / NOVELTY)
        known = rivals.logsumexp(dim=1) + familiar.clamp(-_MOST_EVIDENCE, _MOST_EVIDENCE)
        shares = torch.cat([known[:, None], named], dim=1).softmax(dim=1)
        return shares[:, :1] * by_photos + shares[:, 1:] @ index.on_path(self.named_nodes).float()


def similarity(vectors: Tensor, directions: Tensor) -> Tensor:
    """[B, C] the cosine of each of `vectors` [B, D] to each of the unit `directions` [C, D]."""
    return F.normalize(vectors, dim=1) @ directions.T
