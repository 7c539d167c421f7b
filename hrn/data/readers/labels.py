"""Labels as users write them, and the nodes that they stand for."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import compress
from typing import Self

import numpy as np
import pandas as pd

from hrn.data.problems import Problems, some
from hrn.data.readers.columns import level_names, numbered_levels
from hrn.data.readers.names import (
    from_speciesnet,
    is_higher_taxon,
    is_placeholder,
    trim,
    with_binomials,
    with_genera,
    without_placeholders,
)
from hrn.errors import unknown
from hrn.images.photo import valid_unicode
from hrn.limits import LIMITS, enforce
from hrn.taxonomy import (
    ROOT,
    SEPARATOR,
    NodePath,
    Taxonomy,
    is_stand_in,
    name_key,
    positions_by_value,
    stand_in,
)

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
        if speciesnet := from_speciesnet(paths):
            paths, levels = speciesnet[0], levels or speciesnet[1]
        names = level_names(levels) or numbered_levels(max(map(len, paths)))
        return cls(with_binomials(paths, names), codes, names)

    @classmethod
    def from_columns(cls, table: pd.DataFrame, levels: Sequence[str] = ()) -> Self:
        """Read a column per level, or one column of paths, whose levels `levels` may name."""
        if table.shape[1] == 0:
            return cls([()], np.zeros(len(table), np.int64), [])
        codes = table.groupby(list(table.columns), sort=False).ngroup().to_numpy(np.int64)
        rows = table.iloc[np.unique(codes, return_index=True)[1]].to_numpy().tolist()
        if table.shape[1] == 1 and (separator := _separator({cell for (cell,) in rows})):
            labels = cls.from_paths((_split(cell, separator) for (cell,) in rows), levels)
        else:
            labels = cls.from_paths(rows, levels or list(table.columns))
        return replace(labels, codes=labels.codes[codes])

    def take(self, positions: np.ndarray) -> Self:
        """The labels of some rows."""
        used, codes = np.unique(self.codes[positions], return_inverse=True)
        return replace(self, paths=[self.paths[code] for code in used], codes=codes)

    def identified(self, tree: Taxonomy | None, keep: Sequence[str], problems: Problems) -> Self:
        """The labels without their placeholders, but for those in `tree` or in `keep`."""
        paths, levels, kept = self.paths, self.levels, set(map(name_key, keep))
        if tree is None and len(levels) == 1 and max(map(len, paths)) == 1:
            if ranked := with_genera(paths, levels[0]):
                paths, levels = ranked, ["genus", "species"]
            self._warn_of_mixed_ranks(ranked is not None, problems)
        finder = None if tree is None else _Finder(self, tree)

        def is_class(path: NodePath) -> bool:
            return name_key(path[-1]) in kept or bool(finder and finder.find(path))

        paths, lost = without_placeholders(paths, levels, is_class)
        if words := list(dict.fromkeys(f"'{name}'" for names in lost for name in names)):
            message = (
                f"Read as 'not identified', so that the label stops above: {some(words, 20)}. "
                "If one is a real class, name it in --keep-names."
            )
            problems.warn("placeholder", message, self._rows(map(bool, lost)))
        # A rank that is blank in every row is no level.
        used = sorted({at for path in paths for at, name in enumerate(path) if name})
        if tree is None and used and len(used) <= used[-1] < len(levels):
            levels = [levels[at] for at in used]
            paths = [tuple(path[at] for at in used if at < len(path)) for path in paths]
        return replace(self, paths=paths, levels=levels)

    def _warn_of_mixed_ranks(self, has_genera: bool, problems: Problems) -> None:
        """In one column of names, a family or a genus would be a rival of its own species."""
        names = {path[0] for path in self.paths if path}
        firsts = {name.split()[0] for name in names if re.fullmatch(r"[A-Z][a-z]+ [a-z]+", name)}
        coarse = set(filter(is_higher_taxon, names)) if firsts else set()
        if coarse := coarse if has_genera else coarse | (firsts & names):
            message = (
                f"These look like the parents of other classes, and are read as their rivals: "
                f"{some(sorted(coarse))}. If they are parents, give a --taxonomy, which "
                "`hrn tree --lookup` can build."
            )
            rows = self._rows(not coarse.isdisjoint(path) for path in self.paths)
            problems.warn("mixed-ranks", message, rows)

    def _rows(self, picked: Iterable[bool]) -> np.ndarray:
        """The positions of the rows whose entry in `paths` is picked."""
        return np.flatnonzero(np.fromiter(picked, bool)[self.codes])

    def build_tree(self, file: str) -> Taxonomy:
        """The tree that the labels spell out.

        A blank between two names is filled in where the other labels allow one answer. Otherwise
        the lineage skips that rank, and a stand-in keeps the names below it at their own.
        """
        enforce("levels", max(map(len, self.paths)), file)
        # A node keeps its first spelling, which should be the usual one.
        paths = [self.paths[code] for code in np.argsort(-np.bincount(self.codes), kind="stable")]
        enforce("nodes", len(set(paths)), file)
        if any("" in path for path in paths):
            paths = list(_fill_blanks(paths, self.levels))
        tree = Taxonomy(self.levels, paths)
        enforce("nodes", len(tree), file)
        return tree

    def match(self, tree: Taxonomy, problems: Problems) -> np.ndarray:
        """[P] each row's node. A label that is no node, or several, is an error, and `ROOT`."""
        finder = _Finder(self, tree)
        found = [finder.find(path) for path in self.paths]
        return self._settle(found, finder, problems)

    def match_known(self, tree: Taxonomy, problems: Problems) -> tuple[np.ndarray, np.ndarray]:
        """[P] each row's node or its deepest ancestor in `tree`, and [P] which are ancestors."""
        finder = _Finder(self, tree)
        found = [finder.find_ancestor(path) for path in self.paths]
        cut = np.array([not finder.find(path) for path in self.paths])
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
    return [trim(tuple(map(tidy, path))) for path in seen], codes


