"""What a model answers for photos of things that it has not learned."""

from itertools import product

import numpy as np

from hrn.data.collection import Collection
from hrn.encoders.embedding import embed
from hrn.inference.decisions import DEFAULT_ACCURACY, answers, thresholds_for
from hrn.metrics.paths import Paths, best_paths
from hrn.models.model import Model

from .common import arguments, frozen_model, photos, show
from .scenarios import quarter_of_leaves, without_leaves


def leaf_share(model: Model, collection: Collection) -> float:
    """The percentage of the photos that get a leaf at the default accuracy."""
    features = embed(model.encoder, collection.photos)
    paths = Paths.joined(best_paths(model.tree, block) for block in model.blocks(features))
    given = answers(paths, thresholds_for(model.calibration.held_out(), DEFAULT_ACCURACY))
    return 100 * model.tree.at_leaf(given).mean()


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--foreign", required=True, help="photos of something else altogether")
    parser.add_argument("--relabel", type=float, nargs="+", default=[0, 0.5, 0.9])
    asked, rows = parser.parse_args(), []
    for data, ratio, seed in product(asked.data, asked.relabel, range(asked.seeds)):
        full = photos(data, seed, asked.validate)
        gone = quarter_of_leaves(full.tree, seed)
        left_out = np.isin(full.nodes, gone)
        known = without_leaves(full, gone).select(~left_out)
        model = frozen_model(known, relabel=ratio, seed=seed)
        groups = {
            "known leaves": known,
            "leaves left out": full.select(left_out),
            "foreign": photos(asked.foreign, seed, asked.validate),
        }
        shares = {name: leaf_share(model, group.split("test")) for name, group in groups.items()}
        rows.append({"data": full.name, "r": ratio} | shares)
    show(rows, by=["data", "r"])


if __name__ == "__main__":
    main()
