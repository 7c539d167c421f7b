"""Telling which coarse-labelled photos show a leaf that the tree does not list.

Nobody gave such a photo's look-alikes a leaf label. So count each photo's *gap*: the coarse
photos that are more like it than any leaf-labelled one. For a listed leaf the gap is geometric,
as each next neighbour is labelled at the usual rate. For an unlisted leaf it is about as large
as that leaf has photos. A mixture of the two is fitted to all gaps, so a collection with nothing
unlisted is left alone.
"""

import torch
from torch import Tensor

STRETCH = 6.0
NEIGHBOURS = 8
PRIOR = 0.1
_ROUNDS = 10


def chance_listed(likenesses: list[Tensor]) -> list[Tensor]:
    """For each pool, [n] the chance that a photo shows a listed leaf.

    A pool's likeness is [n, n + m]: its n coarse photos against themselves, the diagonal lowest,
    and then against m leaf-labelled photos.
    """
    gaps, neighbours = [], []
    for likeness in likenesses:
        count = len(likeness)
        coarse, nearest_known = likeness[:, :count], likeness[:, count:].amax(dim=1, keepdim=True)
        gaps.append((coarse > nearest_known).sum(dim=1).float())
        neighbours.append(coarse.topk(min(NEIGHBOURS, count), dim=1).indices)
    chances = [torch.ones(len(gap)) for gap in gaps]
    prior = torch.tensor(PRIOR)
    for _ in range(_ROUNDS):
        for pool, (likeness, gap, near) in enumerate(
            zip(likenesses, gaps, neighbours, strict=True)
        ):
            usual = (chances[pool].sum() + 1) / (likeness.shape[1] - len(gap))
            evidence = _geometric(gap, STRETCH * (usual + 1)) - _geometric(gap, usual)
            evidence = evidence + evidence[near].mean(dim=1)
            chances[pool] = torch.sigmoid(-evidence - prior.logit())
        prior = (1 - torch.cat(chances).mean()).clamp(1e-3, 0.5)
    return chances


def _geometric(counts: Tensor, mean: Tensor) -> Tensor:
    """The log-probability of `counts` under a geometric distribution."""
    return counts * (mean / (mean + 1)).log() - (mean + 1).log()
