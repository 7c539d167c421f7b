"""A few-shot network: an encoder under a classifier. And its file, `fewshot.safetensors`."""

import hashlib
import json
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hrn import devices
from hrn.encoders.backbone import Backbone
from hrn.errors import HrnError
from hrn.graphs.fewshot.classifiers import NODE_WIDTH, FewShotClassifier, Prototype, Task
from hrn.graphs.fewshot.config import FewShotConfig
from hrn.graphs.fewshot.egnn import EGNN
from hrn.graphs.fewshot.episodes import Episodes
from hrn.graphs.fewshot.gnn import GNN
from hrn.images.preprocessing import View
from hrn.models.head import Neck
from hrn.models.tensor_file import TensorFormat

CONV4_VIEW = View(84, 84)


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

_GRAPHS = {"gnn": GNN, "egnn": EGNN}


class Features(NamedTuple):
    """The backbone features that a network was trained on."""

    width: int
    digest: str
    """Of the backbone's spec and a sample of each of its tensors, whatever the precision."""

    @classmethod
    def of(cls, backbone: Backbone) -> Self:
        digest = hashlib.blake2b(repr(backbone.spec).encode(), digest_size=8)
        samples = torch.cat([tensor.flatten()[:64].float() for tensor in backbone.weights()])
        digest.update(samples.cpu().numpy().tobytes())
        return cls(backbone.width, digest.hexdigest())


class Learner(nn.Module):
    """On `features` the encoder is a fixed neck. Without them it is Conv-4, on pixels."""

    def __init__(self, config: FewShotConfig, features: Features | None) -> None:
        super().__init__()
        self.config, self.features = config, features
        self.encoder = Neck(features.width) if features else Conv4()
        graph = _GRAPHS.get(config.method)
        self.reasoner: FewShotClassifier = (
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
        learner = Learner(FewShotConfig(**config), features and Features(*features))
        learner.load_state_dict(tensors)
    return learner
