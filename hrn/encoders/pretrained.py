"""The encoder that a run's settings name, with its published weights."""

from dataclasses import replace
from functools import cache

import torch

from hrn.config import AUTO, BASE_VIT, SIGLIP, SMALL_VIT, Config
from hrn.encoders import clip
from hrn.encoders.backbone import Backbone, pretrained_backbone, usable_size
from hrn.encoders.encoder import Encoder, Views
from hrn.errors import HrnError
from hrn.progress import log

_FURTHER_SIZE = 224
"""The input side of each backbone after the first, if it takes that."""
_GLANCE = {"cpu": 112, "cuda": 224}


def pretrained_encoder(config: Config, device: torch.device) -> Encoder[Backbone]:
    """For `--backbone auto`, the encoder that suits most photos, before labels narrow it."""
    config = spelled_out(config, device)
    first, *others = config.backbone.split("+")
    backbones = [pretrained_backbone(first, config.image_size, config.drop_path)]
    backbones += map(further_backbone, others)
    if config.recipe == "paper":
        resize = round(config.image_size * 550 / 448)
        spec = replace(backbones[0].spec, mean=[0.5] * 3, std=[0.5] * 3, resize=resize)
        backbones = [Backbone(backbones[0].model, spec)]
    if config.second_look and not backbones[0].attends:
        raise HrnError(
            f"--second-look needs a ViT with a class token, such as DINOv2, and '{first}' is none."
        )
    views = Views(bool(config.letterbox), config.averaging or "none", bool(config.second_look))
    if views.second_look:
        patch = backbones[0].model.patch_embed.patch_size[0]
        glance = min(config.image_size, _GLANCE.get(device.type, _GLANCE["cpu"]))
        views = replace(views, glance=glance // patch * patch)
    return Encoder([backbone.to_device(device) for backbone in backbones], views)


def further_backbone(name: str) -> Backbone:
    """One that stands beside the first, and is never trained."""
    return pretrained_backbone(name, usable_size(name, _FURTHER_SIZE))


def spelled_out(config: Config, device: torch.device) -> Config:
    """`config`, with all the backbones that `auto` chooses among in its place."""
    if config.backbone != AUTO:
        return config
    names = [BASE_VIT if device.type == "cuda" else SMALL_VIT]
    names += [SIGLIP] if _can_load(SIGLIP) else []
    return replace(config, backbone="+".join(names), second_look=config.second_look is not False)


@cache
def _can_load(name: str) -> bool:
    try:
        clip.download(name)
    except OSError as error:
        log.warning(
            f"{name} cannot be downloaded ({type(error).__name__}), so DINOv2 works alone and "
            "names are not read."
        )
        return False
    return True
