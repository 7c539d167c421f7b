"""Stand-ins for the training photos, made from the little that a model keeps of each leaf."""

from typing import NamedTuple

import torch
from torch import Tensor

from hrn.models.targets import Targets
from hrn.taxonomy import ROOT, Taxonomy

_BORROWED = 8


class Replay(NamedTuple):
    points: Tensor
    """[P, D] after the neck: the exemplars in their order, then the made-up points."""
    targets: Targets
    """Only points whose photo can be shown have a given label. The others teach as inferred."""


def replay(
    tree: Taxonomy, prototypes: Tensor, exemplars: Tensor, leaves: Tensor, shown: int
) -> Replay:
    """Points around each of `prototypes` [C, D], from `exemplars` [E, D] and their `leaves` [E].

    A prototype sums up all of a leaf's photos, and the exemplars only a few. So each exemplar is
    mirrored in its leaf's centre, which puts their mean back on the prototype. Each leaf also
    borrows other exemplars' deviations, both ways, as it may have few photos or none. The first
    `shown` exemplars are of photos that a method may point to.
    """
    every = torch.from_numpy(tree.leaves)
    columns = torch.searchsorted(every, leaves)
    centres = _radii(prototypes, exemplars, columns)[:, None] * prototypes
    deviations = exemplars - centres[columns]
    borrowers = torch.nonzero(prototypes.any(dim=1))[:, 0].repeat(_BORROWED)
    borrowed = deviations[torch.randint(len(deviations), borrowers.shape)]
    owners = torch.cat([columns, columns, borrowers, borrowers])
    points = centres[owners] + torch.cat([deviations, -deviations, borrowed, -borrowed])
    targets = Targets.as_given(every[owners])
    targets.given[shown:] = ROOT
    targets.weights[shown:, 0] = 1
    return Replay(points, targets)


def _radii(prototypes: Tensor, exemplars: Tensor, columns: Tensor) -> Tensor:
    """[C] how far along its prototype each leaf's photos lie; the usual for one without any."""
    reach = (exemplars * prototypes[columns]).sum(dim=1)
    usual = reach.median().repeat(len(prototypes))
    return usual.scatter_reduce(0, columns, reach, "mean", include_self=False)
