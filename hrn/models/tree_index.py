"""The tree as tensors. Each operation is one sweep over the levels, so it is linear in nodes."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from hrn.taxonomy import ROOT, Taxonomy


class TreeIndex(nn.Module):
    """Sums and masks over a taxonomy, with fixed shapes and no nodes x nodes matrix.

    `values` are [B, N], a column per node. `labels` are [B] int64 nodes at any level, or `ROOT`.
    """

    ancestors: Tensor
    """[N + 1, L], as `Taxonomy.ancestors`."""
    level: Tensor
    """[N] each node's level."""
    leaves: Tensor
    """[C] the leaves' nodes."""
    leaf_column: Tensor
    """[N + 1] each node's position in `leaves`, or -1; the last entry stands for `ROOT`."""
    _parent_column: Tensor
    _first_sibling: Tensor
    _position: Tensor
    """[N + 1] in depth-first order."""
    _spans: Tensor
    """[N + 1, 2] the middle of each subtree's positions, and how far they reach from it."""

    def __init__(self, tree: Taxonomy) -> None:
        super().__init__()
        self.sizes = tree.sizes
        self.slices = tree.slices
        leaf_column = np.full(len(tree) + 1, -1)
        leaf_column[tree.leaves] = np.arange(len(tree.leaves))
        starts = np.array([0] + [nodes.start for nodes in tree.slices])
        first, end = _depth_first_spans(tree)
        arrays = {
            "ancestors": tree.ancestors,
            "level": tree.level,
            "leaves": tree.leaves,
            "leaf_column": leaf_column,
            "_parent_column": tree.parent - starts[tree.level],
            "_first_sibling": np.searchsorted(tree.parent, tree.parent),
            "_position": first.astype(np.float32),
            "_spans": np.stack([end - 1 + first, end - 1 - first], axis=1).astype(np.float32) / 2,
        }
        for name, array in arrays.items():
            self.register_buffer(name, torch.tensor(array), persistent=False)

    def distance(self, labels: Tensor) -> Tensor:
        """[B, N + 1] how far each node, then `ROOT`, lies outside each label's subtree; 0 within.

        It is counted in depth-first order, where a subtree is one range. Arithmetic on floats is
        several times as fast as comparing and masking on a CPU.
        """
        middle, reach = self._spans[labels].split_with_sizes([1, 1], dim=1)
        return (self._position - middle).abs_().sub_(reach).relu_()

    def under(self, labels: Tensor) -> Tensor:
        """[B, N] bool: each label and its descendants. Everything is under `ROOT`."""
        return self.distance(labels)[:, :-1] == 0

    def on_path(self, labels: Tensor) -> Tensor:
        """[B, N] bool: each label and its ancestors."""
        middle, reach = self._spans[:-1].T
        return (self._position[labels, None] - middle).abs() <= reach

    def path_sum(self, values: Tensor, with_root: bool = False) -> Tensor:
        """[B, N] the sum over each node and its ancestors; `with_root`, a last column of 0."""
        parts = list(values.split_with_sizes(self.sizes, dim=1))
        for level, parents in self._edges():
            above = parts[level - 1].gather(1, parents.expand_as(parts[level]))
            parts[level] = parts[level] + above
        if with_root:
            parts.append(values.new_zeros(values.shape[0], 1))
        return torch.cat(parts, dim=1)

    def subtree_sum(self, values: Tensor) -> Tensor:
        """[B, N] the sum over each node and its descendants."""
        return self._reduce_upwards(values, "sum")

    def subtree_max(self, values: Tensor) -> Tensor:
        """[B, N] the maximum over each node and its descendants."""
        return self._reduce_upwards(values, "amax")

    def within_parents(self, values: Tensor) -> Tensor:
        """[B, N] `values`, with siblings scaled down wherever their sum exceeds their parent's."""
        parts = list(values.split(self.sizes, dim=1))
        for level, parents in self._edges():
            above, index = parts[level - 1], parents.expand_as(parts[level])
            sums = torch.zeros_like(above).scatter_add(1, index, parts[level])
            parts[level] = parts[level] * (above / sums.maximum(above + 1e-12)).gather(1, index)
        return torch.cat(parts, dim=1)

    def best_sibling(self, values: Tensor) -> Tensor:
        """[B, N] the maximum over each node and the other children of its parent."""
        families = self._first_sibling.expand_as(values)
        return values.scatter_reduce(1, families, values, "amax").gather(1, families)

    def spread(self, leaf_values: Tensor, fill: float) -> Tensor:
        """[B, N] from [B, C], with `fill` at the inner nodes."""
        columns = self.leaf_column[:-1]
        return leaf_values.index_select(1, columns.clamp(min=0)).masked_fill(columns < 0, fill)

    def _reduce_upwards(self, values: Tensor, how: str) -> Tensor:
        parts = list(values.split(self.sizes, dim=1))
        for level, parents in reversed(list(self._edges())):
            index = parents.expand_as(parts[level])
            parts[level - 1] = parts[level - 1].scatter_reduce(1, index, parts[level], how)
        return torch.cat(parts, dim=1)

    def _edges(self) -> Iterator[tuple[int, Tensor]]:
        """Each level below the top, with its nodes' parents as columns of the level above."""
        for level in range(1, len(self.sizes)):
            yield level, self._parent_column[self.slices[level]]


def _depth_first_spans(tree: Taxonomy) -> tuple[np.ndarray, np.ndarray]:
    """[N + 1] twice: in depth-first order, a subtree is the range from `first` up to `end`."""
    paths = tree.ancestors[:-1]
    first = np.argsort(np.lexsort(paths.T[::-1]))
    end = first + np.bincount(paths[paths != ROOT])
    return np.append(first, -1), np.append(end, len(tree))
