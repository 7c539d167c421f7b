"""Everything that is fitted on features: the neck, then the method."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hrn.config import HeadSettings
from hrn.encoders.backbone import Backbone
from hrn.encoders.encoder import Encoder
from hrn.models.method import Method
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

    def __init__(self, tree: Taxonomy, width: int, config: HeadSettings) -> None:
        super().__init__()
        self.neck = nn.Identity() if config.spatial else Neck(width)
        inner = self.neck.width if isinstance(self.neck, Neck) else width
        self.method = method_named(config.method)(tree, inner, config)

    def forward(self, features: Tensor) -> Tensor:
        features = self.neck(features)
        if self.training and (noise := self.method.config.noise):
            features = torch.add(features, torch.randn_like(features), alpha=noise)
        return self.method(features)


class PooledByMethod(Backbone):
    """The paper recipe's backbone: a method's own layers turn its map into features."""

    def __init__(self, backbone: Backbone, method: Method) -> None:
        super().__init__(backbone.model, backbone.spec)
        self.to(backbone.device)
        self.width = method.width
        # Bound functions, since as a submodule the method would be trained and saved twice.
        self._pool, self._method_state = method.pool, method.state_dict

    def pool(self, feature_map: Tensor) -> Tensor:
        return self._pool(self, feature_map)

    def weights(self) -> list[Tensor]:
        return [*super().weights(), *self._method_state().values()]


def new_head(
    tree: Taxonomy, encoder: Encoder[Backbone], config: HeadSettings
) -> tuple[Encoder[Backbone], Head]:
    """An untrained head on the encoder's device, and the encoder whose features it takes."""
    first = encoder.backbones[0]
    if not config.spatial:
        return encoder, Head(tree, encoder.width, config).to(first.device)
    head = Head(tree, first.spec.channels, config)
    head.to(first.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return Encoder([PooledByMethod(first, head.method)]), head
