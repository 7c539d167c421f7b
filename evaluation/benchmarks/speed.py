"""hrn against plain baselines. Both sides of each ratio are measured in the same run."""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from itertools import islice, pairwise, product
from pathlib import Path
from statistics import median
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image

import hrn
from hrn.data.readers.taxonomies import read_taxonomy
from hrn.encoders.pretrained import pretrained_encoder
from hrn.encoders.store import FeatureStore
from hrn.fitting import step
from hrn.fitting.loop import train_epochs
from hrn.images.augmentation import paper_augmentation
from hrn.inference.classifier import Classifier
from hrn.models.head import new_head
from hrn.models.losses import tree_loss
from hrn.models.pseudo_labels import PseudoLabels
from hrn.models.tree_index import TreeIndex
from hrn.taxonomy import Taxonomy
from hrn.training.setup import resolve
from hrn.training.sources import PhotoSource

from . import plain
from .common import photos, show


class Result(NamedTuple):
    work: str
    baseline: float
    hrn: float


def seconds(work: Callable[[], object], repeats: int = 3) -> float:
    """The median time of `work`, which must wait for its device."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return median(times)


def predict(classifier: Classifier, asked: argparse.Namespace) -> Iterator[Result]:
    """Photos a second, from files to answers; the baseline stops at features."""
    backbone = classifier.model.encoder.backbones[0]
    on_gpu, origin = backbone.device.type == "cuda", backbone.origin or backbone
    baseline = plain.Timm(origin.spec, backbone.device)
    small = _paths(asked.data)[: 1280 if on_gpu else 96]
    with tempfile.TemporaryDirectory() as folder:
        large = [twelve_megapixels(path, Path(folder)) for path in small[: 64 if on_gpu else 2]]
        for name, paths in {"small": small, "12 MP": large * (4 if on_gpu else 1)}.items():
            baseline.features(paths[:64])
            plainly = seconds(partial(baseline.features, paths), asked.repeats)
            with uncached():
                classifier.predict(paths[:64])
                ours = seconds(partial(classifier.predict, paths), asked.repeats)
            yield Result(f"predict, {name}, photos/s", len(paths) / plainly, len(paths) / ours)


def uncached() -> AbstractContextManager:
    """The feature store is written as usual, but finds nothing."""
    get = FeatureStore.get
    return patch.object(FeatureStore, "get", lambda store, keys: get(store, [b""] * len(keys)))


def training(classifier: Classifier, asked: argparse.Namespace) -> Iterator[Result]:
    """Photos a second for the paper's model, with its input pipeline, after a warm-up."""
    for batch_size in asked.batch_size:
        config, device = resolve(recipe="paper", batch_size=batch_size, epochs=4, **asked.paper)
        steps = 1024 // batch_size if device.type == "cuda" else 2
        train = photos(asked.data).split("train")
        train = train.select(np.random.default_rng(0).permutation(len(train))[: steps * batch_size])
        labels = torch.from_numpy(train.nodes)
        torch.backends.cudnn.benchmark = True

        encoder, head = new_head(train.tree, pretrained_encoder(config, device), config)
        (backbone,) = encoder.backbones
        theirs = plain.authors_steps(
            train.tree, backbone, head, list(train.table["source"]), labels, batch_size
        )
        list(islice(theirs, max(1, steps // 4)))
        plainly = len(train) / seconds(partial(_drain, theirs, steps), repeats=1)
        del theirs

        starts: list[float] = []

        def note_start(_: int, targets: PseudoLabels, starts: list[float] = starts) -> PseudoLabels:
            starts.append(time.perf_counter())
            return targets

        source = PhotoSource(train.photos, backbone.view, paper_augmentation, device)
        with patch.object(step, "PHOTOS_THAT_REPAY_COMPILING", 0 if asked.compile else np.inf):
            rows, targets = torch.arange(len(train)), PseudoLabels.as_given(labels)
            train_epochs(
                head.to(memory_format=torch.channels_last),
                source,
                rows,
                targets,
                config,
                backbone=backbone.to_device(device),
                revise=note_start,
            )
        rate = len(train) / median(end - start for start, end in pairwise(starts[1:]))
        yield Result(f"training at batch {batch_size}, photos/s", plainly, rate)


def explain(classifier: Classifier, asked: argparse.Namespace) -> Iterator[Result]:
    """Photos a second, all levels. Only hrn's side includes drawing the figure."""
    paths, tree = _paths(asked.data)[:6], classifier.tree
    nodes = tree.ancestors[tree.leaves[-1]].tolist()
    theirs = seconds(lambda: [plain.map_per_level(classifier.model, p, nodes) for p in paths])
    with uncached():
        ours = seconds(lambda: list(map(classifier.explain, paths)))
    yield Result("explain, photos/s", len(paths) / theirs, len(paths) / ours)


def shell(classifier: Classifier, asked: argparse.Namespace) -> Iterator[Result]:
    """Seconds for a whole command on one photo, beside importing torch and timm."""

    def run(*command: object) -> float:
        words = list(map(str, command))
        return seconds(partial(subprocess.run, words, check=True, capture_output=True), 5)

    imports, program = run(sys.executable, "-c", "import torch, timm"), [sys.executable, "-m"]
    shared = _paths(asked.data)[0], "--model", asked.model
    with tempfile.TemporaryDirectory() as folder:
        for verb, out in (("predict", "answers.csv"), ("explain", "maps.png")):
            taken = run(*program, "hrn_cli", verb, *shared, "--out", Path(folder) / out)
            yield Result(f"hrn {verb}, seconds", imports, taken)


def loss(classifier: Classifier, asked: argparse.Namespace) -> Iterator[Result]:
    """Forward and backward passes a second at batch 64. The loop's table outgrows big trees."""
    trees = [read_taxonomy("cub-paper")]
    for size in (10, 100, 1000):
        paths = product(map(str, range(size)), "abcdefghi", "0123456789")
        trees.append(Taxonomy("abc", paths))
    for tree in trees:
        potentials = torch.rand(64, len(tree), requires_grad=True)
        labels = torch.randint(len(tree), (64,))
        theirs = np.nan
        if len(tree) <= 1000:
            looped = partial(plain.looped_tree_loss, plain.state_table(tree))
            theirs = 1 / seconds(partial(_backward, looped, potentials, labels), 50)
        swept = partial(tree_loss, TreeIndex(tree))
        ours = 1 / seconds(partial(_backward, swept, potentials, labels), 50)
        yield Result(f"tree loss, {len(tree):,} nodes, passes/s", theirs, ours)


PARTS = {part.__name__: part for part in (predict, training, explain, shell, loss)}


def _paths(data: str) -> list[Path]:
    return [Path(source) for source in photos(data).split("test").table["source"]]


def twelve_megapixels(path: Path, folder: Path) -> Path:
    """An enlarged photo, with grain so that it takes as long to decode as a camera's."""
    smooth = Image.open(path).convert("RGB").resize((4000, 3000))
    grain = Image.effect_noise(smooth.size, 64).convert("RGB")
    Image.blend(smooth, grain, 0.08).save(folder / f"{path.stem}.jpg", quality=92)
    return folder / f"{path.stem}.jpg"


def _drain(steps: Iterator[float], count: int) -> list[float]:
    return list(islice(steps, count))


def _backward(function: Callable[..., torch.Tensor], *inputs: torch.Tensor) -> None:
    torch.autograd.grad(function(*inputs), inputs[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a run with a ViT backbone")
    parser.add_argument("--data", default="cub", help="a benchmark's name, a table or a folder")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--batch-size", type=int, nargs="+", default=[8])
    parser.add_argument("--compile", action="store_true", help="as a long run on a GPU does")
    parser.add_argument("--repeats", type=int, default=3)
    parser.set_defaults(paper={})
    measure(parser.parse_args())


def measure(asked: argparse.Namespace) -> None:
    """Print a table for each of the parts in `asked.only`."""
    classifier = hrn.load(asked.model)
    for name in asked.only:
        results = PARTS[name](classifier, asked)
        show((row._asdict() | {"ratio": row.hrn / row.baseline} for row in results), ["work"], 2)


if __name__ == "__main__":
    main()
