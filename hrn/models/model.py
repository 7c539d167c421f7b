"""A trained model: all that the model file holds."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from hrn.config import Config
from hrn.encoders.backbone import Backbone
from hrn.encoders.encoder import Encoder
from hrn.models.calibration import Calibration
from hrn.models.head import Head
from hrn.taxonomy import Taxonomy

_SCORES_AT_ONCE = 2**22


class Exemplars(NamedTuple):
    """A few training photos of each leaf, so that a model can be extended without the others."""

    features: Tensor
    """[E, F] float16, on the CPU."""
    nodes: Tensor
    """[E] their leaves."""


class Model(nn.Module):
    """An encoder, and the way from its features to probabilities over the nodes."""

    def __init__(
        self,
        tree: Taxonomy,
        config: Config,
        encoder: Encoder[Backbone],
        head: Head,
        calibration: Calibration,
        exemplars: Exemplars,
    ) -> None:
        super().__init__()
        self.tree, self.config, self.encoder = tree, config, encoder
        self.backbones = nn.ModuleList(encoder.backbones)
        self.head, self.calibration, self.exemplars = head, calibration, exemplars
        self.to_device(self.device).eval()

    @property
    def device(self) -> torch.device:
        return self.encoder.backbones[0].device

    def to_device(self, device: torch.device) -> Self:
        for backbone in self.encoder.backbones:
            backbone.to_device(device)
        return self.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, pixels: Tensor) -> Tensor:
        """[B, N] probabilities from [B, 3, S, S] pixels, for a plain encoder, in full precision."""
        (backbone,) = self.encoder.backbones
        return self.probabilities(backbone.pool(backbone(pixels)))

    def probabilities(self, features: Tensor) -> Tensor:
        """[B, N], calibrated and coherent with the tree."""
        return self.calibration.probabilities(self.head, features)

    def scores(self, features: Tensor) -> Tensor:
        """[B, N], the raw scores that the method's paper defines."""
        return self.head.method.scores(self.head(features))

    @torch.no_grad()
    def blocks(self, features: Tensor, raw: bool = False) -> Iterator[np.ndarray]:
        """Probabilities or `raw` scores for any number of photos, a bounded block at a time."""
        for block in features.split(max(1, min(4096, _SCORES_AT_ONCE // len(self.tree)))):
            on_device = block.to(self.device).float()
            yield (self.scores if raw else self.probabilities)(on_device).cpu().numpy()
