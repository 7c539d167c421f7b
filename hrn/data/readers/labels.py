"""Labels as users write them, and the nodes that they stand for."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import compress
from typing import Self

import numpy as np
import pandas as pd

from hrn.data.problems import Problems, some
from hrn.data.readers.columns import level_names, numbered_levels
from hrn.errors import unknown
from hrn.limits import enforce
from hrn.taxonomy import ROOT, SEPARATOR, NodePath, Taxonomy, name_key, positions_by_value

_MOST_SUGGESTIONS = 50  # Each searches the whole tree.


@dataclass(frozen=True)
class Labels:
    """A label per row. Work is done once per distinct label, however many rows there are."""

    paths: list[NodePath]
    """The distinct labels. A blank inside one is an empty name; blanks at its end are cut."""
    codes: np.ndarray
    """[P] each row's index into `paths`."""
    levels: list[str]
    """A name for each position in a path."""

    @classmethod
    def from_paths(cls, rows: Iterable[Sequence[str]], levels: Sequence[str] = ()) -> Self:
        paths, codes = _distinct(rows)
        return cls(paths, codes, level_names(levels) or numbered_levels(max(map(len, paths))))

    @classmethod
    def from_columns(cls, table: pd.DataFrame, levels: Sequence[str] = ()) -> Self:
        """Read a column per level, or one column of paths, whose levels `levels` may name."""
        if table.shape[1] == 1:
            cells = table.iloc[:, 0].tolist()
            if separator := _separator(set(cells)):
                split = cache(lambda cell: _split(cell, separator))
                return cls.from_paths(map(split, cells), levels)
        paths, codes = _distinct(table.itertuples(index=False, name=None))
        return cls(paths, codes, level_names(levels or list(table.columns)))

    def build_tree(self, file: str) -> Taxonomy:
        """The tree that the labels spell out, as far as their first blanks."""
        enforce("levels", max(map(len, self.paths)), file)
        # A node keeps its first spelling, which should be the usual one.
        paths = [self.paths[code] for code in np.argsort(-np.bincount(self.codes), kind="stable")]
        known = [path[: path.index("")] if "" in path else path for path in paths]
        enforce("nodes", len(set(known)), file)
        tree = Taxonomy(self.levels, known)
        enforce("nodes", len(tree), file)
        return tree

    def match(self, tree: Taxonomy, problems: Problems) -> np.ndarray:
        """[P] each row's node. A label that is no node, or several, is an error, and `ROOT`."""
        finder = _Finder(self, tree)
        found = [finder.find(path) for path in finder.paths]
        return self._settle(found, finder, problems)

    def match_known(self, tree: Taxonomy, problems: Problems) -> tuple[np.ndarray, np.ndarray]:
        """[P] each row's node or its deepest ancestor in `tree`, and [P] which are ancestors."""
        finder = _Finder(self, tree)
        found = [finder.find_ancestor(path) for path in finder.paths]
        cut = np.array([not finder.find(path) for path in finder.paths])
        if cut.any():
            names = [SEPARATOR.join(path) for path in compress(self.paths, cut)]
            problems.warn("unknown-label", f"The model does not know {some(names)}.")
        return self._settle(found, finder, problems), cut[self.codes]

    def _settle(self, found: list[list[int]], finder: "_Finder", problems: Problems) -> np.ndarray:
        failed = np.array([len(nodes) != 1 for nodes in found])
        rows = positions_by_value(self.codes, failed[self.codes])
        for count, (code, positions) in enumerate(rows.items()):
            kind, message = finder.explain(self.paths[code], found[code], count < _MOST_SUGGESTIONS)
            problems.error(kind, message, positions)
        return np.where(failed, ROOT, [nodes[0] if nodes else ROOT for nodes in found])[self.codes]


def _distinct(rows: Iterable[Sequence[str]]) -> tuple[list[NodePath], np.ndarray]:
    seen: dict[NodePath, int] = {}
    codes = np.array([seen.setdefault(tuple(row), len(seen)) for row in rows], dtype=np.int64)
    tidy = cache(_tidy)
    return [_trim(tuple(map(tidy, path))) for path in seen], codes


def _tidy(name: str) -> str:
    """A name in one spelling of its spaces and accents. A mere dash is a blank."""
    # A folder's name need not be valid Unicode, but a node's is saved with the model.
    name = name.encode(errors="backslashreplace").decode()
    return " ".join(unicodedata.normalize("NFC", name).split()) if name_key(name) else ""


def _trim(path: NodePath) -> NodePath:
    while path and not path[-1]:
        path = path[:-1]
    return path


