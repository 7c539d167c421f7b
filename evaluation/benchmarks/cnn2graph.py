"""The CNN2Graph heads beside the flat one, with every leaf and with ten siblings."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np

from hrn.config import SMALL_VIT
from hrn.data.collection import Collection
from hrn.inference.assessment import assess

from .common import arguments, frozen_model, photos, show
from .scenarios import without_leaves

_METHODS = ("flat", "cnn2transformer", "cnn2gnn")


def ten_leaves(collection: Collection) -> Collection:
    """The photos of ten leaves of the largest parents. Ten at random would be too easy."""
    tree = collection.tree
    parents = tree.parent[tree.leaves]
    siblings = (parents[:, None] == parents).sum(axis=1)
    kept, gone = np.split(tree.leaves[np.argsort(-siblings, kind="stable")], [10])
    return without_leaves(collection.select(np.isin(collection.nodes, kept)), gone)


def measure(whole: Collection, seed: int) -> Iterator[dict[str, Any]]:
    for collection, method in product((whole, ten_leaves(whole)), _METHODS):
        model = frozen_model(collection, backbone=SMALL_VIT, method=method, seed=seed)
        metrics = assess(model, collection.split("test")).metrics
        yield {
            "data": collection.name,
            "leaves": len(collection.tree.leaves),
            "method": method,
            "leaf OA": 100 * metrics["levels"][-1]["oa"],
        }


def main() -> None:
    asked = arguments(__doc__, any_encoder=False).parse_args()
    cases = product(asked.data, range(asked.seeds))
    rows = (
        row for data, seed in cases for row in measure(photos(data, seed, asked.validate), seed)
    )
    show(rows, by=["data", "leaves", "method"])


if __name__ == "__main__":
    main()