def _tidy(name: str) -> str:
    """A name in one spelling of its spaces and accents. A mere dash or code fence is a blank."""
    name = valid_unicode(name)  # A folder's name need not be, but a node's is saved as JSON.
    return " ".join(unicodedata.normalize("NFC", name).split()) if name_key(name).strip("`") else ""


def _fill_blanks(paths: list[NodePath], levels: Sequence[str]) -> Iterator[NodePath]:
    """The paths without blanks. Fuller ones come first, and lend their names to the others."""
    key, names = cache(name_key), [*levels, *numbered_levels(LIMITS["levels"])[len(levels) :]]
    lineages: dict[tuple[int, str], set[NodePath]] = defaultdict(set)
    spelled: dict[NodePath, NodePath] = {}

    @cache
    def fill(path: NodePath) -> NodePath:
        if "" not in path:
            return path
        *above, name = path
        fitting = [
            lineage
            for lineage in lineages.get((len(path), key(name)), ())
            if all(key(own) in ("", other) for own, other in zip(path, lineage, strict=True))
        ]
        if len(fitting) == 1:
            return spelled[fitting[0]]
        parent = trim(above)
        nearest = "".join(parent[-1:])
        return (
            *fill(parent),
            *(stand_in(nearest, n) for n in names[len(parent) : len(above)]),
            name,
        )

    # Each round sees only the earlier ones, so the order of the rows makes no difference.
    prefixes = dict.fromkeys(p[: at + 1] for p in paths for at, name in enumerate(p) if name)
    for blanks in sorted({path.count("") for path in prefixes}):
        for path in [fill(path) for path in prefixes if path.count("") == blanks]:
            lineages[len(path), key(path[-1])].add(lineage := tuple(map(key, path)))
            spelled.setdefault(lineage, path)
            yield path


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
        self._key = cache(name_key)
        depth = max(map(len, labels.paths))
        places = {self._key(level): place for place, level in enumerate(tree.levels)}
        columns = [places.get(self._key(level), -1) for level in labels.levels]
        self._columns = columns if len(columns) >= depth and -1 not in columns else []
        """The tree's level for each position in a label, if the labels' levels are the tree's."""
        # Among bare names, one may be at any level. Among paths, a bare name is a short path.
        self._from_top = depth > 1 or bool(self._columns)

    @cached_property
    def _named(self) -> dict[str, list[int]]:
        named = defaultdict(list)
        for node, path in enumerate(self.tree.paths):
            named[self._key(path[-1])].append(node)
        return dict(named)

    @cached_property
    def _respelled(self) -> dict[str, list[int]]:
        """Nodes by their other spelling: `major` for `Parus > Parus major`, and the reverse."""
        named: dict[str, list[int]] = defaultdict(list)
        for node, path in enumerate(self.tree.paths):
            if len(path) > 1:
                prefix, name = f"{self._key(path[-2])} ", self._key(path[-1])
                named[name.removeprefix(prefix) if name.startswith(prefix) else prefix + name] += [
                    node
                ]
        return dict(named)

    @cached_property
    def _joined(self) -> dict[str, list[int]]:
        return {name_key("/".join(path)): [node] for node, path in enumerate(self.tree.paths)}

    def find(self, label: NodePath) -> list[int]:
        """The nodes whose path ends in `label`, where a blank stands for any name."""
        if not (path := label):
            return [ROOT]
        if self._columns:
            names = dict(zip(self._columns, label, strict=False))
            path = trim([names.get(place, "") for place in range(len(self.tree.levels))])
        if self._from_top and (node := self.tree.index(path)) is not None:
            return [node]
        if nodes := self._ending_in(path, self._named):
            return nodes
        if len(path) > 1 and all(path):
            # A slash within a name may have been taken for a separator.
            joined = self._key("/".join(path))
            nodes = self._joined.get(joined) or self._named.get(joined) or self.tree.matches(path)
        if not nodes and (alias := self.tree.aliases.get(self._key(path[-1]))) is not None:
            return [alias]
        return nodes or ([] if is_placeholder(path[-1]) else self._ending_in(path, self._respelled))

    def _ending_in(self, path: NodePath, named: dict[str, list[int]]) -> list[int]:
        nodes = [node for node in named.get(self._key(path[-1]), []) if self._fits(node, path)]
        whole = [node for node in nodes if len(self.tree.paths[node]) == len(path)]
        if not (self._from_top and whole):
            return nodes
        # Of several, a label with blanks means the lineage that skips those ranks.
        skipped = [sum(map(is_stand_in, self.tree.paths[node])) for node in whole]
        return [node for node, count in zip(whole, skipped, strict=True) if count == max(skipped)]

    def _fits(self, node: int, path: NodePath) -> bool:
        """Whether the names above the last agree with the node's ancestors."""
        names = self.tree.paths[node]
        return all(
            not name or (up <= len(names) and self._key(name) == self._key(names[-up]))
            for up, name in enumerate(reversed(path[:-1]), 2)
        )

    def find_ancestor(self, path: NodePath) -> list[int]:
        return self.find(path) or self.find_ancestor(trim(path[:-1]))

    def explain(self, path: NodePath, nodes: list[int], suggest: bool) -> tuple[str, str]:
        """The kind of problem and the message for a label that fits no node, or several."""
        label = SEPARATOR.join(name or "(blank)" for name in path)
        if nodes:
            return "ambiguous-name", (
                f"'{label}' is ambiguous: it may be {self._either(nodes)}. Give the whole path."
            )
        name = next((name for name in path if name and self._key(name) not in self._named), None)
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
