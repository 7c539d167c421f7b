"""What the photos teach: their given labels, and the leaves inferred for the coarse ones."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from hrn.taxonomy import ROOT, Taxonomy

CANDIDATES = 4


def group_by_leaf(leaves: Tensor) -> tuple[Tensor, Tensor]:
    """[P] twice: the stable order that sorts `leaves`, and each one's place then among its like."""
    grouped, order = leaves.sort(stable=True)
    return order, torch.arange(len(leaves)) - torch.searchsorted(grouped, grouped)


class PseudoLabels(NamedTuple):
    """A label per photo, drawn anew each epoch. Any method can thus learn from inferred leaves."""

    given: Tensor
    """[P] int64 nodes at any level, or `ROOT`."""
    leaves: Tensor
    """[P, K] int64, the likeliest leaves under the given label, best first."""
    weights: Tensor
    """[P, K] the chance of drawing each of `leaves`. The given label takes what is left."""

    @classmethod
    def as_given(cls, given: Tensor) -> Self:
        leaves = given[:, None].repeat(1, CANDIDATES)
        return cls(given, leaves, torch.zeros(leaves.shape))

    @property
    def likeliest(self) -> Tensor:
        """[P] the inferred leaf where it is likelier than not, and else the given label."""
        return torch.where(self.weights[:, 0] > 0.5, self.leaves[:, 0], self.given)

    def teaching_rows(self, tree: Taxonomy, leaves_only: bool) -> Tensor:
        """The positions of the photos that a method can learn from."""
        given = self.given.numpy()
        useful = torch.from_numpy(tree.at_leaf(given) if leaves_only else given != ROOT)
        return torch.nonzero(useful | (self.weights[:, 0] > 0))[:, 0]

    def only(self, rows: Tensor) -> "PseudoLabels":
        """The same targets at `rows`, and nothing to learn anywhere else."""
        kept = torch.zeros_like(self.given, dtype=torch.bool).index_fill(0, rows, True)
        return PseudoLabels(self.given.where(kept, ROOT), self.leaves, self.weights * kept[:, None])

    def sample(self, generator: torch.Generator) -> Tensor:
        """[P] int64 labels."""
        luck = torch.rand(len(self.given), 1, generator=generator)
        passed = (self.weights.cumsum(dim=1) <= luck).sum(dim=1, keepdim=True)
        return torch.cat([self.leaves, self.given[:, None]], dim=1).gather(1, passed)[:, 0]

    def most_confident(self, share: float) -> "PseudoLabels":
        """Keep only the surest `share` of the photos that are inferred to be each leaf."""
        rows = torch.nonzero(self.weights[:, 0] > 0)[:, 0]
        rows = rows[self.weights[rows, 0].argsort(descending=True, stable=True)]
        best = self.leaves[rows, 0]
        by_leaf, place = group_by_leaf(best)
        late = place >= share * best.bincount()[best[by_leaf]]
        return self._replace(weights=self.weights.index_fill(0, rows[by_leaf[late]], 0))
