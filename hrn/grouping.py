"""Sorting photos by their labels, in time that does not grow with the number of labels."""

from collections.abc import Iterator

import numpy as np

from hrn.taxonomy import ROOT, Taxonomy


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
