"""From what the user asked for to full settings, and to the photos as training may see them."""

import os
from collections.abc import Sequence
from typing import Any

import pandas as pd
import torch

from hrn import devices
from hrn.config import RECIPES, Config, recipe_defaults
from hrn.data.collection import Collection
from hrn.data.read import read_collection
from hrn.data.relabel import relabel, settle_single_leaves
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
    if recipe == "auto":
        recipe = "finetune" if devices.can_finetune(device) else "frozen"
    defaults = {"self_training": method.self_trains, "recipe": recipe}
    defaults |= recipe_defaults(recipe, wanted, on_gpu=device.type == "cuda")
    if recipe == "frozen":
        defaults |= method.defaults
    return Config.from_dict(defaults | given), device


def without_objects(settings: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings that are given and that a config can hold; and tables and trees in memory."""
    objects = {k: v for k, v in settings.items() if isinstance(v, pd.DataFrame | Taxonomy)}
    return {k: v for k, v in settings.items() if v is not None and k not in objects}, objects


def read_photos(config: Config, **in_memory: Any) -> Collection:
    """The photos that `config` names, with their full labels.

    `in_memory` may hold `data` or `taxonomy` as objects.
    """
    names = ("dataset", "data", "taxonomy", "levels", "test_fraction", "seed")
    return read_collection(**{name: getattr(config, name) for name in names} | in_memory)


def as_training_sees(collection: Collection, config: Config) -> Collection:
    """The photos after relabelling. The labels that it hides go no further than this."""
    coarser = relabel(collection, config.relabel, config.seed, config.degrade)
    if coarser.tree.at_leaf(coarser.split("train").nodes).sum() < 2:
        raise HrnError(
            "Fewer than two training photos have a leaf label. Label more, or lower --relabel."
        )
    return settle_single_leaves(coarser) if coarser.complete and not config.spatial else coarser


def _plain(name: str, value: Any) -> Any:
    """A setting as `config.json` holds it, meaning the same from any working folder."""
    if name in ("data", "taxonomy") and isinstance(value, str | os.PathLike):
        path = user_path(value)
        return str(path.absolute() if name == "data" or path.is_file() else value)
    if name == "levels" and isinstance(value, Sequence) and not isinstance(value, str):
        return ",".join(value)
    if isinstance(value, torch.device):
        return str(value)
    return value.item() if hasattr(value, "item") else value
