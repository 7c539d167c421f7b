"""CNN2Graph (Trivedy and Latecki, WACV 2023): each photo attends to anchors and proxies.

Anchors are training photos and proxies are learned vectors, a few of each per leaf. Photos never
attend to each other, so one is scored the same alone and in any batch.

B photos attend to R vectors, all of width F, through H heads. C is the number of leaves.
"""

import math
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hrn.config import HeadSettings
from hrn.errors import HrnError
from hrn.models.losses import (
    IMPOSSIBLE,
    cross_entropy,
    leaves_under,
    masked_mean,
    summed_cross_entropy,
)
from hrn.models.method import NO_PHOTO, Attending, References, method
from hrn.models.prototypes import FeaturesOf, nearest_prototype_weights
from hrn.models.pseudo_labels import PseudoLabels, group_by_leaf
from hrn.taxonomy import ROOT, Taxonomy

TRIPLET_MARGIN = 0.2
PAIR_MARGIN = 1.0
HEADS = 4
_SLOPE = 0.2
_VECTORS_AT_ONCE = 8
"""GATv2 makes a vector for each pair, so it takes the pairs a slice at a time."""
_MOST_TRIPLETS = 2**27
"""Each of the triplet loss's few tensors then takes half a gigabyte."""
_MESSAGE_WEIGHT = 0.1
"""Beside a photo's own features. At 1, the accidents of single anchors cost a point of accuracy."""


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


