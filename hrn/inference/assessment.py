"""Scoring a model on labelled photos, the same way after training and in `evaluate`."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from hrn.data.collection import Collection
from hrn.encoders.embedding import embed
from hrn.inference.answers import answer_table
from hrn.inference.decisions import DEFAULT_ACCURACY, answers, thresholds_for
from hrn.metrics.paths import Paths, best_paths, best_per_level
from hrn.metrics.scores import answer_metrics, compute_metrics
from hrn.models.model import Model

REPORTED_ACCURACIES = (0.9, 0.95, 0.99)


class Assessment(NamedTuple):
    metrics: dict[str, Any]
    """The content of `metrics.json`."""
    predictions: pd.DataFrame
    """`predict`'s table, with each photo's `truth`."""
    paths: Paths
    """The predicted paths, with probabilities under every recipe."""
    answers: np.ndarray
    """[P] the nodes that `predict` gives at the default accuracy."""


def assess(model: Model, test: Collection) -> Assessment:
    """The paper recipe is scored as the paper does: on raw scores, each level on its own."""
    tree, truth, raw = model.tree, test.nodes, model.config.recipe == "paper"
    features = embed(model.encoder, test.photos)
    paths = scored = Paths.joined(best_paths(tree, block) for block in model.blocks(features))
    if raw:
        scored = Paths.joined(best_per_level(tree, block) for block in model.blocks(features, raw))
    held_out = model.calibration.held_out()
    thresholds = {wish: thresholds_for(held_out, wish) for wish in REPORTED_ACCURACIES}
    metrics = compute_metrics(tree, truth, scored, lambda: model.blocks(features, raw)) | {
        "answers": [
            {"accuracy": wish, **answer_metrics(tree, truth, answers(paths, threshold))}
            for wish, threshold in thresholds.items()
        ],
        "scored_on": "raw scores" if raw else "probabilities",
        "data": test.name,
        "photos": len(test),
    }
    table = answer_table(tree, list(test.table["image"]), paths, thresholds[DEFAULT_ACCURACY])
    if raw:  # each level's columns hold what its OA counts
        picks = answer_table(tree, list(table["image"]), scored, thresholds[DEFAULT_ACCURACY])
        table.iloc[:, 4:] = picks.iloc[:, 4:]
    table.insert(table.shape[1], "truth", list(map(tree.full_name, truth)), allow_duplicates=True)
    return Assessment(metrics, table, paths, answers(paths, thresholds[DEFAULT_ACCURACY]))
