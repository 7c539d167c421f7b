"""Where in a photo the evidence for a node lies, by the grad-cam package."""

from collections.abc import Callable
from copy import copy, deepcopy
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from PIL import Image
from pytorch_grad_cam import GradCAM, HiResCAM
from torch import Tensor, nn

from hrn import devices
from hrn.encoders.backbone import Backbone
from hrn.images.photo import Box, Photo
from hrn.models.losses import IMPOSSIBLE
from hrn.models.model import Model


@torch.inference_mode(False)
def heat_maps(model: Model, subject: Photo, features: Tensor, nodes: list[int]) -> np.ndarray:
    """[K, S, S] in 0 to 1, a map for each of `nodes`, stretched over `subject`.

    `features` [1, F] are the subject's. Each backbone is mapped while the others keep their part
    of them, and the maps are averaged.
    """
    encoder, method = model.encoder, model.head.method
    inside = method.index.under(torch.tensor(nodes, device=model.device))
    parts = features.clone().split([backbone.width for backbone in encoder.backbones], dim=1)

    def log_odds(position: int, pooled: Tensor) -> Tensor:
        joined = [part.expand(len(pooled), -1) for part in parts]
        joined[position] = pooled * (encoder.scales[position] if encoder.scales else 1)
        evidence = method.evidence(model.head(torch.cat(joined, dim=1)))
        logits = model.calibration.logits(method.index, evidence)[:, None]
        within = logits.masked_fill(~inside, IMPOSSIBLE).logsumexp(dim=2)
        return within - logits.masked_fill(inside, IMPOSSIBLE).logsumexp(dim=2)

    side = encoder.backbones[0].view.size
    total = np.zeros((len(nodes), side, side), np.float32)
    for position, backbone in enumerate(encoder.backbones):
        # The paper's view cuts the edges off, and a map must cover the whole subject.
        view = replace(encoder.view_of(backbone), resize=backbone.view.size)
        picture = subject.open(view.size)
        pixels = devices.as_pixels([view.of(picture)], model.device)
        maps = activation_maps(backbone, pixels, partial(log_odds, position), len(nodes))
        across, down = np.divide(picture.size, max(picture.size)) if view.letterbox else (1, 1)
        total += cropped(maps, ((1 - across) / 2, (1 - down) / 2, across, down), side)
    model.head.zero_grad()
    return total / total.max(axis=(1, 2), keepdims=True).clip(min=1e-7)


def cropped(maps: np.ndarray, box: Box, side: int) -> np.ndarray:
    """[K, side, side] the part `box` of `maps` [K, H, W], with 0 where it reaches beyond them."""
    x, y, width, height = box
    extent = np.multiply([x, y, x + width, y + height], maps.shape[:0:-1] * 2).tolist()
    how = (side, side), Image.Transform.EXTENT, extent, Image.Resampling.BILINEAR
    return np.stack([np.asarray(Image.fromarray(heat).transform(*how)) for heat in maps])


@torch.inference_mode(False)
def activation_maps(
    backbone: Backbone, pixels: Tensor, evidence: Callable[[Tensor], Tensor], count: int
) -> np.ndarray:
    """[count, S, S] in 0 to 1, over one picture's `pixels` [1, 3, S, S].

    `evidence` takes the backbone's pooled features [B, F] to the scores [B, count] that are
    mapped. Other threads may use the backbone meanwhile.
    """
    network = _Scores(backbone, evidence)
    block = _last_attention_block(network.backbone.model)
    # A class token ignores the last block's patch outputs, so a ViT is read before that block.
    # Averaging its gradients over the photo, as Grad-CAM does, would lose where they fall.
    fork, layer = (block, block.norm1) if block else (network.last_map, network.last_map)
    kind = HiResCAM if block else GradCAM

    def copy_per_map(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        """Everything before this point runs once, and without gradients."""
        torch.set_grad_enabled(True)
        return torch.cat([inputs[0]] * count).requires_grad_(), *inputs[1:]

    fork.register_forward_pre_hook(copy_per_map)
    cam = kind(network, [layer], lambda tensor: backbone.as_image(tensor).float())
    with torch.no_grad():
        return cam(pixels.float().clone(), [itemgetter(row) for row in range(count)])


class _Scores(nn.Module):
    """From pixels to `evidence`, through layers that share the backbone's weights but no hooks."""

    def __init__(self, backbone: Backbone, evidence: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        shared = {id(weights): weights.detach() for weights in backbone.parameters()}
        self.backbone = copy(backbone)
        self.backbone._modules = deepcopy(backbone._modules, shared)
        self.last_map, self.evidence = nn.Identity(), evidence

    def forward(self, pixels: Tensor) -> Tensor:
        with devices.autocast(pixels.device):
            pooled = self.backbone.pool(self.last_map(self.backbone(pixels)))
        return self.evidence(pooled.float())


def _last_attention_block(model: Any) -> Any:
    """The last block of a transformer with a class token; None for any other model."""
    blocks = [block for block in getattr(model, "blocks", ()) if hasattr(block, "norm1")]
    has_class_token = getattr(model, "cls_token", None) is not None
    return blocks[-1] if blocks and has_class_token else None
