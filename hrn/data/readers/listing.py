"""What a table, a folder or a benchmark says about its photos, before anything is checked."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from hrn.data.problems import Problems
from hrn.data.readers.labels import Labels
from hrn.taxonomy import ROOT, Taxonomy

SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}


@dataclass(frozen=True, eq=False)
class Listing:
    """Every array has an entry per row of `table`."""

    name: str
    table: pd.DataFrame
    """The input as read, every column as text."""
    images: np.ndarray
    """The photos as the user named them."""
    sources: np.ndarray
    """What `Photo` opens; None where a row names no photo."""
    labels: Labels
    problems: Problems
    splits: np.ndarray | None = None
    """`train`, `val` or `test`, if the input names a split."""
    groups: np.ndarray | None = None
    """The name of each row's group, or an empty one, if the input has groups."""
    checked: Labels | None = None
    """Proposals that a person has adopted. They replace their rows' labels; the rest are blank."""

    def nodes_in(self, tree: Taxonomy) -> np.ndarray:
        """[P] each row's node. A label that is no node, or several, is an error, and `ROOT`."""
        nodes = self.labels.match(tree, self.problems)
        if self.checked is None:
            return nodes
        adopted = self.checked.match(tree, self.problems)
        return np.where(adopted == ROOT, nodes, adopted)

    def known_nodes_in(self, tree: Taxonomy) -> tuple[np.ndarray, np.ndarray]:
        """[P] each row's node or its deepest ancestor in `tree`, and [P] which are ancestors."""
        nodes, unknown = self.labels.match_known(tree, self.problems)
        if self.checked is None:
            return nodes, unknown
        adopted, cut = self.checked.match_known(tree, self.problems)
        return np.where(adopted == ROOT, nodes, adopted), np.where(adopted == ROOT, unknown, cut)


def label_table(images: np.ndarray, labels: Labels, splits: np.ndarray | None) -> pd.DataFrame:
    """The table that says the same as a folder or a benchmark's lists."""
    width = len(labels.levels)
    names = np.array([(*path, *[""] * width)[:width] for path in labels.paths], dtype=object)
    columns = {"image": images, **dict(zip(labels.levels, names[labels.codes].T, strict=True))}
    return pd.DataFrame(columns if splits is None else {**columns, "split": splits}, dtype=object)
