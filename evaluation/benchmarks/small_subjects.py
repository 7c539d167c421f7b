"""A small animal in a large frame: test photos, shrunk and pasted into empty camera-trap frames."""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

import hrn
from hrn.images.photo import Photo
from hrn.inference.classifier import Classifier
from hrn.metrics.scores import answer_metrics
from hrn.taxonomy import ROOT

from .common import photos, show
from .confidence import answered
from .held_out import accuracy

FRAME = (1280, 960)


def pasted(photo: Photo, scene: Image.Image, width: int, rng: np.random.Generator) -> Image.Image:
    frame, subject = scene.copy(), photo.open()
    subject = subject.resize((width, min(FRAME[1], round(width * subject.height / subject.width))))
    frame.paste(subject, tuple(rng.integers(np.subtract(FRAME, subject.size) + 1).tolist()))
    return frame


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("data", help="photos cropped to their subjects, of the model's leaves")
    parser.add_argument("scenes", help="photos among which some are labelled `empty`")
    parser.add_argument("--photos", type=int, default=200)
    parser.add_argument("--validate", action="store_true")
    asked, rng, rows = parser.parse_args(), np.random.default_rng(0), []
    classifier = hrn.load(asked.model)
    assert isinstance(classifier, Classifier)
    model, traps = classifier.model, photos(asked.scenes, 0, asked.validate).split("test")
    empty = traps.select(traps.nodes == traps.tree.find("empty")).photos[:40]
    scenes = [photo.open().resize(FRAME, Image.Resampling.BICUBIC) for photo in empty]
    test = photos(asked.data, 0, asked.validate).split("test")
    paths = (test.tree.paths[node] for node in test.nodes)
    known = test.table.assign(node=[model.tree.index(path) for path in paths]).dropna(subset="node")
    known = known.sample(asked.photos, random_state=0).astype({"node": int})
    test = replace(test, tree=model.tree, table=known.reset_index(drop=True))
    for width in (200, 400):
        frames = [
            pasted(p, scenes[at % len(scenes)], width, rng) for at, p in enumerate(test.photos)
        ]
        small = replace(test, table=test.table.assign(source=frames))
        given = answer_metrics(test.tree, test.nodes, answered(model, small.photos))
        figures = {name: 100 * given[name] for name in ("right", "leaf_share", "no_answer")}
        rows.append({"subject": f"{width} px", "leaf OA": accuracy(model, small)} | figures)
    unanswered = answered(model, list(map(Photo, scenes))) == ROOT
    show([*rows, {"subject": "none", "no_answer": 100 * unanswered.mean()}], by=["subject"])


if __name__ == "__main__":
    main()
