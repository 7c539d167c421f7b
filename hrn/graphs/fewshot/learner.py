"""A few-shot network: an encoder under a classifier. Its file, its training and its scoring."""

import hashlib
import json
from copy import deepcopy
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hrn import devices, progress
from hrn.encoders.backbone import Backbone
from hrn.encoders.encoder import Encoder
from hrn.errors import HrnError
from hrn.fitting.loop import Source
from hrn.graphs.fewshot.classifiers import NODE_WIDTH, FewShotClassifier, Prototype, Task
from hrn.graphs.fewshot.config import FewShotConfig
from hrn.graphs.fewshot.egnn import EGNN
from hrn.graphs.fewshot.episodes import Episodes, Sampler
from hrn.graphs.fewshot.gnn import GNN
from hrn.images.preprocessing import View
from hrn.models.head import Neck
from hrn.models.tensor_file import TensorFormat

CONV4_VIEW = View(84, 84)

_SCALAR_RATE = 30
"""A method's scalar parameters learn this many times as fast as its weights."""
_WEIGHT_DECAY = 1e-6
_HALVINGS = 5
"""The papers halve the rate every 15,000 of about 90,000 steps. A short run does so as often."""
_CHECKS = 3
_VALIDATION_EPISODES = 100
_PAIRS_AT_ONCE = {"cpu": 2**12, "gpu": 2**19}
"""Few enough to stay in a processor's cache, or enough to occupy a GPU."""
_PHOTOS_AT_ONCE = 64


class Conv4(nn.Module):
    """From pixels [B, 3, 84, 84], in 0 to 255, to points [B, 128]."""

    width = NODE_WIDTH

    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.Sequential(
            _block(3, 64),
            _block(64, 96, padding=0),
            _block(96, 128, dropout=0.4),
            _block(128, 256, dropout=0.5),
        ).to(memory_format=torch.channels_last)
        self.last = nn.Sequential(nn.Linear(256 * 5 * 5, self.width), nn.BatchNorm1d(self.width))

    def forward(self, pixels: Tensor) -> Tensor:
        with devices.autocast(pixels.device):
            maps = self.blocks(pixels / 127.5 - 1)
        return self.last(maps.float().flatten(1))


def _block(inputs: int, outputs: int, padding: int = 1, dropout: float = 0.0) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=padding, bias=False),
        nn.BatchNorm2d(outputs),
        nn.MaxPool2d(2),
        nn.LeakyReLU(0.2, inplace=True),
        nn.Dropout2d(dropout),
    )


FILE_NAME = "fewshot.safetensors"
FORMAT = TensorFormat(
    "hrn-fewshot",
    3,
    "few-shot network",
    "Train one with hrn fewshot.",
    sealed_since=3,
    checked_since=3,
)

_RENAMED_IN_3 = {
    "reasoner.": "classifier.",
    "log_sharpness": "log_inverse_temperature",
    "edge_focus": "edge_scale",
    "drift_focus": "propagation_scale",
    "pull": "propagation_rate",
    "asker": "selector",
}
_GRAPHS = {"gnn": GNN, "egnn": EGNN}


class Features(NamedTuple):
    """The backbone features that a network was trained on."""

    width: int
    digest: str
    """Each backbone's `_digest`, joined by `+`."""

    @classmethod
    def of(cls, encoder: Encoder[Backbone]) -> Self:
        return cls(encoder.width, "+".join(map(_digest, encoder.backbones)))

    def columns_in(self, encoder: Encoder[Backbone]) -> Tensor | None:
        """[width] where these features lie among `encoder`'s, or None if it lacks some."""
        parts = torch.arange(encoder.width).split([one.width for one in encoder.backbones])
        held = {
            digest(backbone): part
            for backbone, part in zip(encoder.backbones, parts, strict=True)
            for digest in (_digest, _format_2_digest)
        }
        needed = self.digest.split("+")
        return torch.cat([held[one] for one in needed]) if held.keys() >= set(needed) else None


def column_scales(encoder: Encoder[Backbone]) -> Tensor:
    """[F] the factor on each of `encoder`'s features."""
    widths = torch.tensor([backbone.width for backbone in encoder.backbones])
    return torch.tensor(encoder.scales or [1.0] * len(widths)).repeat_interleave(widths)


def _digest(backbone: Backbone) -> str:
    """The same for a network at any image size, which `auto` may choose anew in each run."""
    weights = backbone.model.state_dict()
    return _sampled("", [tensor for name, tensor in weights.items() if "pos_embed" not in name])


def _format_2_digest(backbone: Backbone) -> str:
    return _sampled(repr(backbone.spec), backbone.weights())


def _sampled(text: str, tensors: list[Tensor]) -> str:
    """A digest of `text` and the start of each tensor, whatever the precision."""
    samples = torch.cat([tensor.flatten()[:64].float() for tensor in tensors]).cpu().numpy()
    return hashlib.blake2b(text.encode() + samples.tobytes(), digest_size=8).hexdigest()


class Learner(nn.Module):
    """On `features` the encoder is a fixed neck. Without them it is Conv-4, on pixels."""

    def __init__(self, config: FewShotConfig, features: Features | None) -> None:
        super().__init__()
        self.config, self.features = config, features
        self.encoder = Neck(features.width) if features else Conv4()
        graph = _GRAPHS.get(config.method)
        self.classifier: FewShotClassifier = (
            graph(self.encoder.width, config) if graph else Prototype()
        )
        self.eval()

    def task(self, points: Tensor, episodes: Episodes) -> Task:
        """All that the method is told. Only an active learner is given someone to ask."""
        if not self.config.active:
            return Task(points, episodes.labels)
        _, supports, ways = episodes.labels.shape
        return Task(points, episodes.labels, F.one_hot(episodes.classes[:, :supports], ways))