def _split(cell: str, separator: str) -> NodePath:
    """The names in a path. A `>` that closes a bracket, as in `<none>`, is part of a name."""
    name = rf"(?:<[^<>]*[^\s<>]>|[^{separator}])*"
    return tuple(re.findall(rf"({name}){separator}", f"{cell} {separator}"))


def _separator(cells: set[str]) -> str | None:
    """What separates the levels in a column of labels, if anything does."""
    for separator in ">;":
        if any(len(_split(cell, separator)) > 1 for cell in cells):
            return separator
    # The odd slash belongs to a name, such as F/A-18. In a column of paths most labels hold
    # one, or are the start of a label that does.
    slashed = {cell for cell in cells if "/" in cell}
    tops = {cell.split("/")[0].strip() for cell in slashed} & cells
    return "/" if 2 * len(slashed | tops) > len(cells - {""}) else None


class _Finder:
    """Looks labels up in a tree."""

    def __init__(self, labels: Labels, tree: Taxonomy) -> None:
        self.tree = tree
        self.paths = labels.paths
        self._key = cache(name_key)
        depth = max(map(len, labels.paths))
        # Among bare names, one may be at any level. Among paths, a bare name is a short path.
        self._from_top = depth > 1
        places = {self._key(level): place for place, level in enumerate(tree.levels)}
        keys = [self._key(level) for level in labels.levels]
        if len(keys) >= depth and all(key in places for key in keys):
            self._from_top = True
            columns = [places[key] for key in keys]
            self.paths = [self._spread(path, columns) for path in labels.paths]

    def _spread(self, path: NodePath, columns: list[int]) -> NodePath:
        """Move each name to the level that its column is named after."""
        names = dict(zip(columns, path, strict=False))
        return _trim(tuple(names.get(place, "") for place in range(len(self.tree.levels))))

    @cached_property
    def _named(self) -> dict[str, list[int]]:
        named = defaultdict(list)
        for node, path in enumerate(self.tree.paths):
            named[self._key(path[-1])].append(node)
        return dict(named)

    @cached_property
    def _joined(self) -> dict[str, list[int]]:
        return {name_key("/".join(path)): [node] for node, path in enumerate(self.tree.paths)}

    def find(self, path: NodePath) -> list[int]:
        """The nodes whose path ends in `path`, where a blank stands for any name."""
        if not path:
            return [ROOT]
        if self._from_top and (node := self.tree.index(path)) is not None:
            return [node]
        nodes = [
            node for node in self._named.get(self._key(path[-1]), []) if self._fits(node, path)
        ]
        whole = [node for node in nodes if len(self.tree.paths[node]) == len(path)]
        if self._from_top and whole:
            return whole
        if not nodes and len(path) > 1 and all(path):
            # A slash within a name may have been taken for a separator.
            joined = self._key("/".join(path))
            return self._joined.get(joined) or self._named.get(joined, [])
        return nodes

    def _fits(self, node: int, path: NodePath) -> bool:
        names = self.tree.paths[node]
        return all(
            not name or (up <= len(names) and self._key(name) == self._key(names[-up]))
            for up, name in enumerate(reversed(path), 1)
        )

    def find_ancestor(self, path: NodePath) -> list[int]:
        return self.find(path) or self.find_ancestor(_trim(path[:-1]))

    def explain(self, path: NodePath, nodes: list[int], suggest: bool) -> tuple[str, str]:
        """The kind of problem and the message for a label that fits no node, or several."""
        label = SEPARATOR.join(name or "(blank)" for name in path)
        if nodes:
            return "ambiguous-name", (
                f"'{label}' is ambiguous: it may be {self._either(nodes)}. Give the whole path."
            )
        if "" in path:
            return "blank-level", (
                f"'{label}' has a blank level that the tree does not fill in. Fill it in, or "
                "check the names around it."
            )
        name = next((name for name in path if self._key(name) not in self._named), None)
        if name is None:
            places = self._either(self._named[self._key(path[-1])])
            return "unknown-name", (
                f"The taxonomy has no '{label}', but it has {places}. Correct one of the two."
            )
        names = dict.fromkeys(known[-1] for known in self.tree.paths) if suggest else None
        message = unknown("name", name, names) if names else f"Unknown name '{name}'."
        return "unknown-name", f"{message} Correct it, or add it to the taxonomy."

    def _either(self, nodes: list[int]) -> str:
        return " or ".join(f"'{self.tree.full_name(node)}'" for node in nodes[:10])
