"""A few-shot network: an encoder under a method. And its file, `fewshot.safetensors`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn
from torch.nn import functional as F

from hrn.errors import HrnError
from hrn.files import replacing
from hrn.graphs.conv4 import Conv4
from hrn.graphs.egnn import EGNN
from hrn.graphs.episodes import Episodes
from hrn.graphs.fewshot_config import FewShotConfig
from hrn.graphs.gnn import GNN
from hrn.graphs.reasoner import Prototype, Reasoner, Task
from hrn.models.head import Neck

FILE_NAME = "fewshot.safetensors"
FORMAT_VERSION = 1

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
    metadata = {
        "format": "hrn-fewshot",
        "format_version": str(FORMAT_VERSION),
        "config": json.dumps(asdict(learner.config)),
        "features": json.dumps(learner.features),
    }
    tensors = {name: tensor.cpu().contiguous() for name, tensor in learner.state_dict().items()}
    with replacing(path) as partial:
        partial.write_bytes(save(tensors, metadata))


def load_learner(place: Path) -> Learner:
    """The network in a few-shot run's folder, or in its file, on the CPU."""
    path = place / FILE_NAME if place.is_dir() else place
    if not path.is_file():
        raise HrnError(f"There is no few-shot network at {place}. Train one with hrn fewshot.")
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != "hrn-fewshot":
                raise ValueError("hrn fewshot did not write it")
            if int(metadata["format_version"]) > FORMAT_VERSION:
                raise HrnError(f"{path} was written by a later hrn. Upgrade hrn to open it.")
            config, features = (json.loads(metadata[name]) for name in ("config", "features"))
            learner = Learner(FewShotConfig(**config), features and Features(*features))
            learner.load_state_dict({name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118
    except (SafetensorError, KeyError, ValueError, TypeError, RuntimeError) as error:
        raise HrnError(
            f"{path} is damaged or is no few-shot network ({error}). Train one with hrn fewshot."
        ) from error
    return learner
