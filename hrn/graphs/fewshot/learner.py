"""A few-shot network: an encoder under a method. And its file, `fewshot.safetensors`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn import functional as F

from hrn.errors import HrnError
from hrn.graphs.fewshot.config import FewShotConfig
from hrn.graphs.fewshot.conv4 import Conv4
from hrn.graphs.fewshot.egnn import EGNN
from hrn.graphs.fewshot.episodes import Episodes
from hrn.graphs.fewshot.gnn import GNN
from hrn.graphs.fewshot.reasoner import Prototype, Reasoner, Task
from hrn.models.head import Neck
from hrn.models.tensor_file import TensorFormat

FILE_NAME = "fewshot.safetensors"
FORMAT = TensorFormat(
    "hrn-fewshot", 1, "few-shot network", "Train one with hrn fewshot.", needs_checksum=False
)

_GRAPHS = {"gnn": GNN, "egnn": EGNN}


class Features(NamedTuple):
    """The backbone features that a network was trained on."""

    width: int
    digest: str
    """`Backbone.digest`, which tells apart weights and image sizes."""


class Learner(nn.Module):
    """On `features` the encoder is a fixed neck. Without them it is Conv-4, on pixels."""

    def __init__(self, config: FewShotConfig, features: Features | None) -> None:
        super().__init__()
        self.config, self.features = config, features
        self.encoder = Neck(features.width) if features else Conv4()
        graph = _GRAPHS.get(config.method)
        self.reasoner: Reasoner = graph(self.encoder.width, config) if graph else Prototype()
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
