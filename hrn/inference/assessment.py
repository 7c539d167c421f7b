"""Scoring a model on labelled photos, the same way after training and in `evaluate`."""

from typing import Any, NamedTuple

import pandas as pd

from hrn.data.collection import Collection
from hrn.inference.answers import answer_table, held_out_paths
from hrn.inference.decisions import DEFAULT_ACCURACY, answers
from hrn.inference.embedding import embed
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


def assess(model: Model, test: Collection) -> Assessment:
    """The paper recipe is scored as the paper does: on raw scores, each level on its own."""
    tree, truth, raw = model.tree, test.nodes, model.config.spatial
    features = embed(model.network, test.photos, cached=not model.config.tunes_backbone)
    paths = scored = Paths.joined(best_paths(tree, block) for block in model.blocks(features))
    if raw:
        scored = Paths.joined(best_per_level(tree, block) for block in model.blocks(features, raw))
    thresholds = {wish: held_out_paths(model).thresholds(wish) for wish in REPORTED_ACCURACIES}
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
    table.insert(table.shape[1], "truth", list(map(tree.full_name, truth)), allow_duplicates=True)
    return Assessment(metrics, table, paths)
