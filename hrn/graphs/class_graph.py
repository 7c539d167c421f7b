"""Prototypes for leaves without photos, from a graph whose vertices are the tree's nodes.

After the zero-shot form of Ghosh et al., "Learning Graphs for Knowledge Transfer with Limited
Labels", CVPR 2021. V is the number of nodes, and A of attributes. All is on the CPU.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from sklearn.linear_model import Ridge
from torch import Tensor, nn
from torch.nn import functional as F

from hrn.graphs.gcn import Graph, input_graph, nearest_edges, sparse_graph
from hrn.models.tree_index import TreeIndex
from hrn.taxonomy import ROOT, Taxonomy

_HIDDEN = 512
_SLOPE = 0.2
_NEIGHBOURS = 5
_LEARNED_NEIGHBOURS = 3
_POSITIVES = 2
_NEGATIVE_RANKS = (10, 20)
_MARGIN = 0.1
_TRIPLET_SHARE = 0.5
_REBUILD_EVERY = 30
_EPOCHS = 150
_RATE = 1e-3
_MESSAGE_SHARE = 0.1
_DROPOUT = 0.2
_RIDGE = 0.3


class Classes(NamedTuple):
    """What is known about the C leaves of a tree."""

    tree: Taxonomy
    attributes: Tensor
    """[C, A] on one scale."""
    prototypes: Tensor
    """[C, D] of unit length. Only those of seen leaves are read."""
    seen: Tensor
    """[C] bool."""
    support_means: Tensor | None = None
    """[C, D] the mean direction of a few photos of each leaf, for the few-shot form."""

    def descriptions(self) -> Tensor:
        """[C, A] centred, and of unit length."""
        centred = self.attributes - self.attributes.mean(dim=0)
        return F.normalize(centred, dim=1)

    def inputs(self) -> Tensor:
        """[C, A], or [C, A + D] with `support_means`."""
        descriptions = self.descriptions()
        return (
            descriptions
            if self.support_means is None
            else torch.cat([descriptions, self.support_means], dim=1)
        )


class ClassGCN(nn.Module):
    """Three layers. The first is on the input graph, and the others on the learned one."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.first = nn.Linear(inputs, _HIDDEN)
        self.second = nn.Linear(_HIDDEN, _HIDDEN)
        self.third = nn.Linear(_HIDDEN, outputs)

    def hidden(self, inputs: Tensor, given: Graph) -> Tensor:
        return F.leaky_relu(self.first(self._mixed(inputs, given)), _SLOPE)

    def forward(self, hidden: Tensor, learned: Graph) -> Tensor:
        """[V, D] of unit length."""
        deeper = F.leaky_relu(self.second(self._mixed(hidden, learned)), _SLOPE)
        return F.normalize(self.third(self._mixed(deeper, learned)), dim=1)

    def _mixed(self, values: Tensor, graph: Graph) -> Tensor:
        """A vertex keeps much of its own, or siblings would come out all but equal."""
        return F.dropout(values.lerp(graph(values), _MESSAGE_SHARE), _DROPOUT, self.training)


def graph_prototypes(classes: Classes, learns_graph: bool = True) -> Tensor:
    """[C, D] for every leaf, from a network that is fitted to the seen leaves' prototypes."""
    tree, leaves = classes.tree, torch.from_numpy(classes.tree.leaves)
    inputs = _with_inner_nodes(tree, classes.inputs())
    ranking = neighbour_ranking(_with_inner_nodes(tree, classes.descriptions()))
    given = learned = input_graph(class_edges(tree, classes.descriptions()), len(tree))
    network = ClassGCN(inputs.shape[1], classes.prototypes.shape[1])
    optimizer = torch.optim.Adam(network.parameters(), _RATE, fused=True)
    for epoch in range(1, _EPOCHS + 1):
        if learns_graph and epoch % _REBUILD_EVERY == 0 and epoch < _EPOCHS:
            with torch.no_grad():
                edges = nearest_edges(network.eval().hidden(inputs, given), _LEARNED_NEIGHBOURS)
            learned = sparse_graph(edges, len(tree))
        hidden = network.train().hidden(inputs, given)
        errors = network(hidden, learned)[leaves[classes.seen]] - classes.prototypes[classes.seen]
        loss = errors.square().sum(dim=1).mean()
        if learns_graph:
            loss = loss.lerp(hard_triplets(hidden, ranking), _TRIPLET_SHARE)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    with torch.no_grad():
        return network(network.eval().hidden(inputs, given), learned)[leaves]


def ridge_prototypes(classes: Classes) -> Tensor:
    """[C, D] by ridge regression from the attributes, which knows nothing of the tree."""
    inputs, seen = classes.inputs(), classes.seen
    ridge = Ridge(_RIDGE, fit_intercept=False).fit(inputs[seen], classes.prototypes[seen])
    return F.normalize(torch.from_numpy(ridge.predict(inputs)).float(), dim=1)


FROM_ATTRIBUTES: dict[str, Callable[[Classes], Tensor]] = {
    "learned-graph": graph_prototypes,
    "fixed-graph": partial(graph_prototypes, learns_graph=False),
    "ridge": ridge_prototypes,
}


def class_edges(tree: Taxonomy, descriptions: Tensor) -> Tensor:
    """[2, E] from each node to its parent, and from each leaf to those described most alike."""
    leaves, parents = torch.from_numpy(tree.leaves), torch.from_numpy(tree.parent)
    children = torch.nonzero(parents != ROOT)[:, 0]
    alike = leaves[nearest_edges(descriptions, 1 + _NEIGHBOURS).ends]
    return torch.cat([torch.stack([children, parents[children]]), alike], dim=1)


def neighbour_ranking(descriptions: Tensor) -> Tensor:
    """[V, R] each vertex's nearest others, by cosine, as far as the triplets reach."""
    unit = F.normalize(descriptions, dim=1)
    cosines = (unit @ unit.T).fill_diagonal_(-torch.inf)
    return cosines.topk(min(_NEGATIVE_RANKS[1], len(unit) - 1), dim=1).indices


def hard_triplets(hidden: Tensor, ranking: Tensor) -> Tensor:
    """Each vertex must be nearer to its closest neighbours than to a band a little further off."""
    band = ranking[:, min(_NEGATIVE_RANKS[0], ranking.shape[1]) - 1 :]
    near, far = (F.embedding_bag(rows, hidden) for rows in (ranking[:, :_POSITIVES], band))
    return F.triplet_margin_loss(hidden, near, far, _MARGIN)


def _with_inner_nodes(tree: Taxonomy, values: Tensor) -> Tensor:
    """[V, K] from the leaves' [C, K]. An inner node takes the mean of its leaves."""
    index = TreeIndex(tree)
    counted = torch.cat([values, torch.ones(len(values), 1)], dim=1)
    sums = index.subtree_sum(index.spread(counted.T, 0)).T
    return sums[:, :-1] / sums[:, -1:]
