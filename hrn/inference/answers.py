"""The table that `predict` writes: from probabilities over the nodes to a row each."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from hrn.data.collection import BOX_COLUMNS
from hrn.data.samples import Sample
from hrn.inference.decisions import Thresholds, answers
from hrn.metrics.paths import Paths, best_paths
from hrn.taxonomy import ROOT, Taxonomy

_DECIMALS = 6


class Ranking(NamedTuple):
    """What a model makes of P photos or observations, before any threshold."""

    nodes: np.ndarray
    """[P, L + 1] the likeliest path, and then the runner-up. `ROOT` where there is none."""
    scores: np.ndarray
    """[P, L + 1] their probabilities."""
    errors: np.ndarray
    """[P] why a photo could not be read; else empty."""

    @classmethod
    def of(
        cls,
        tree: Taxonomy,
        probabilities: np.ndarray,
        errors: Sequence[str],
        allowed: np.ndarray | None = None,
    ) -> "Ranking":
        """From `probabilities` [P, N], with rows of NaN for what could not be read.

        A path stops above the first node that the mask `allowed` [N] leaves out. Nothing is
        renormalised: that would hand an unlisted species' photos to its listed neighbour.
        """
        allowed = np.ones(len(tree), bool) if allowed is None else allowed
        known, probabilities = ~np.isnan(probabilities[:, :1]), np.nan_to_num(probabilities)
        path = best_paths(tree, probabilities)
        rivals = np.where(allowed[tree.leaves], probabilities[:, tree.leaves], -1)
        rivals[tree.leaves == path.leaves[:, None]] = -1
        runner_up = np.where(rivals.max(axis=1) < 0, ROOT, tree.leaves[rivals.argmax(axis=1)])
        nodes = np.column_stack([path.nodes, runner_up])
        nodes = np.where(known & allowed[nodes], nodes, ROOT)
        scores = np.where(nodes == ROOT, 0, np.take_along_axis(probabilities, nodes, axis=1))
        return cls(nodes, scores, np.array(errors, str))

    def table(self, tree: Taxonomy, names: list[str], thresholds: Thresholds) -> pd.DataFrame:
        """`answer_table`, with the errors and the runner-up."""
        paths, other = Paths(self.nodes[:, :-1], self.scores[:, :-1]), self.nodes[:, -1]
        return pd.DataFrame(
            _answer_columns(tree, names, paths, thresholds)
            | {
                "error": self.errors.tolist(),
                "runner_up": list(map(tree.name, other)),
                "runner_up_p": _shown(other, self.scores[:, -1]),
            }
        )


def answer_table(
    tree: Taxonomy, images: list[str], paths: Paths, thresholds: Thresholds
) -> pd.DataFrame:
    """Where there is no node, names are empty and probabilities are NaN."""
    return pd.DataFrame(_answer_columns(tree, images, paths, thresholds))


def _answer_columns(
    tree: Taxonomy, images: list[str], paths: Paths, thresholds: Thresholds
) -> dict[str, Any]:
    given = answers(paths, thresholds)
    depth, scores = tree.depth(given), _shown(paths.nodes, paths.scores)
    columns = {
        "image": images,
        "label": [tree.name(node) for node in given],
        "level": [("", *tree.levels)[reach] for reach in depth],
        "confidence": np.where(given == ROOT, np.nan, scores[np.arange(len(given)), depth - 1]),
    }
    for level, name in enumerate(tree.levels):
        columns[name] = [tree.name(node) for node in paths.nodes[:, level]]
        columns[f"{name}_p"] = scores[:, level]
    return columns | {"error": [""] * len(images)}


def _shown(nodes: np.ndarray, scores: np.ndarray) -> np.ndarray:
    return np.where(nodes == ROOT, np.nan, scores.astype(float).round(_DECIMALS))


def with_samples(table: pd.DataFrame, samples: Sequence[Sample], boxed: bool) -> pd.DataFrame:
    """`table`, followed by its samples' boxes and their own columns.

    The boxes are left out if there is none, unless the input is `boxed` by a detector.
    """
    own = pd.DataFrame([sample.columns for sample in samples])
    boxes = [sample.photo.box for sample in samples]
    if boxed or any(boxes) or set(BOX_COLUMNS) <= set(own):
        sides = pd.DataFrame([box or [np.nan] * 4 for box in boxes], columns=BOX_COLUMNS)
        table = pd.concat([table, sides], axis=1)
    if boxed:
        table = table.assign(box_category=[sample.detected for sample in samples])
    return with_own_columns(table, own, same=["image", *BOX_COLUMNS])


def with_own_columns(table: pd.DataFrame, own: pd.DataFrame, same: Sequence[str]) -> pd.DataFrame:
    """Append the user's columns. One whose name is taken gains the prefix `input_`.

    Those named in `same` hold what `table` has under that name, and are not repeated.
    """
    own = own.drop(columns=[name for name in same if name in own and name in table])
    names = []
    for name in own:
        if name in table:
            while name in table or name in own or name in names:
                name = f"input_{name}"
        names.append(name)
    return pd.concat([table, own.set_axis(names, axis=1)], axis=1) if names else table


def records(table: pd.DataFrame) -> list[dict[str, Any]]:
    """The rows as JSON takes them, with None for what is missing."""
    cells = table.to_numpy(object, copy=True)
    cells[pd.isna(cells)] = None
    return [dict(zip(table.columns, row, strict=True)) for row in cells.tolist()]
