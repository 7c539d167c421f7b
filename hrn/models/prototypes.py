"""Leaves' prototypes, and the classifier that they make before any training step."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from hrn.models.tree_index import TreeIndex

INVERSE_TEMPERATURE = 20.0
"""A starting classifier's logits are about this many times the cosine to the prototype."""

_ROWS_AT_ONCE = 16_384

FeaturesOf = Callable[[Tensor], Tensor]
"""From positions [B] of photos to their vectors [B, D]."""


def leaf_prototypes(index: TreeIndex, features_of: FeaturesOf, labels: Tensor) -> Tensor:
    """[C, D] the mean direction of each leaf's photos, or 0 for a leaf without any."""
    columns = index.leaf_column[labels.to(index.leaves.device)]
    first = features_of(columns.new_zeros(1))
    sums = first.new_zeros(len(index.leaves), first.shape[1])
    for rows in torch.nonzero(columns >= 0)[:, 0].split(_ROWS_AT_ONCE):
        sums.index_add_(0, columns[rows], F.normalize(features_of(rows), dim=1))
    return F.normalize(sums, dim=1)


def nearest_prototype_weights(index: TreeIndex, features_of: FeaturesOf, labels: Tensor) -> Tensor:
    """[C, D] the weights of a linear layer that picks the nearest prototype.

    After the neck that is close to the best linear classifier. A head that starts there needs
    few steps, and does not learn the accidents of a few labelled photos.
    """
    length = features_of(torch.arange(min(len(labels), 256))).norm(dim=1).mean()
    return leaf_prototypes(index, features_of, labels) * INVERSE_TEMPERATURE / length
