"""Carrying a head's weights into the head of a grown tree, whatever its method.

A dimension that has grown runs over the nodes, the leaves or one level; its two sizes tell which.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from hrn.models.head import Head
from hrn.taxonomy import Taxonomy

Places = tuple[Tensor, ...]
"""An index that picks the old tensor out of the new one."""


def renumbering(old: Taxonomy, new: Taxonomy) -> Tensor:
    """[N] where each node of `old` is in `new`."""
    return torch.tensor([new.index(path) for path in old.paths])


class Inheritance:
    """What `head` can take from `old`. A tensor of unclear layout is left to be learned."""

    def __init__(self, head: Head, old: Head, tree: Taxonomy, old_tree: Taxonomy) -> None:
        self._own, self._old = head.state_dict(keep_vars=True), old.state_dict()
        moves, self._places = _moves(old_tree, tree), {}
        for name, tensor in self._own.items():
            before = self._old[name].shape
            # A buffer that has grown holds no weights but data, which `prepare` fills in.
            places = _places(before, tensor.shape, moves if tensor.requires_grad else {})
            if places is not None:
                self._places[name] = tuple(index.to(tensor.device) for index in places)

    @torch.no_grad()
    def pass_on(self) -> None:
        for name, places in self._places.items():
            self._own[name][places] = self._old[name]

    @contextmanager
    def held(self) -> Iterator[None]:
        """Pass the weights on, and let training in this block change only the others."""
        self.pass_on()
        with ExitStack() as hooks:
            for name, places in self._places.items():
                if (tensor := self._own[name]).requires_grad:
                    free = torch.ones_like(tensor)
                    free[places] = 0
                    hooks.enter_context(tensor.register_hook(free.mul))
            yield
        self.pass_on()  # weight decay and batch norm's statistics need no gradient


def _moves(old: Taxonomy, new: Taxonomy) -> dict[tuple[int, int], Tensor]:
    """Where the old entries go, by a dimension's old and new size. Ambiguous sizes are left out."""
    moved = renumbering(old, new)
    leaves = torch.searchsorted(torch.from_numpy(new.leaves), moved[old.leaves])
    options = [(len(new), moved), (len(new.leaves), leaves)]
    for before, after, size in zip(old.slices, new.slices, new.sizes, strict=True):
        options.append((size, moved[before] - after.start))
    moves = {(len(move), size): move for size, move in options}
    unclear = {(len(m), size) for size, m in options if not m.equal(moves[len(m), size])}
    return {sizes: move for sizes, move in moves.items() if sizes not in unclear}


def _places(
    old: torch.Size, new: torch.Size, moves: dict[tuple[int, int], Tensor]
) -> Places | None:
    if old == new:
        return ()
    axes = []
    for before, after in zip(old, new, strict=True):
        if before != after and (before, after) not in moves:
            return None
        axes.append(torch.arange(before) if before == after else moves[before, after])
    return torch.meshgrid(*axes, indexing="ij")