class CNN2Graph(Attending):
    """Outputs are [B, C + F]: the leaves' logits, then the features, which the loss compares.

    In training, a batch ends with the `anchor_rows`: anchors whose features are computed anew.
    """

    options = ("aggregator", "anchors", "proxies", "self_loop")
    attend: Attention
    anchor_features: Tensor
    """[C * K, F] K anchors per leaf, without augmentation."""
    anchor_photos: Tensor
    """[C * K] their positions among the training photos; `NO_PHOTO` where a leaf has too few."""
    _drawn: Tensor
    """The anchors that have a photo, in a random order."""

    def __init__(self, tree: Taxonomy, width: int, config: HeadSettings) -> None:
        super().__init__(tree, width, config)
        leaves = len(tree.leaves)
        _check(config, leaves)
        self.classifier = self.output_layer(width, leaves)
        proxies = torch.empty(leaves * config.proxies, width)
        self.proxy_directions = nn.Parameter(nn.init.kaiming_normal_(proxies))
        self.register_buffer("anchor_features", torch.zeros(leaves * config.anchors, width))
        self.register_buffer("anchor_photos", torch.full((leaves * config.anchors,), NO_PHOTO))
        self.register_buffer("_drawn", torch.zeros(0, dtype=torch.int64), persistent=False)

    @property
    def proxies(self) -> Tensor:
        """[C * M, F], as long as the neck makes features, since one classifier reads both."""
        return F.normalize(self.proxy_directions, dim=1) * self.width**0.5

    def prepare(self, features_of: FeaturesOf, targets: PseudoLabels) -> None:
        """Start at the leaves' prototypes: a short fit would not outgrow random proxies."""
        weights = nearest_prototype_weights(self.index, features_of, targets.likeliest)
        self.classifier.weight.copy_(weights)
        prototypes = F.normalize(weights, dim=1)[self._columns(self.config.proxies)]
        self.proxy_directions.add_(prototypes, alpha=self.width**0.5)
        self._draw_anchors(features_of, targets.given)

    def _draw_anchors(self, features_of: FeaturesOf, labels: Tensor) -> None:
        """Draw each leaf's anchors uniformly from the photos that were given its label."""
        draw, count = torch.Generator().manual_seed(self.config.seed), self.config.anchors
        columns = self.index.leaf_column.cpu()[labels]
        rows = torch.randperm(len(columns), generator=draw)
        rows = rows[columns[rows] >= 0]
        by_leaf, place = group_by_leaf(columns[rows])
        rows = rows[by_leaf[place < count]]
        slots = columns[rows] * count + place[place < count]
        device = self.anchor_photos.device
        self.anchor_photos[slots] = rows.to(device)
        self.anchor_features[slots] = features_of(rows)
        self._drawn = slots[torch.randperm(len(slots), generator=draw)].to(device)

    def anchor_rows(self) -> Tensor:
        return self.anchor_photos[self._live].cpu()

    def forward(self, features: Tensor) -> Tensor:
        photos, anchors = self._photos_and_anchors(features)
        messages = self.attend(photos, *self._sets(anchors))
        if self.config.self_loop:
            messages = [self.own_message(photos), *(_MESSAGE_WEIGHT * part for part in messages)]
        by_maximum = self.config.aggregator == "max"
        joined = torch.stack(messages).amax(dim=0) if by_maximum else self.join(messages)
        if self.training:
            joined = torch.cat([joined, features[len(photos) :]])
        return torch.cat([self.classifier(joined), features], dim=1)

    def own_message(self, photos: Tensor) -> Tensor:
        """[B, F] what a photo passes to itself."""
        raise NotImplementedError

    def join(self, messages: list[Tensor]) -> Tensor:
        """[B, F] from `messages`, each [B, F], unless the aggregator is their maximum."""
        raise NotImplementedError

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """CE(z) + CE(L) + CE(P) + T(L, X) + T(P, X) + T(L, P) + Pair(P)."""
        index, leaves = self.index, len(self.index.leaves)
        photos, anchors = self._photos_and_anchors(outputs[:, leaves:])
        logits, labels = outputs[: len(photos), :leaves], labels[: len(photos)]
        (anchors, proxies), (has_photo, every) = self._sets(anchors)
        anchor_columns = torch.where(has_photo, self._columns(self.config.anchors), -1)
        proxy_columns = self._columns(self.config.proxies)
        allowed, smoothing = leaves_under(index, labels), self.config.label_smoothing
        photo_losses = summed_cross_entropy(logits, allowed)
        if smoothing:
            photo_losses = photo_losses.lerp(-logits.log_softmax(dim=1).mean(dim=1), smoothing)

        from_anchors = anchors.view(leaves, -1, self.width), has_photo.view(leaves, -1)
        from_proxies = proxies.view(leaves, -1, self.width), every.view(leaves, -1)
        to_photos = photos, index.leaf_column[labels], allowed
        to_proxies = proxies, proxy_columns, proxy_columns[:, None] == self._columns(1)
        return (
            masked_mean(photo_losses, labels != ROOT)
            + cross_entropy(self.classifier(anchors), anchor_columns, smoothing)
            + cross_entropy(self.classifier(proxies), proxy_columns, smoothing)
            + triplet_loss(*from_anchors, *to_photos)
            + triplet_loss(*from_proxies, *to_photos)
            + triplet_loss(*from_anchors, *to_proxies)
            + pair_loss(from_proxies[0])
        )

    def scores(self, outputs: Tensor) -> Tensor:
        return self.index.subtree_sum(self.evidence(outputs).softmax(dim=1))

    def evidence(self, outputs: Tensor) -> Tensor:
        return self.index.spread(outputs[:, : len(self.index.leaves)], IMPOSSIBLE)

    def references(self) -> References:
        sets, present = self._sets(self.anchor_features)
        columns = torch.cat(
            [self._columns(self.config.anchors), self._columns(self.config.proxies)]
        )
        photos = F.pad(self.anchor_photos, (0, len(self.proxy_directions)), value=NO_PHOTO)
        fields = torch.cat(sets).detach(), self.index.leaves[columns], photos
        return References(*(field[torch.cat(present)] for field in fields))

    def attention(self, features: Tensor) -> Tensor:
        """The mean over the heads."""
        sets, present = self._sets(self.anchor_features)
        pairs = self.attend.weights_and_values(features, sets, present)
        return torch.cat([weights.mean(dim=0) for weights, _ in pairs], 1)[:, torch.cat(present)]

    @property
    def _live(self) -> Tensor:
        """The anchors that join each batch. A backbone takes no more of them than of photos.

        The others keep their stored features, or its memory would grow with the leaves.
        """
        return self._drawn[: self.config.batch_size if self.config.tunes_backbone else None]

    def _photos_and_anchors(self, features: Tensor) -> tuple[Tensor, Tensor]:
        if not self.training:
            return features, self.anchor_features
        photos, fresh = features.tensor_split([len(features) - len(self._live)])
        return photos, self.anchor_features.index_copy(0, self._live, fresh)

    def _sets(self, anchors: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """The anchors and the proxies, and then which of each exist."""
        proxies = self.proxies
        every = torch.ones_like(proxies[:, 0], dtype=torch.bool)
        return [anchors, proxies], [self.anchor_photos != NO_PHOTO, every]

    def _columns(self, per_leaf: int) -> Tensor:
        """[C * per_leaf] the leaf of each vector in a set, as its position among the leaves."""
        leaves = self.index.leaves
        return torch.arange(len(leaves) * per_leaf, device=leaves.device) // per_leaf


@method("cnn2transformer")
class CNN2Transformer(CNN2Graph):
    """Cross-attention. The messages are concatenated and mapped back to the features' width."""

    defaults: ClassVar = {"learning_rate": 4e-3}

    def __init__(self, tree: Taxonomy, width: int, config: HeadSettings) -> None:
        super().__init__(tree, width, config)
        self.attend = DotProductAttention(width, sets=2)
        messages = (2 + config.self_loop) if config.aggregator == "concat" else 0
        self.blocks = nn.ModuleList(NearIdentity(width) for _ in range(messages))

    def own_message(self, photos: Tensor) -> Tensor:
        return photos

    def join(self, messages: list[Tensor]) -> Tensor:
        """A linear map of the concatenation is the sum of a square block's map of each part."""
        mapped = [block(part) for block, part in zip(self.blocks, messages, strict=True)]
        return torch.stack(mapped).sum(dim=0)


@method("cnn2gnn")
class CNN2GNN(CNN2Graph):
    """Graph attention. The messages are summed."""

    defaults: ClassVar = {"learning_rate": 3e-3, "steps": 50}
    attend: GraphAttention

    def __init__(self, tree: Taxonomy, width: int, config: HeadSettings) -> None:
        super().__init__(tree, width, config)
        self.attend = GraphAttention(width)

    def own_message(self, photos: Tensor) -> Tensor:
        return self.attend.value(photos)

    def join(self, messages: list[Tensor]) -> Tensor:
        return torch.stack(messages).sum(dim=0)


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


def _check(config: HeadSettings, leaves: int) -> None:
    if config.spatial:
        raise HrnError(
            f"--method {config.method} has no paper recipe, which is that of HRN's paper. "
            "Use --recipe frozen or --recipe finetune."
        )
    if config.anchors * (leaves * config.proxies) ** 2 > _MOST_TRIPLETS:
        raise HrnError(
            f"{leaves:,} leaves with --anchors {config.anchors} and --proxies {config.proxies} "
            "make too many triplets to hold in memory. Lower those, or use --method hrn."
        )
