"""Classifying a graph's vertices with a two-layer GCN that rebuilds its graph as it trains."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from hrn import devices
from hrn.graphs import gcn
from hrn.models.losses import leaves_under, summed_cross_entropy
from hrn.models.tree_index import TreeIndex
from hrn.taxonomy import ROOT

_LOGITS_AT_ONCE = 2**22


@dataclass(frozen=True)
class GraphSettings:
    """The defaults are those that Ghosh et al. released for Cora."""

    hidden: int = 256
    dropout: float = 0.5
    epochs: int = 200
    learning_rate: float = 0.005
    centre_rate: float = 0.01
    weight_decay: float = 5e-4
    period: int = 30
    """The graph is rebuilt after this many epochs."""
    learned_share: float = 0.8
    """The paper's lambda: the rebuilt graph's weight beside the input graph's."""
    triple_share: float = 0.8
    """The paper's beta: the soft-triple loss's weight beside the cross-entropy's."""

    def plain(self) -> Self:
        """An ordinary GCN of the same size."""
        return replace(self, learned_share=0, triple_share=0)


class Epoch(NamedTuple):
    """The network after an epoch. Use it before asking for the next."""

    hidden: Tensor
    """[V, D] the first layer's outputs."""
    graph: gcn.Graph
    """What the second layer passes messages over."""
    layer: nn.Linear

    @torch.no_grad()
    def logits(self, rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Blocks of `rows`, each with its logits [B, C]."""
        messages, finish = _second_layer(self.layer, self.graph, self.hidden)
        for block in _blocks(rows, self.layer.out_features):
            yield block, finish(messages[block])


def train_gcn(
    features: Tensor,
    graph: gcn.Graph,
    index: TreeIndex,
    labels: Tensor,
    settings: GraphSettings,
    seed: int = 0,
    rebuild: Callable[[Tensor], gcn.Graph] = gcn.cosine_graph,
) -> Iterator[Epoch]:
    """Train on all vertices at once, and yield each epoch.

    `features` [V, F] may be sparse, in the COO layout. `labels` [V] are nodes at any level, or
    `ROOT`. `rebuild` makes a graph of the first layer's outputs. Everything is on one device.
    """
    with devices.seeded(seed):
        network = _Network(features, graph, index, settings).to(features.device)
    layers = [*network.first.parameters(), *network.second.parameters()]
    rate, decay = settings.learning_rate, settings.weight_decay
    optimizer = torch.optim.Adam(layers, rate, weight_decay=decay, fused=True)
    optimizer.add_param_group({"params": network.triple.parameters(), "lr": settings.centre_rate})
    # The first layer has no dropout, so one pass ends an epoch and starts the next.
    hidden, current = network.hidden(), graph
    for epoch in range(1, settings.epochs + 1):
        optimizer.zero_grad()
        network.loss(hidden, current, labels).backward()
        optimizer.step()
        hidden = network.hidden()
        yield Epoch(hidden.detach(), current, network.second)
        if settings.learned_share and epoch % settings.period == 0 and epoch < settings.epochs:
            current = gcn.blended(graph, rebuild(hidden.detach()), settings.learned_share)


class SoftTriple(nn.Module):
    """A triplet loss without triplets: each leaf has a few learned centres (Qian et al., 2019)."""

    SCALE, GAMMA, DELTA, TAU = 20.0, 0.1, 0.01, 0.2

    def __init__(self, width: int, leaves: int, centres: int = 2) -> None:
        super().__init__()
        bound = (leaves * centres) ** -0.5
        self.centres = nn.Parameter(torch.empty(centres, leaves, width).uniform_(-bound, bound))

    def forward(self, hidden: Tensor, columns: Tensor) -> Tensor:
        """[B] the loss of each of `hidden` [B, D], whose leaves are at `columns` [B]."""
        centres = F.normalize(self.centres, dim=2)
        similarity = torch.einsum("bd,kcd->bkc", hidden, centres)
        to_leaf = ((similarity / self.GAMMA).softmax(dim=1) * similarity).sum(dim=1)
        margins = self.DELTA * F.one_hot(columns, centres.shape[1])
        losses = F.cross_entropy(self.SCALE * (to_leaf - margins), columns, reduction="none")
        return losses + self.TAU * _spread(centres)


def _spread(centres: Tensor) -> Tensor:
    """SoftTriple's R, which draws a leaf's unit `centres` [K, C, D] together."""
    count, leaves, _ = centres.shape
    cosines = torch.einsum("kcd,lcd->ckl", centres, centres)
    distances = (2 + 1e-5 - 2 * cosines).sqrt().triu(diagonal=1)
    return distances.sum() / max(1, leaves * count * (count - 1))


class _Network(nn.Module):
    def __init__(
        self, features: Tensor, graph: gcn.Graph, index: TreeIndex, settings: GraphSettings
    ) -> None:
        super().__init__()
        self.index, self.settings = index, settings
        self.first = _layer(features.shape[1], settings.hidden)
        self.second = _layer(settings.hidden, len(index.leaves))
        self.triple = SoftTriple(settings.hidden, len(index.leaves))
        self._smoothed_times = _smoothed_product(graph, features)
        # Dropout has its own generator, since the caller runs between the epochs.
        self._generator = torch.default_generator.clone_state()
        if not features.is_cpu:
            self._generator = torch.Generator(features.device).manual_seed(torch.initial_seed())

    def hidden(self) -> Tensor:
        """[V, D] ReLU(A0 X W + b), always on the input graph."""
        return (self._smoothed_times(self.first.weight.T) + self.first.bias).relu_()

    def loss(self, hidden: Tensor, graph: gcn.Graph, labels: Tensor) -> Tensor:
        index, share = self.index, self.settings.triple_share
        messages, finish = _second_layer(self.second, graph, self._dropout(hidden))
        columns = index.leaf_column[labels]

        def entropies(some: Tensor, their_labels: Tensor) -> Tensor:
            return summed_cross_entropy(finish(some), leaves_under(index, their_labels))

        loss = (1 - share) * self._mean(entropies, messages, labels, labels != ROOT)
        if share:
            loss = loss + share * self._mean(self.triple, hidden, columns, columns >= 0)
        return loss

    def _dropout(self, values: Tensor) -> Tensor:
        """As `F.dropout`, whose way of drawing the mask is several times slower on a CPU."""
        share, draws = self.settings.dropout, torch.empty_like(values)
        return values * draws.uniform_(generator=self._generator).ge_(share).div_(1 - share)

    def _mean(
        self, losses: Callable[..., Tensor], values: Tensor, targets: Tensor, mask: Tensor
    ) -> Tensor:
        """The mean of `losses` over the rows in `mask`. Many rows' logits are not kept at once."""
        parts = (_blocks(rows[mask], len(self.index.leaves)) for rows in (values, targets))
        blocks = list(zip(*parts, strict=True))
        if len(blocks) > 1:
            losses = partial(checkpoint, losses, use_reentrant=False)
        return torch.cat([losses(*block) for block in blocks]).mean()


def _layer(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    for values in layer.parameters():
        nn.init.uniform_(values, -(outputs**-0.5), outputs**-0.5)
    return layer


def _smoothed_product(graph: gcn.Graph, features: Tensor) -> Callable[[Tensor], Tensor]:
    """From W to A0 X W. Dense features are smoothed once; sparse ones would fill in."""
    if not features.is_sparse:
        return graph(features).matmul
    places, values, (rows, columns) = features.indices(), features.values(), features.shape
    matrix = gcn.sparse_matrix(places, values, (rows, columns))
    transposed = gcn.sparse_matrix(places.flip(0), values, (columns, rows))
    return lambda weights: graph(
        gcn.ConstantProduct.apply(matrix, transposed, weights.contiguous())
    )


def _second_layer(
    layer: nn.Linear, graph: gcn.Graph, hidden: Tensor
) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """A H W + b, as messages and what turns rows of them into logits. The narrower ones travel."""
    if layer.out_features < layer.in_features:
        return graph(hidden @ layer.weight.T), layer.bias.add
    return graph(hidden), layer


def _blocks(rows: Tensor, leaves: int) -> tuple[Tensor, ...]:
    return rows.split(max(1, _LOGITS_AT_ONCE // leaves))
