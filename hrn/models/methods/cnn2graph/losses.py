"""CNN2Graph's triplet and pair losses. C is the number of leaves."""

import torch
from torch import Tensor
from torch.nn import functional as F

from hrn.models.losses import masked_mean

TRIPLET_MARGIN = 0.2
PAIR_MARGIN = 1.0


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


def _squared_distances(first: Tensor, second: Tensor) -> Tensor:
    """[..., G] between `first` [..., F] and `second` [G, F], once both have unit length."""
    return 2 - 2 * F.normalize(first, dim=-1) @ F.normalize(second, dim=1).T
