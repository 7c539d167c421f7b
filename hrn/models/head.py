"""Everything that is fitted on features: the neck, then the method."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hrn.config import Config
from hrn.models.methods import method_named
from hrn.taxonomy import Taxonomy

NECK_WIDTH = 512


class Neck(nn.Module):
    """A fixed map after which each leaf's photos spread about equally in every direction.

    Every method sees features through it, so none is credited with what whitening brings.
    """

    centre: Tensor
    projection: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = min(width, NECK_WIDTH)
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("projection", torch.eye(width, self.width))

    def forward(self, features: Tensor) -> Tensor:
        return F.normalize((features - self.centre) @ self.projection, dim=1) * self.width**0.5


class Head(nn.Module):
    """From features [B, F] to the method's outputs. The paper recipe has no neck."""

    def __init__(self, tree: Taxonomy, width: int, config: Config) -> None:
        super().__init__()
        self.neck = nn.Identity() if config.spatial else Neck(width)
        inner = self.neck.width if isinstance(self.neck, Neck) else width
        self.method = method_named(config.method)(tree, inner, config)

    def forward(self, features: Tensor) -> Tensor:
        features = self.neck(features)
        if self.training and (noise := self.method.config.noise):
            features = torch.add(features, torch.randn_like(features), alpha=noise)
        return self.method(features)
