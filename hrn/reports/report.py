"""`report.html`: one offline page about a run."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from hrn.config import Config
from hrn.data.collection import Collection
from hrn.metrics.paths import Paths
from hrn.metrics.scores import leaf_outcomes
from hrn.reports import plots
from hrn.reports.pages import write_page

Pictures = list[tuple[str, Image.Image]]
"""Each with its caption."""

_PAIRS = 6
_THUMBNAIL = 240


def write_report(
    path: Path,
    config: Config,
    collection: Collection,
    history: list[dict[str, float]],
    metrics: dict[str, Any],
    paths: Paths,
    sections: dict[str, Pictures],
) -> None:
    """`paths` are predicted for the test split. `sections` are further pictures, by heading."""
    tree, train, test = collection.tree, collection.split("train"), collection.split("test")
    write_page(
        path,
        "report.html",
        config=config.to_dict(),
        metrics=metrics,
        training_photos=len(train),
        leaf_labels=tree.at_leaf(train.nodes).sum(),
        sureness=_sureness(test, paths, metrics) if len(test) else [],
        curves=[
            (
                "The mean loss. A head that starts at the prototypes has little left to lose.",
                plots.training_curve(history, "loss"),
            ),
            (
                "How often the likeliest node fits the label, on augmented training batches.",
                plots.training_curve(history, "accuracy"),
            ),
        ],
        confusions=_confusions(train, test, paths),
        sections=sections,
    )


def thumbnails(collection: Collection, rows: np.ndarray) -> Pictures:
    picked = collection.select(rows)
    pictures = (photo.open(_THUMBNAIL) for photo in picked.photos)
    small = (ImageOps.contain(picture, (_THUMBNAIL, _THUMBNAIL)) for picture in pictures)
    return list(zip(picked.table["image"], small, strict=True))


def _sureness(test: Collection, paths: Paths, metrics: dict[str, Any]) -> Pictures:
    return [
        (
            "Accuracy against depth: a higher threshold gives safer, coarser answers.",
            plots.accuracy_against_depth(test.tree, test.nodes, paths, metrics["answers"]),
        ),
        (
            "Reliability: a dot on the diagonal is calibrated. Its area is its share of photos.",
            plots.reliability_plot(*leaf_outcomes(test.tree, test.nodes, paths)),
        ),
    ]


def _confusions(train: Collection, test: Collection, paths: Paths) -> list[dict[str, Any]]:
    tree, truth, leaves = test.tree, test.nodes, paths.leaves
    wrong = tree.at_leaf(truth) & (leaves != truth)
    pairs = Counter(zip(truth[wrong].tolist(), leaves[wrong].tolist(), strict=True))
    return [
        {
            "truth": tree.name(true),
            "predicted": tree.name(predicted),
            "count": count,
            "total": (truth == true).sum(),
            "mistaken": thumbnails(
                test, np.flatnonzero((truth == true) & (leaves == predicted))[:4]
            ),
            "examples": thumbnails(train, np.flatnonzero(train.nodes == predicted)[:2]),
        }
        for (true, predicted), count in pairs.most_common(_PAIRS)
    ]
