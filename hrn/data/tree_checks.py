"""Signs that a tree is not the one its author meant."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from hrn.data.problems import Problems, some
from hrn.taxonomy import ROOT, Taxonomy, is_stand_in, name_key, positions_by_value

FEW_PHOTOS = 5


def check_names(tree: Taxonomy, nodes: np.ndarray, problems: Problems) -> None:
    """Warn of names that may be slips. Each warning points to the rows of the rarer name."""
    keys = [name_key(path[-1]) for path in tree.paths]
    counts = photos_under(tree, nodes)
    findings = [
        *_shared_names(tree, keys),
        *_near_spellings(tree, keys),
    ]
    suspects = [min(involved, key=counts.__getitem__) for _, _, involved in findings]
    rows: dict[int, np.ndarray] = {}
    for level in set(tree.level[suspects]):
        above = tree.ancestors[nodes, level]
        rows |= positions_by_value(above, np.isin(above, suspects))
    for (kind, message, involved), suspect in zip(findings, suspects, strict=True):
        if counts[involved].any():
            problems.warn(kind, message, rows.get(suspect, ()))
    if skipped := [
        f"'{name}'" for name in map(tree.name, np.flatnonzero(counts).tolist()) if is_stand_in(name)
    ]:
        message = f"Some lineages skip a rank, and a stand-in takes its place: {some(skipped)}."
        problems.warn("skipped-rank", message)


def photos_under(tree: Taxonomy, nodes: np.ndarray) -> np.ndarray:
    """[N] how many of the labels `nodes` are each node, or lie under it."""
    counts = np.bincount(nodes[nodes != ROOT], minlength=len(tree))
    for level in reversed(tree.slices[1:]):
        np.add.at(counts, tree.parent[level], counts[level].copy())
    return counts


def _shared_names(tree: Taxonomy, keys: list[str]) -> Iterator[tuple[str, str, list[int]]]:
    named = defaultdict(list)
    for node, (key, parent) in enumerate(zip(keys, tree.parent, strict=True)):
        # The A380 is a family with one model, the A380.
        if (parent == ROOT or keys[parent] != key) and not is_stand_in(key):
            named[key].append(node)
    for nodes in named.values():
        if len(nodes) > 1:
            places = some([f"'{tree.full_name(node)}'" for node in nodes])
            message = (
                f"'{tree.name(nodes[0])}' has {len(nodes)} parents, so these are different "
                f"nodes: {places}. If they are one, give it one parent."
            )
            yield "two-parents", message, nodes


def _near_spellings(tree: Taxonomy, keys: list[str]) -> Iterator[tuple[str, str, list[int]]]:
    """Siblings a slip apart. Two such names are equal once each loses at most a letter."""
    first: dict[tuple[int, int], int] = {}
    for node, (key, parent) in enumerate(zip(keys, tree.parent.tolist(), strict=True)):
        if is_stand_in(key):
            continue
        # The last letter of `shapeA` is a word of its own.
        forms = _slips(name_key(re.sub(r"(?<=[a-z])(?=[A-Z](?![a-z]))", " ", tree.name(node))))
        twins = {first.setdefault((parent, hash(form)), node) for form in forms} - {node}
        for twin in sorted(twins):
            message = (
                f"'{tree.name(twin)}' and '{tree.name(node)}' are spelled nearly alike, and are "
                "different nodes. If they are one, spell them the same."
            )
            yield "near-spelling", message, [twin, node]


def _slips(key: str) -> Iterator[str]:
    """A name's bare letters and digits, whole and with each letter of a long word left out.

    Short words and numbers are spared: they are how 737-200 differs from 737-300.
    """
    words = re.findall(r"\w+", re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", key)))
    whole, start = "".join(words), 0
    yield whole or key
    for word in words:
        if len(word) >= 4 and word.isalpha():
            yield from (whole[:at] + whole[at + 1 :] for at in range(start, start + len(word)))
        start += len(word)


def check_counts(tree: Taxonomy, nodes: np.ndarray, train: np.ndarray, problems: Problems) -> None:
    """Warn of leaves that the photos picked by `train` are too few to teach."""
    counts = photos_under(tree, nodes[train])
    scarce = tree.is_leaf & (counts < FEW_PHOTOS)
    rows = positions_by_value(nodes, np.append(scarce, False)[nodes])
    for leaf, positions in rows.items():
        message = (
            f"'{tree.full_name(leaf)}' has too few training photos ({counts[leaf]}). Give it "
            f"{FEW_PHOTOS} or more."
        )
        problems.warn("few-photos", message, positions)
    if unseen := [tree.name(leaf) for leaf in np.flatnonzero(scarce).tolist() if leaf not in rows]:
        problems.warn("no-photos", f"No photo shows these leaves of the taxonomy: {some(unseen)}.")
