"""What `--per observation` gains from three photos, and what it claims for three near copies."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import batched

import numpy as np
from PIL import ImageEnhance

from hrn.images.photo import Photo
from hrn.inference.classifier import Classifier
from hrn.inference.decisions import DEFAULT_ACCURACY, answers, thresholds_for
from hrn.inference.observations import Pooling
from hrn.metrics.paths import best_paths
from hrn.metrics.scores import answer_metrics, calibration_error

from .common import arguments, frozen_model, photos, show


def near_copies(photo: Photo, rng: np.random.Generator) -> Iterator[Photo]:
    """The photo, and two frames that are shifted by up to a tenth and differ in exposure."""
    yield photo
    for left, top in rng.uniform(0, 0.1, (2, 2)).tolist():
        shifted = replace(photo, box=(left, top, 0.9, 0.9)).open()
        yield Photo(ImageEnhance.Brightness(shifted).enhance(rng.uniform(0.9, 1.1)))


def figures(
    classifier: Classifier, groups: list[list[Photo]], truth: np.ndarray
) -> dict[str, float]:
    tree, size, pool = classifier.tree, len(groups[0]), Pooling(classifier.tree)
    results = classifier.encoder.stream(photo for group in groups for photo in group)
    pooled = [pool(*classifier.score(group)[:2]) for group in batched(results, size)]
    paths = best_paths(tree, np.stack(pooled))
    right = paths.leaves == truth
    given = answers(paths, thresholds_for(classifier.held_out, DEFAULT_ACCURACY))
    answered = answer_metrics(tree, truth, given)
    return {
        "leaf OA": 100 * right.mean(),
        "confidence": 100 * paths.leaf_scores.mean(),
        "calibration error": 100 * np.float64(calibration_error(paths.leaf_scores, right)),
        "answers right": 100 * answered["right"],
        "at a leaf": 100 * answered["leaf_share"],
    }


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--copies", type=int, help="copy only this many photos (default: all)")
    asked, rows = parser.parse_args(), []
    for data in asked.data:
        for seed in range(asked.seeds):
            collection, rng = photos(data, seed, asked.validate), np.random.default_rng(seed)
            classifier, test = (
                Classifier(frozen_model(collection, seed=seed, **asked.encoder)),
                collection.split("test"),
            )
            # The sets name no observations, so three photos of one leaf stand for one.
            leaves, every = collection.tree.leaves, test.photos
            shuffled = (rng.permutation(np.flatnonzero(test.nodes == leaf)) for leaf in leaves)
            triples = np.concatenate([own[: len(own) // 3 * 3] for own in shuffled]).reshape(-1, 3)
            some = rng.permutation(triples.ravel())[: asked.copies]
            cases = {
                "one photo": ([[every[at]] for at in triples.ravel()], triples.ravel()),
                "three photos": ([[every[at] for at in three] for three in triples], triples[:, 0]),
                "three near copies": ([list(near_copies(every[at], rng)) for at in some], some),
            }
            for case, (groups, first) in cases.items():
                found = figures(classifier, groups, test.nodes[first])
                rows.append({"data": collection.name, "observation": case} | found)
    show(rows, by=["data", "observation"])


if __name__ == "__main__":
    main()
