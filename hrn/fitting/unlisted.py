"""Telling which coarse-labelled photos show a leaf that the tree does not list.

Nobody gave such a photo's look-alikes a leaf label. So count each photo's *gap*: the coarse
photos that are more like it than any leaf-labelled one. For a listed leaf the gap is geometric,
as each next neighbour is labelled at the usual rate; for an unlisted leaf it is much longer. A
mixture of the two is fitted to all the gaps, so a collection with nothing unlisted is left alone.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor

STRETCH = 3.0
"""How many times longer than usual an unlisted photo's gap is expected to be."""

_NEIGHBOURS = 8
_FIRST_PRIOR = 0.1
_ROUNDS = 10


class Neighbourhoods(NamedTuple):
    """What lies around each of n photos that share a coarse label."""

    gaps: Tensor
    """[n]"""
    neighbours: Tensor
    """[n, k] the most alike among those n."""
    known: int
    """How many leaf-labelled photos they were compared with."""

    @classmethod
    def of(cls, coarse: Tensor, known: Tensor) -> Self:
        """From unit vectors [n, D] and [m, D]."""
        among = (coarse @ coarse.T).fill_diagonal_(-2)
        gaps = (among > (coarse @ known.T).amax(dim=1, keepdim=True)).sum(dim=1)
        return cls(gaps, among.topk(min(_NEIGHBOURS, len(coarse)), dim=1).indices, len(known))


def chance_listed(pools: list[Neighbourhoods]) -> list[Tensor]:
    """For each pool, [n] the chance that a photo shows a listed leaf."""
    chances, prior = [torch.ones(len(pool.gaps)) for pool in pools], torch.tensor(_FIRST_PRIOR)
    for _ in range(_ROUNDS):
        for number, (gaps, neighbours, known) in enumerate(pools):
            usual = (chances[number].sum() + 1) / known
            against = _geometric(gaps, STRETCH * (usual + 1)) - _geometric(gaps, usual)
            # One long gap can be luck; an unlisted leaf gives its whole neighbourhood long ones.
            chances[number] = torch.sigmoid(-against - against[neighbours].mean(1) - prior.logit())
        prior = (1 - torch.cat(chances).mean()).clamp(1e-3, 0.5)
    return chances


def _geometric(counts: Tensor, mean: Tensor) -> Tensor:
    """The log-probability of `counts` under a geometric distribution."""
    return counts * (mean / (mean + 1)).log() - (mean + 1).log()
