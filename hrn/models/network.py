"""A backbone with a head: from pixels to features to a method's outputs."""

from typing import Self

import torch
from torch import Tensor, nn

from hrn import devices
from hrn.config import Config
from hrn.encoders.backbone import Backbone
from hrn.models.head import Head
from hrn.taxonomy import Taxonomy


class Network(nn.Module):
    """Features are the one vector per photo that passes from `embed` to `head`."""

    def __init__(self, tree: Taxonomy, config: Config, backbone: Backbone) -> None:
        super().__init__()
        self.tree = tree
        self.config = config
        self.backbone = backbone
        spec = backbone.spec
        self.head = Head(tree, spec.channels if config.spatial else spec.width, config)
        self.feature_width = self.head.method.width if config.spatial else spec.width
        self.eval()

    @property
    def device(self) -> torch.device:
        return self.backbone.mean.device

    def to_device(self, device: torch.device) -> Self:
        self.backbone.to_device(device)
        return self.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def embed(self, pixels: Tensor) -> Tensor:
        """[B, F] float32 features, computed in the device's fast precision."""
        with devices.autocast(pixels.device):
            return self.pool(self.backbone(pixels)).float()

    def pool(self, feature_map: Tensor) -> Tensor:
        if self.config.spatial:
            return self.head.method.pool(self.backbone, feature_map)
        return self.backbone.pool(feature_map)
