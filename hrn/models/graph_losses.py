"""The loss terms of the graph methods. C is the number of leaves."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hrn.models.losses import IMPOSSIBLE, masked_mean
from hrn.models.tree_index import TreeIndex

TRIPLET_MARGIN = 0.2
PAIR_MARGIN = 1.0


def leaves_under(index: TreeIndex, labels: Tensor) -> Tensor:
    """[B, C] bool: the leaves that each of `labels` [B] allows."""
    return index.under(labels).index_select(1, index.leaves)


def summed_cross_entropy(logits: Tensor, allowed: Tensor) -> Tensor:
    """[B] -log of the summed probability of the `allowed` [B, C] leaves; 0 if all are."""
    return logits.logsumexp(dim=1) - logits.masked_fill(~allowed, IMPOSSIBLE).logsumexp(dim=1)


def triplet_loss(
    sources: Tensor, present: Tensor, others: Tensor, columns: Tensor, allowed: Tensor
) -> Tensor:
    """CNN2Graph's T(S, G): the mean hinge over all valid triplets, or 0 if there is none.

    `sources` [C, K, F] are grouped by leaf, and count where `present` [C, K]. Each of `others`
    [G, F] is a positive for the leaf at its place in `columns` [G], if that is not negative, and
    a negative for the leaves that `allowed` [G, C] rules out.
    """
    own = columns.clamp(min=0)
    # [G, K, G]: from the sources of each positive's leaf, to everything in `others`.
    distances = _squared_distances(sources, others).index_select(0, own)
    to_positive = distances.diagonal(dim1=0, dim2=2).T[:, :, None]
    pairs = present[own] & (columns >= 0)[:, None]
    valid = pairs[:, :, None] & ~allowed.T[own][:, None]
    return masked_mean((to_positive - distances + TRIPLET_MARGIN).relu(), valid)


def pair_loss(proxies: Tensor) -> Tensor:
    """CNN2Graph's Pair(P) for `proxies` [C, K, F]: together within a leaf, apart across leaves."""
    flat = proxies.flatten(0, 1)
    squared = _squared_distances(flat, flat)
    place = torch.arange(len(flat), device=flat.device)
    leaf = place // proxies.shape[1]
    # The root has no finite slope at 0, where identical proxies lie.
    apart = (PAIR_MARGIN - squared.clamp(min=1e-12).sqrt()).relu().square()
    costs = torch.where(leaf[:, None] == leaf, squared, apart) / 2
    return masked_mean(costs, place[:, None] < place)


class SoftTriple(nn.Module):
    """A triplet loss without triplets: each leaf has a few learned centres (Qian et al., 2019)."""

    SCALE, GAMMA, DELTA, TAU = 20.0, 0.1, 0.01, 0.2

    def __init__(self, width: int, leaves: int, centres: int = 2) -> None:
        super().__init__()
        bound = (leaves * centres) ** -0.5
        self.centres = nn.Parameter(torch.empty(centres, leaves, width).uniform_(-bound, bound))

    def forward(self, hidden: Tensor, columns: Tensor) -> Tensor:
        """[B] the loss of each of `hidden` [B, D], whose leaves are at `columns` [B]."""
        centres = F.normalize(self.centres, dim=2)
        likeness = torch.einsum("bd,kcd->bkc", hidden, centres)
        to_leaf = ((likeness / self.GAMMA).softmax(dim=1) * likeness).sum(dim=1)
        margins = self.DELTA * F.one_hot(columns, centres.shape[1])
        losses = F.cross_entropy(self.SCALE * (to_leaf - margins), columns, reduction="none")
        return losses + self.TAU * _spread(centres)


def _spread(centres: Tensor) -> Tensor:
    """SoftTriple's R, which draws a leaf's unit `centres` [K, C, D] together."""
    count, leaves, _ = centres.shape
    cosines = torch.einsum("kcd,lcd->ckl", centres, centres)
    distances = (2 + 1e-5 - 2 * cosines).sqrt().triu(diagonal=1)
    return distances.sum() / max(1, leaves * count * (count - 1))


def _squared_distances(first: Tensor, second: Tensor) -> Tensor:
    """[..., G] between `first` [..., F] and `second` [G, F], once both have unit length."""
    return 2 - 2 * F.normalize(first, dim=-1) @ F.normalize(second, dim=1).T
