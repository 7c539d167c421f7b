"""Few-shot episodes: dealing the leaves into disjoint classes, and drawing episodes from them.

E is the number of episodes, N of ways, S of supports and Q of queries.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from hrn.errors import HrnError
from hrn.taxonomy import Taxonomy

Pools = list[np.ndarray]
"""Sets of leaves. The classes of one episode come from one pool."""

_CONCENTRATION = 2.0
"""Of the Dirichlet distribution of uneven queries (Veilleux et al., 2021)."""


class Shape(NamedTuple):
    ways: int
    shots: int
    labelled: int
    """How many of a class's shots show their label."""
    queries: int
    """In all, not per class."""

    @property
    def photos_per_leaf(self) -> int:
        return self.shots + -(-self.queries // self.ways)


class Episodes(NamedTuple):
    rows: Tensor
    """[E, S + Q] int64 positions of photos: the supports, then the queries."""
    classes: Tensor
    """[E, S + Q] int64, each photo's class from 0 to N - 1."""
    labels: Tensor
    """[E, S, N] one-hot, and zeros where a label is hidden. A network sees no other label."""

    @property
    def query_classes(self) -> Tensor:
        return self.classes[:, self.labels.shape[1] :]

    def part(self, some: slice) -> Self:
        return type(self)(*(tensor[some] for tensor in self))

    def to(self, device: torch.device) -> Self:
        return type(self)(*(tensor.to(device) for tensor in self))


class ClassSplit(NamedTuple):
    train: Pools
    val: Pools
    test: Pools


def split_leaves(leaves: np.ndarray, ways: int, seed: int) -> ClassSplit:
    """Deal `leaves` 64 / 16 / 20, as miniImageNet does, with at least `ways` in each part."""
    if len(leaves) < 3 * ways:
        raise HrnError(
            f"{ways}-way episodes need {3 * ways} leaves, for disjoint training, validation and "
            f"test classes, and {len(leaves)} have enough photos. Lower --ways, --shots or "
            "--queries."
        )
    test, val = (max(ways, round(share * len(leaves))) for share in (0.2, 0.16))
    parts = np.split(np.random.default_rng(seed).permutation(leaves), [test, test + val])
    return ClassSplit(*([part] for part in reversed(parts)))


def split_parents(tree: Taxonomy, leaves: np.ndarray, ways: int, seed: int) -> ClassSplit:
    """Deal whole parents with `ways` of `leaves` or more. The small ones all go to training."""
    families = _families(tree, leaves)
    large = [family for family in families if len(family) >= ways]
    large = [large[at] for at in np.random.default_rng(seed).permutation(len(large))]
    test, val = (max(1, round(share * len(large))) for share in (0.3, 0.2))
    small = [family for family in families if len(family) < ways]
    return ClassSplit(large[test + val :] + small, large[test : test + val], large[:test])


def most_sibling_ways(tree: Taxonomy, leaves: np.ndarray) -> int:
    """The most ways at which training, validation and test each still get a parent."""
    sizes = sorted(map(len, _families(tree, leaves)), reverse=True)
    if len(sizes) < 3 or sizes[2] < 2:
        raise HrnError(
            "--siblings needs three parents that each have two leaves with enough photos. "
            "Leave it out, or lower --shots or --queries."
        )
    return sizes[2]


def _families(tree: Taxonomy, leaves: np.ndarray) -> Pools:
    parents = tree.parent[leaves]
    return [leaves[parents == parent] for parent in np.unique(parents)]


@dataclass(frozen=True, eq=False)
class Sampler:
    """Draws episodes from the photos whose leaves are `nodes` [P]."""

    nodes: np.ndarray
    pools: Pools
    shape: Shape

    def draw(self, count: int, rng: np.random.Generator, uneven: bool) -> Episodes:
        """A larger pool is picked more often, so that every leaf is about as likely."""
        ways, shots, labelled, _ = self.shape
        sizes = np.array([len(pool) * (len(pool) >= ways) for pool in self.pools])
        picks = rng.choice(len(sizes), count, p=sizes / sizes.sum())
        drawn = [self._episode(self.pools[pick], rng, uneven) for pick in picks]
        rows, classes = (torch.from_numpy(np.stack(part)) for part in zip(*drawn, strict=True))
        shown = torch.arange(ways * shots) % shots < labelled
        labels = F.one_hot(classes[:, : ways * shots], ways).float() * shown[:, None]
        return Episodes(rows, classes, labels)

    def _episode(
        self, pool: np.ndarray, rng: np.random.Generator, uneven: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        ways, shots, _, queries = self.shape
        leaves = rng.choice(pool, ways, replace=False)
        photos = [rng.permutation(np.flatnonzero(self.nodes == leaf)) for leaf in leaves]
        room = np.array([len(own) - shots for own in photos])
        counts = _uneven(queries, room, rng) if uneven else _even(queries, ways)
        rows = [own[:shots] for own in photos]
        rows += [own[shots : shots + count] for own, count in zip(photos, counts, strict=True)]
        slots = np.arange(ways)
        return np.concatenate(rows), np.concatenate([slots.repeat(shots), slots.repeat(counts)])


def _even(queries: int, ways: int) -> np.ndarray:
    return np.bincount(np.arange(queries) % ways, minlength=ways)


def _uneven(queries: int, room: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Queries per class. Those that a class has no photos for are drawn again among the rest."""
    shares, counts = rng.dirichlet(np.full(len(room), _CONCENTRATION)), np.zeros_like(room)
    while missing := queries - counts.sum():
        chances = shares * (counts < room)
        counts = np.minimum(room, counts + rng.multinomial(missing, chances / chances.sum()))
    return counts
