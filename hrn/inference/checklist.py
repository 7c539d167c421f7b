"""`--only`: the nodes that a region's list of names allows as answers."""

import os
import re
from collections.abc import Iterable

import numpy as np

from hrn.data.exports.export import FRAME_TYPES
from hrn.data.problems import some
from hrn.data.readers.taxonomies import read_names
from hrn.data.sheets.reading import read_sheet
from hrn.errors import HrnError
from hrn.files import user_path
from hrn.progress import log
from hrn.taxonomy import ROOT, SEPARATOR, Taxonomy, name_key

type Names = str | os.PathLike[str] | Iterable[str]
"""A file with a name on each line, a table with a column of them, or the names themselves."""


def allowed_nodes(tree: Taxonomy, only: Names) -> np.ndarray:
    """[N] bool: the listed nodes and their ancestors, and all under one with nothing listed below.

    Blank frames, people and vehicles occur everywhere, and need not be listed.
    """
    source, lists = _read(tree, only)

    def reach(found: dict[str, list[int]]) -> tuple[int, int]:
        nodes = list({node for nodes in found.values() for node in nodes})
        return tree.is_leaf[nodes].sum(), len(nodes)

    found = max(({n: _matches(tree, n) for n in names if n} for names in lists), key=reach)
    if not (listed := [node for nodes in found.values() for node in nodes]):
        raise HrnError(
            f"{source} names nothing that the model knows, such as '{tree.name(tree.leaves[-1])}'. "
            "Write the model's names, one on each line; `hrn tree RUN` shows them."
        )
    anywhere = [node for node, path in enumerate(tree.paths) if name_key(path[-1]) in FRAME_TYPES]
    whole = np.setdiff1d(listed + anywhere, tree.parent[_lineages(tree, listed)])
    allowed = np.isin(tree.ancestors[:-1], whole).any(axis=1)
    allowed[_lineages(tree, listed + anywhere)] = True

    unknown = [name for name, nodes in found.items() if not nodes]
    # A listed species that the model lacks shows that its genus is there, but not its relatives.
    firsts = [node for name in unknown for node in tree.matches([name_key(name).partition(" ")[0]])]
    genera = [node for node in firsts if "genus" in tree.levels[tree.level[node]]]
    allowed[_lineages(tree, genera)] = True
    log.info(f"{source} allows {allowed[tree.leaves].sum():,} of {len(tree.leaves):,} leaves.")
    if unknown:
        log.warning(f"The model does not know {len(unknown):,} of its names: {some(unknown)}.")
    return allowed


def _read(tree: Taxonomy, only: Names) -> tuple[str, list[list[str]]]:
    """What messages call the list, and each column that may hold its names."""
    if not isinstance(only, str | os.PathLike):
        return "--only", [[str(name).strip() for name in only]]
    if (names := read_names(path := user_path(only))) is not None:
        return str(path), [names]
    table = read_sheet(path)
    columns = [[str(header), *cells] for header, cells in table.items()]
    # A spreadsheet may have no header, and then its first row holds a name too.
    return str(path), [column[0 if _matches(tree, column[0]) else 1 :] for column in columns]


def _matches(tree: Taxonomy, name: str) -> list[int]:
    """The nodes with this name or path. A binomial may go on with an author or a subspecies."""
    nodes = tree.matches([part.strip() for part in name.split(SEPARATOR.strip())])
    if not nodes and (binomial := re.match(r"[A-Z][a-z]+[ _][a-z-]{2,}(?=[ _,])", name)):
        return [node for node in tree.matches([binomial[0]]) if tree.is_leaf[node]]
    return nodes


def _lineages(tree: Taxonomy, nodes: list[int]) -> np.ndarray:
    """`nodes` and their ancestors."""
    return np.setdiff1d(tree.ancestors[nodes], [ROOT])
