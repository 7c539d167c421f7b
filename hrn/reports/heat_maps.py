"""Where in a photo the evidence for a node lies, by the grad-cam package."""

from operator import itemgetter
from typing import Any

import numpy as np
import torch
from pytorch_grad_cam import GradCAM, HiResCAM
from torch import Tensor, nn

from hrn import devices
from hrn.models.losses import IMPOSSIBLE
from hrn.models.model import Model


@torch.inference_mode(False)
def heat_maps(model: Model, pixels: Tensor, features: Tensor, nodes: list[int]) -> np.ndarray:
    """[K, S, S] in 0 to 1, a map for each of `nodes`, over one photo's `pixels` [1, 3, S, S].

    The first backbone is mapped. The others keep their part of the photo's `features` [1, F].
    """
    evidence, pixels = _Evidence(model, features.clone(), nodes), pixels.clone()
    block = _last_attention_block(model.encoder.backbones[0].model)
    # A class token ignores the last block's patch outputs, so a ViT is read before that block.
    # Averaging its gradients over the photo, as Grad-CAM does, would lose where they fall.
    fork, layer = (block, block.norm1) if block else (evidence.last_map, evidence.last_map)
    kind = HiResCAM if block else GradCAM

    def copy_per_node(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        """Everything before this point runs once, and without gradients."""
        torch.set_grad_enabled(True)
        return torch.cat([inputs[0]] * len(nodes)).requires_grad_(), *inputs[1:]

    model.requires_grad_(False)
    cam = kind(
        evidence, [layer], lambda tensor: model.encoder.backbones[0].as_image(tensor).float()
    )
    with fork.register_forward_pre_hook(copy_per_node), torch.no_grad():
        try:
            return cam(pixels, [itemgetter(row) for row in range(len(nodes))])
        finally:
            cam.activations_and_grads.release()
            model.requires_grad_(True)


class _Evidence(nn.Module):
    """From pixels to the log-odds of each of some nodes."""

    def __init__(self, model: Model, features: Tensor, nodes: list[int]) -> None:
        super().__init__()
        self.model = model
        self.others = features[:, model.encoder.backbones[0].width :]
        self.last_map = nn.Identity()
        index = model.head.method.index
        self.inside = index.under(torch.tensor(nodes, device=model.device))

    def forward(self, pixels: Tensor) -> Tensor:
        """[B, K]"""
        backbone, method = self.model.encoder.backbones[0], self.model.head.method
        with devices.autocast(pixels.device):
            features = backbone.pool(self.last_map(backbone(pixels)))
        outputs = self.model.head(
            torch.cat([features, self.others.expand(len(features), -1)], dim=1).float()
        )
        logits = self.model.calibration.logits(method.index, method.evidence(outputs))[:, None]
        inside = logits.masked_fill(~self.inside, IMPOSSIBLE).logsumexp(dim=2)
        return inside - logits.masked_fill(self.inside, IMPOSSIBLE).logsumexp(dim=2)


def _last_attention_block(backbone: Any) -> Any:
    """The last block of a transformer with a class token; None for any other model."""
    blocks = [block for block in getattr(backbone, "blocks", ()) if hasattr(block, "norm1")]
    has_class_token = getattr(backbone, "cls_token", None) is not None
    return blocks[-1] if blocks and has_class_token else None
