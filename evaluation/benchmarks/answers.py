"""The default's accuracy, calibration and depth of answers, at each relabel ratio."""

from dataclasses import replace
from itertools import product

import numpy as np

from hrn.inference.assessment import assess
from hrn.taxonomy import ROOT

from .common import arguments, photos, show, trained

FIGURES = ("leaf_accuracy", "full_path_accuracy", "calibration_error")


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--relabel", type=float, nargs="+", default=[0, 0.9])
    parser.add_argument("--names-alone", action="store_true", help="hide every training label")
    asked, rows = parser.parse_args(), []
    ratios = [0] if asked.names_alone else asked.relabel
    for data, ratio, seed in product(asked.data, ratios, range(asked.seeds)):
        collection = photos(data, seed, asked.validate)
        if asked.names_alone:
            nodes = np.where(collection.table["split"] == "test", collection.nodes, ROOT)
            collection = replace(collection, table=collection.table.assign(node=nodes))
        model = trained(collection, relabel=ratio, seed=seed, **asked.encoder).model
        metrics = assess(model, collection.split("test")).metrics
        figures = {name: metrics[name] for name in FIGURES} | {
            f"{row['accuracy']}: {name}": row[name]
            for row in metrics["answers"]
            for name in ("right", "leaf_share", "no_answer")
        }
        percent = {name: 100 * np.float64(value) for name, value in figures.items()}
        rows.append({"data": collection.name, "r": ratio} | percent)
        show([{"chosen": f"{model.config.recipe}, {model.encoder}"} | rows[-1]], ["chosen", "data"])
    show(rows, by=["data", "r"])


if __name__ == "__main__":
    main()
