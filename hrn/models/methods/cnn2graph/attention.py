"""The two ways in which CNN2Graph passes messages from a set of vectors to each photo.

B photos attend to R vectors, all of width F, through H heads.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hrn.models.losses import IMPOSSIBLE

HEADS = 4
_SLOPE = 0.2
_VECTORS_AT_ONCE = 8
"""GATv2 makes a vector for each pair, so it takes the pairs a slice at a time."""


class NearIdentity(nn.Module):
    """A linear map that starts as the identity, and so keeps what pretrained features know.

    Its learned part is scaled down, so that the classifier's learning rate suits it too.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.change = nn.Parameter(torch.zeros(width, width))

    def forward(self, vectors: Tensor) -> Tensor:
        return torch.addmm(vectors, vectors, self.change, alpha=1 / len(self.change))


class Attention(nn.Module):
    """A subclass gives the logits and values for each set of vectors."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = math.gcd(HEADS, width)
        self.query = NearIdentity(width)

    def forward(self, photos: Tensor, sets: list[Tensor], present: list[Tensor]) -> list[Tensor]:
        """For each of `sets` [R, F], its message to each photo: [B, F]."""
        pairs = self.weights_and_values(photos, sets, present)
        return [(weights @ values).transpose(0, 1).flatten(1) for weights, values in pairs]

    def weights_and_values(
        self, photos: Tensor, sets: list[Tensor], present: list[Tensor]
    ) -> list[tuple[Tensor, Tensor]]:
        """For each set, weights [H, B, R], 0 unless `present` [R], and values [H, R, F / H]."""
        queries, pairs = self.by_head(self.query(photos)), []
        for number, (vectors, mask) in enumerate(zip(sets, present, strict=True)):
            logits, values = self.compare(queries, vectors, number)
            pairs.append((logits.masked_fill(~mask, IMPOSSIBLE).softmax(dim=2) * mask, values))
        return pairs

    def compare(self, queries: Tensor, vectors: Tensor, number: int) -> tuple[Tensor, Tensor]:
        """The logits [H, B, R] and the values of the set with this `number`."""
        raise NotImplementedError

    def by_head(self, vectors: Tensor) -> Tensor:
        """[H, R, F / H] from [R, F]."""
        return vectors.unflatten(1, (self.heads, -1)).transpose(0, 1)


class DotProductAttention(Attention):
    """A transformer's cross-attention, with one query, and keys and values for each set."""

    def __init__(self, width: int, sets: int) -> None:
        super().__init__(width)
        self.keys = nn.ModuleList(NearIdentity(width) for _ in range(sets))
        self.values = nn.ModuleList(NearIdentity(width) for _ in range(sets))

    def compare(self, queries: Tensor, vectors: Tensor, number: int) -> tuple[Tensor, Tensor]:
        keys = self.by_head(self.keys[number](vectors))
        logits = queries @ keys.mT / math.sqrt(keys.shape[2])
        return logits, self.by_head(self.values[number](vectors))


class GraphAttention(Attention):
    """GATv2: a . LReLU(W1 x + W2 g), where W1 is minus the query map and W2 gives the values.

    With every entry of `a` equal and negative, as at first, that is close to minus a distance.
    """

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.value = NearIdentity(width)
        self.direction = nn.Parameter(-torch.ones(self.heads, width // self.heads, 1))

    def compare(self, queries: Tensor, vectors: Tensor, number: int) -> tuple[Tensor, Tensor]:
        values = self.by_head(self.value(vectors)).contiguous()
        direction = self.direction / math.sqrt(values.shape[2])
        opposite, logits = -queries.contiguous()[:, :, None], []
        for some in values.split(_VECTORS_AT_ONCE, dim=1):
            pairs = F.leaky_relu(opposite + some[:, None], _SLOPE, inplace=True)
            logits.append((direction.mT @ pairs.flatten(1, 2).mT).view(pairs.shape[:3]))
        return torch.cat(logits, dim=2), values
