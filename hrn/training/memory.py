"""Which photos' features a model keeps, so that it can be extended without them."""

import torch
from torch import Tensor

from hrn.models.targets import Targets, group_by_leaf

EXEMPLARS_PER_LEAF = 8


def exemplar_rows(targets: Targets, is_leaf: Tensor) -> Tensor:
    """Positions of a few photos per leaf: given labels first, then the surest inferred ones.

    `is_leaf` [P] says whose `targets.likeliest` is a leaf.
    """
    sureness = torch.where(targets.likeliest == targets.given, 2, targets.weights[:, 0])
    rows = sureness.argsort(descending=True, stable=True)
    rows = rows[is_leaf[rows]]
    by_leaf, place = group_by_leaf(targets.likeliest[rows])
    return rows[by_leaf[place < EXEMPLARS_PER_LEAF]]
