"""Accuracy, calibration and the depth of answers, at each relabel ratio."""

from itertools import product

from hrn.inference.assessment import assess

from .common import arguments, frozen_model, photos, show


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--relabel", type=float, nargs="+", default=[0, 0.3, 0.5, 0.7, 0.9])
    asked = parser.parse_args()
    accuracy, answers = [], []
    for data, ratio, seed in product(asked.data, asked.relabel, range(asked.seeds)):
        collection = photos(data, seed, asked.validate)
        model = frozen_model(collection, relabel=ratio, seed=seed)
        metrics = assess(model, collection.split("test")).metrics
        cell = {"data": collection.name, "r": ratio}
        figures = {"leaf OA": "leaf_accuracy", "calibration error": "calibration_error"}
        accuracy.append(cell | {title: 100 * metrics[name] for title, name in figures.items()})
        answers.append(
            cell
            | {
                f"{row['accuracy']}: {name.replace('_', ' ')}": 100 * row[name]
                for row in metrics["answers"]
                for name in ("right", "leaf_share", "no_answer")
            }
        )
    show(accuracy, by=["data", "r"])
    show(answers, by=["data", "r"])


if __name__ == "__main__":
    main()
