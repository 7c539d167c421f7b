"""What a model keeps of each leaf: its prototype, and the features of a few photos."""

import torch
from torch import Tensor
from torch.nn import functional as F

from hrn.models.head import Head
from hrn.models.targets import Targets
from hrn.training.sources import FeatureSource

EXEMPLARS_PER_LEAF = 8


@torch.no_grad()
def leaf_prototypes(head: Head, source: FeatureSource, labels: Tensor) -> Tensor:
    """[C, D] the mean direction of each leaf's photos after the neck, on the device."""
    index = head.method.index
    columns = index.leaf_column[labels.to(source.device)]
    sums = torch.zeros(len(index.leaves), head.method.width, device=source.device)
    for rows in torch.nonzero(columns >= 0)[:, 0].split(16_384):
        sums.index_add_(0, columns[rows], F.normalize(head.neck(source[rows]), dim=1))
    return F.normalize(sums, dim=1)


def exemplar_rows(targets: Targets, is_leaf: Tensor) -> Tensor:
    """Positions of a few photos per leaf: given labels first, then the surest inferred ones.

    `is_leaf` [P] says whose `targets.likeliest` is a leaf.
    """
    sureness = torch.where(targets.likeliest == targets.given, 2, targets.weights[:, 0])
    rows = sureness.argsort(descending=True, stable=True)
    rows = rows[is_leaf[rows]]
    leaves, by_leaf = targets.likeliest[rows].sort(stable=True)
    place = torch.arange(len(rows)) - torch.searchsorted(leaves, leaves)
    return rows[by_leaf[place < EXEMPLARS_PER_LEAF]]
