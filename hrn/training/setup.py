"""From what the user asked for to full settings, and to the photos as training may see them."""

import os
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

import pandas as pd
import torch

from hrn import devices
from hrn.config import AUTO, RECIPES, Config, DataSettings, MethodOptions, flag, recipe_defaults
from hrn.data.collection import Collection
from hrn.data.read import read_collection
from hrn.data.relabel import relabel, settle_single_leaves
from hrn.encoders import clip
from hrn.encoders.backbone import usable_size
from hrn.errors import HrnError, unknown
from hrn.files import user_path
from hrn.models.methods import method_named
from hrn.taxonomy import Taxonomy


def resolve(**settings: Any) -> tuple[Config, torch.device]:
    """Fill in `settings`: the user's win over the method's, and those over the recipe's."""
    given = {name: _plain(name, value) for name, value in settings.items() if value is not None}
    if (recipe := given.pop("recipe", "auto")) not in RECIPES:
        raise unknown("recipe", str(recipe), RECIPES)
    wanted = Config.from_dict(given)
    method, device = method_named(wanted.method), devices.pick_device(wanted.device)
    if recipe == "auto" and not devices.can_finetune(device):
        recipe = "frozen"
    defaults: dict[str, Any] = {"self_training": method.self_trains, "recipe": recipe}
    defaults |= recipe_defaults(recipe, wanted, on_gpu=device.type == "cuda")
    if recipe == "frozen":
        defaults |= method.defaults
    config = Config.from_dict(defaults | given)
    if given.get("backbone", AUTO) != AUTO and "image_size" not in given:
        size = usable_size(config.backbone.split("+")[0], config.image_size)
        config = replace(config, image_size=size)
    return config, device


def ignored_settings(settings: dict[str, Any]) -> list[str]:
    """The names among `settings` that their recipe or method would take no notice of."""
    given = [name for name, value in settings.items() if value is not None]
    config, _ = resolve(**settings | {"image_size": settings.get("image_size") or 224})
    idle = {field.name for field in fields(MethodOptions)} - {*method_named(config.method).options}
    if not config.tunes_backbone:
        idle |= {"drop_path"}
    if config.recipe == "paper":
        idle |= {"letterbox", "averaging", "second_look", "shrinkage"}
    if not config.self_training:
        idle |= {"self_training_shrinkage"}
    if config.epochs and not config.tunes_backbone:
        idle |= {"steps"}
    if config.dataset:
        idle |= {"test_fraction", "boxes", "keep_names", "skip_unreadable"}
    return [name for name in given if name in idle]


def refuse_ignored(settings: dict[str, Any]) -> None:
    if ignored := ignored_settings(settings):
        raise HrnError(
            f"{', '.join(map(flag, ignored))} would have no effect with this data, recipe and "
            "method. Leave it out."
        )


def without_objects(settings: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings that are given and that a config can hold; and tables and trees in memory."""
    objects = {k: v for k, v in settings.items() if isinstance(v, pd.DataFrame | Taxonomy)}
    return {k: v for k, v in settings.items() if v is not None and k not in objects}, objects


def read_photos(config: Config, **in_memory: Any) -> Collection:
    """The photos that `config` names, with their full labels.

    `in_memory` may hold `data` or `taxonomy` as objects.
    """
    names = {field.name for field in fields(DataSettings)} - {"relabel", "degrade"} | {"seed"}
    given = {name: value for name in names if (value := getattr(config, name)) is not None}
    if not config.skip_unreadable:
        del given["skip_unreadable"]
    return read_collection(**given | in_memory)


def as_training_sees(collection: Collection, config: Config) -> Collection:
    """The photos after relabelling. The labels that it hides go no further than this."""
    coarser = relabel(collection, config.relabel, config.seed, config.degrade)
    if coarser.tree.at_leaf(coarser.split("train").nodes).sum() < 2 and not _reads_names(config):
        raise HrnError(
            "Fewer than two training photos have a leaf label. Label more, or lower --relabel. "
            "The default backbone and method can also learn from the taxonomy's names alone."
        )
    return (
        settle_single_leaves(coarser) if coarser.complete and config.recipe != "paper" else coarser
    )


def _reads_names(config: Config) -> bool:
    backbones = config.backbone.split("+")
    return config.self_training and (backbones == [AUTO] or any(map(clip.is_clip, backbones)))


def _plain(name: str, value: Any) -> Any:
    """A setting as `config.json` holds it, meaning the same from any working folder."""
    if name in ("data", "taxonomy", "boxes") and isinstance(value, str | os.PathLike):
        path = user_path(value)
        return str(path.absolute() if name != "taxonomy" or path.is_file() else value)
    if (
        name in ("levels", "keep_names")
        and isinstance(value, Sequence)
        and not isinstance(value, str)
    ):
        return ",".join(value)
    if isinstance(value, torch.device):
        return str(value)
    return value.item() if hasattr(value, "item") else value