def save_learner(learner: Learner, path: Path) -> None:
    metadata = {"config": asdict(learner.config), "features": learner.features}
    FORMAT.write(path, learner.state_dict(), {k: json.dumps(v) for k, v in metadata.items()})


def load_learner(place: Path) -> Learner:
    """The network in a few-shot run's folder, or in its file, on the CPU."""
    path = place / FILE_NAME if place.is_dir() else place
    if not path.is_file():
        raise HrnError(f"There is no few-shot network at {place}. {FORMAT.fix}")
    with FORMAT.reading(path) as (tensors, metadata):
        config, features = (json.loads(metadata[name]) for name in ("config", "features"))
        with torch.device("meta"):  # so that a header cannot ask for more than the file holds
            learner = Learner(FewShotConfig(**config), features and Features(*features))
        for old, new in _RENAMED_IN_3.items() if int(metadata["format_version"]) < 3 else ():
            tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
        learner.load_state_dict(tensors, assign=True)
    return learner


class Scores(NamedTuple):
    """[E] each episode's accuracy."""

    method: np.ndarray
    prototype: np.ndarray

    def summary(self) -> dict[str, float]:
        """Means with the half-widths of their 95% intervals. The gain's is paired by episode."""
        return {
            "accuracy": float(self.method.mean()),
            "interval": _interval(self.method),
            "prototype_accuracy": float(self.prototype.mean()),
            "prototype_interval": _interval(self.prototype),
            "gain_interval": _interval(self.method - self.prototype),
        }


def train_episodes(
    learner: Learner, source: Source, train: Sampler, val: Sampler, seed: int
) -> int:
    """Train, keep the weights that did best on the validation classes, and return their step.

    Queries are uneven throughout, or a transductive method would learn to count them.
    """
    config, rng = learner.config, np.random.default_rng(seed)
    device = _device(learner)
    optimizer = _optimizer(learner)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, config.steps // _HALVINGS + 1, 0.5)
    validation = val.draw(_VALIDATION_EPISODES, rng, uneven=True)
    checks = np.linspace(0, config.steps, _CHECKS + 1).round()[1:]
    best = (-1.0, 0, deepcopy(learner.state_dict()))
    for step in progress.track(range(1, config.steps + 1), "Training", config.steps):
        episodes = train.draw(config.batch_size, rng, uneven=True)
        inputs = source.augment(next(source.batches(episodes.rows.view(1, -1))))
        points = learner.train().encoder(inputs).unflatten(0, episodes.rows.shape)
        episodes = episodes.to(device)
        loss = learner.classifier.loss(learner.classifier(learner.task(points, episodes)), episodes)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step in checks:
            if not loss.isfinite():
                raise HrnError("The loss is no longer finite. Lower --learning-rate.")
            accuracy = score(learner, source, validation).method.mean()
            progress.log.info(f"Step {step}: {accuracy:.1%} on the validation classes.")
            if accuracy >= best[0]:
                best = accuracy, step, deepcopy(learner.state_dict())
    learner.load_state_dict(best[2])
    learner.eval()
    return best[1]


@torch.no_grad()
def score(learner: Learner, source: Source, episodes: Episodes) -> Scores:
    """The method and the baseline, on the same episodes and the same encoded photos."""
    points, episodes = encode(learner, source, episodes)
    baseline, right = Prototype().to(points.device), []
    starts = range(0, len(episodes.rows), size := _episodes_at_once(learner, episodes))
    for first in progress.track(starts, "Scoring", len(starts)):
        part = episodes.part(slice(first, first + size))
        own = points[part.rows]
        predictions = learner.classifier(learner.task(own, part)), baseline(Task(own, part.labels))
        answers = torch.stack([prediction.logits.argmax(dim=2) for prediction in predictions])
        right.append((answers == part.query_classes).float().mean(dim=2))
    return Scores(*torch.cat(right, dim=1).cpu().double().numpy())


@torch.no_grad()
def encode(learner: Learner, source: Source, episodes: Episodes) -> tuple[Tensor, Episodes]:
    """Each distinct photo's point, and the episodes on the device with rows of those points."""
    photos, rows = episodes.rows.unique(return_inverse=True)
    batches = (next(source.batches(some[None])) for some in photos.split(_PHOTOS_AT_ONCE))
    points = torch.cat(list(map(learner.eval().encoder, batches)))
    return points, episodes._replace(rows=rows).to(points.device)


def _optimizer(learner: Learner) -> torch.optim.Optimizer:
    rate = learner.config.learning_rate
    weights = [parameter for parameter in learner.parameters() if parameter.ndim]
    scalars = [parameter for parameter in learner.parameters() if not parameter.ndim]
    groups = [{"params": weights, "lr": rate}, {"params": scalars, "lr": _SCALAR_RATE * rate}]
    return torch.optim.Adam(groups, weight_decay=_WEIGHT_DECAY, fused=True)


def _episodes_at_once(learner: Learner, episodes: Episodes) -> int:
    nodes, supports = episodes.rows.shape[1], episodes.labels.shape[1]
    pairs = nodes**2 if learner.config.shares_graph else (nodes - supports) * (supports + 1) ** 2
    return max(1, 2 * _PAIRS_AT_ONCE["cpu" if episodes.rows.is_cpu else "gpu"] // pairs)


def _device(learner: Learner) -> torch.device:
    return next(learner.parameters()).device


def _interval(values: np.ndarray) -> float:
    return float(1.96 * values.std(ddof=1) / len(values) ** 0.5)
