"""A trained model: all that the model file holds."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from hrn.models.calibration import Calibration, likeness
from hrn.models.network import Network

_SCORES_AT_ONCE = 2**22


class Memory(NamedTuple):
    """What a model remembers of its training photos. It holds no pixels."""

    exemplars: Tensor
    """[E, F] float16, the features of a few photos of each leaf."""
    exemplar_nodes: Tensor
    """[E] their leaves."""
    trial_scores: Tensor
    """[T, L] the probabilities along the path predicted for held-out photos."""
    trial_right: Tensor
    """[T, L] bool, where those paths were right."""


class Model(nn.Module):
    """From pixels or features to probabilities over the nodes."""

    def __init__(self, network: Network, calibration: Calibration, experience: Memory) -> None:
        super().__init__()
        self.network = network
        self.calibration = calibration
        self.experience = experience
        self.tree = network.tree
        self.config = network.config
        self.eval()

    def to_device(self, device: torch.device) -> Self:
        self.network.to_device(device)
        return self.to(device)

    def forward(self, pixels: Tensor) -> Tensor:
        """[B, N] probabilities from [B, 3, S, S] pixels, in full precision."""
        return self.probabilities(self.network.pool(self.network.backbone(pixels)))

    def probabilities(self, features: Tensor) -> Tensor:
        """[B, N], calibrated and coherent with the tree."""
        head = self.network.head
        necked = head.neck(features)
        familiarity = likeness(necked, self.calibration.prototypes).amax(dim=1)
        evidence = head.method.evidence(head.method(necked))
        return self.calibration(head.method.index, evidence, familiarity)

    def scores(self, features: Tensor) -> Tensor:
        """[B, N], the raw scores that the method's paper defines."""
        return self.network.head.method.scores(self.network.head(features))

    @torch.no_grad()
    def blocks(self, features: Tensor, raw: bool = False) -> Iterator[np.ndarray]:
        """Probabilities or `raw` scores for any number of photos, a bounded block at a time."""
        for block in features.split(max(1, min(4096, _SCORES_AT_ONCE // len(self.tree)))):
            on_device = block.to(self.network.device).float()
            yield (self.scores if raw else self.probabilities)(on_device).cpu().numpy()
