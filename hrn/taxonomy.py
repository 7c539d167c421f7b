"""The tree of labels: anytree for people, index arrays for the maths."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np
from anytree import Node

from hrn.errors import HrnError, unknown

NodePath = tuple[str, ...]

ROOT = -1
"""The index above the top level. As a label it says nothing: the photo is unlabelled."""

SEPARATOR = " > "


def name_key(name: str) -> str:
    """What is left of a name without the differences that typing and file systems bring."""
    plain = unicodedata.normalize("NFKC", name).casefold().replace("\u2019", "'")
    return re.sub(r"[\s_/\-]+", " ", plain).strip()


def stand_in(above: str, level: str) -> str:
    """The name of the node that fills a rank which a lineage skips: `Testudines (no order)`."""
    return f"{above} (no {level})".strip()


def is_stand_in(name: str) -> bool:
    return name.endswith(")") and bool(re.search(r"(^| )\(no \S+\)$", name))


def _path_key(path: Sequence[str]) -> NodePath:
    return tuple(map(name_key, path))


class Taxonomy:
    """A forest of any depth, whose branches may end at different levels.

    A node is its whole path. Nodes are numbered level by level and by name within a level, so
    parents come first and the order of a file's rows does not matter. Levels count from 0.
    N is the number of nodes, L of levels and C of leaves.
    """

    def __init__(self, levels: Sequence[str], paths: Iterable[Sequence[str]]) -> None:
        """Build the tree that holds `paths` and all their ancestors.

        Spellings with one `name_key` are one node, which keeps the first spelling. Levels that
        no path reaches are dropped.
        """
        spelled: dict[NodePath, NodePath] = {(): ()}
        for path in paths:
            key = _path_key(path)
            for depth in range(1, len(path) + 1):
                if key[:depth] not in spelled:
                    spelled[key[:depth]] = (*spelled[key[: depth - 1]], path[depth - 1])
        keys = sorted(spelled, key=lambda key: (len(key), key))[1:]
        if not keys:
            raise HrnError("The taxonomy is empty: no row or folder names a label.")
        depth = len(keys[-1])
        if depth > len(levels):
            raise HrnError(
                f"'{SEPARATOR.join(spelled[keys[-1]])}' has {depth} levels, but only "
                f"{len(levels)} are named ({', '.join(levels)}). Name them all with --levels."
            )
        self.levels = tuple(levels[:depth])
        self.paths = tuple(spelled[key] for key in keys)
        self._nodes = {key: node for node, key in enumerate(keys)}
        self.parent = np.array([self._nodes.get(key[:-1], ROOT) for key in keys], dtype=np.int64)
        self.level = np.array([len(key) - 1 for key in keys], dtype=np.int64)
        self.aliases: dict[str, int] = {}
        """Nodes by the `name_key` of other names that a checklist gives them. Never saved."""

    def __len__(self) -> int:
        return len(self.paths)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Taxonomy) and self.to_dict() == other.to_dict()

    def __repr__(self) -> str:
        sizes = zip(self.levels, self.sizes, strict=True)
        return f"Taxonomy({', '.join(f'{level}: {size}' for level, size in sizes)})"

    @cached_property
    def sizes(self) -> list[int]:
        """The number of nodes at each level."""
        return np.bincount(self.level).tolist()

    @cached_property
    def slices(self) -> list[slice]:
        """The node indices of each level."""
        ends = np.cumsum(self.sizes).tolist()
        return [slice(end - size, end) for end, size in zip(ends, self.sizes, strict=True)]

    @cached_property
    def is_leaf(self) -> np.ndarray:
        """[N] bool."""
        return ~np.isin(np.arange(len(self)), self.parent)

    @cached_property
    def leaves(self) -> np.ndarray:
        """[C] the nodes without children, at whatever level."""
        return np.flatnonzero(self.is_leaf)

    @cached_property
    def ancestors(self) -> np.ndarray:
        """[N + 1, L] each node's path as node indices, itself included, then `ROOT` below it.

        The last row is all `ROOT`, so labels index this array whether or not some are `ROOT`.
        """
        table = np.full((len(self) + 1, len(self.levels)), ROOT, dtype=np.int64)
        for level, nodes in enumerate(self.slices):
            table[nodes] = table[self.parent[nodes]]
            table[nodes, level] = np.arange(nodes.start, nodes.stop)
        return table

    @cached_property
    def leaf_counts(self) -> np.ndarray:
        """[N + 1] how many leaves each node is or has under it; the last entry is `ROOT`'s."""
        above = self.ancestors[self.leaves]
        return np.append(np.bincount(above[above != ROOT], minlength=len(self)), len(self.leaves))

    def depth(self, nodes: np.ndarray) -> np.ndarray:
        """The number of levels that each of `nodes` reaches; 0 for `ROOT`."""
        return np.append(self.level + 1, 0)[nodes]

    def at_leaf(self, nodes: np.ndarray) -> np.ndarray:
        """Which of `nodes` are leaves. `ROOT` is not."""
        return np.append(self.is_leaf, False)[nodes]

    def contains(self, outer: np.ndarray, inner: np.ndarray) -> np.ndarray:
        """Whether each `inner` node is `outer` or lies under it. The arrays broadcast."""
        return (outer == ROOT) | (self.ancestors[inner, self.depth(outer) - 1] == outer)

    def name(self, node: int) -> str:
        """The last part of a node's path; empty for `ROOT`."""
        return "" if node == ROOT else self.paths[node][-1]

    def full_name(self, node: int) -> str:
        """A node's identity, as in `Order > Family > Species`; empty for `ROOT`."""
        return "" if node == ROOT else SEPARATOR.join(self.paths[node])

    def index(self, path: Sequence[str]) -> int | None:
        """The node with this whole path, however spelled."""
        return self._nodes.get(_path_key(path)) if path else ROOT

    def matches(self, tail: Sequence[str]) -> list[int]:
        """The nodes whose path ends in `tail`, which may leave out the stand-ins."""
        key = _path_key(tail)

        def fits(path: NodePath) -> bool:
            named = [name for name in path[:-1] if not is_stand_in(name)] + [path[-1]]
            return key in (_path_key(path[-len(key) :]), _path_key(named[-len(key) :]))

        return [node for node in self._by_name.get(key[-1], []) if fits(self.paths[node])]

    def find(self, text: str) -> int:
        """The one node that a name, a path or the end of a path stands for."""
        parts = [part.strip() for part in text.split(SEPARATOR.strip())]
        if len(parts) > 1 and (node := self.index(parts)) is not None:
            return node
        nodes = self.matches(parts)
        if not nodes:
            raise unknown("node", text, dict.fromkeys(path[-1] for path in self.paths))
        if len(nodes) > 1:
            options = " or ".join(f"'{self.full_name(node)}'" for node in nodes)
            raise HrnError(f"'{text}' is ambiguous: it may be {options}. Give the whole path.")
        return nodes[0]

    @cached_property
    def _by_name(self) -> dict[str, list[int]]:
        named = defaultdict(list)
        for key, node in self._nodes.items():
            named[key[-1]].append(node)
        return named

    def to_anytree(self) -> Node:
        """The forest under one nameless root. Each node carries its `index`."""
        nodes = {ROOT: Node("", index=ROOT)}
        for node, parent in enumerate(self.parent.tolist()):
            nodes[node] = Node(self.name(node), parent=nodes[parent], index=node)
        return nodes[ROOT]

    def to_dict(self) -> dict[str, list]:
        """The constructor's arguments as JSON, with every node's path in index order."""
        return {"levels": list(self.levels), "paths": [list(path) for path in self.paths]}


def positions_by_value(values: np.ndarray, among: np.ndarray) -> dict[int, np.ndarray]:
    """Where each integer stands in `values`, for the positions that the mask `among` picks."""
    positions = np.flatnonzero(among)
    positions = positions[np.argsort(values[positions], kind="stable")]
    distinct, starts = np.unique(values[positions], return_index=True)
    return dict(zip(distinct.tolist(), np.split(positions, starts)[1:], strict=True))


def coarse_groups(tree: Taxonomy, labels: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The positions of each coarse label in `labels`, and those of the leaf labels under it.

    A coarse label with no leaf label under it is left out.
    """
    at_leaf = tree.at_leaf(labels)
    under = {ROOT: np.flatnonzero(at_leaf)} if at_leaf.any() else {}
    for ancestors in tree.ancestors[labels].T[:-1]:
        under |= positions_by_value(ancestors, at_leaf & (ancestors != ROOT))
    for label, positions in positions_by_value(labels, ~at_leaf).items():
        if label in under:
            yield positions, under[label]
