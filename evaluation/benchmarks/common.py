"""What the accuracy benchmarks share: their arguments, their runs and their tables."""

import argparse
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
import torch
from rich.console import Console

from hrn.config import SMALL_VIT, Config
from hrn.data.collection import Collection
from hrn.data.read import read_collection
from hrn.encoders.backbone import Backbone
from hrn.encoders.encoder import Encoder
from hrn.encoders.pretrained import pretrained_encoder
from hrn.models.model import Model
from hrn.training.recipes import Trained, fit_model
from hrn.training.setup import as_training_sees, resolve

BENCHMARKS = ("cub", "aircraft", "cars")
LIGHT: dict[str, Any] = {"backbone": SMALL_VIT, "image_size": 168, "second_look": True}


def arguments(description: str | None, any_encoder: bool = True) -> argparse.ArgumentParser:
    """Without `any_encoder`, the benchmark names its own and refuses the flags for one."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", nargs="+", help="benchmarks' names, label tables or folders")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument(
        "--validate",
        action="store_true",
        help="score a fifth of the training photos in place of the test split, to choose settings",
    )
    if not any_encoder:
        return parser
    parser.add_argument(
        "--light",
        dest="encoder",
        action="store_const",
        const=LIGHT,
        default={},
        help="in place of --backbone auto, the cheapest encoder that it can choose",
    )
    parser.add_argument(
        "--backbone",
        dest="encoder",
        default={},
        type=lambda name: {"backbone": name, "image_size": 224},
    )
    return parser


def photos(data: str, seed: int = 0, validate: bool = False) -> Collection:
    """With `validate`, the test split is dropped and the seed picks a fold to stand in for it."""
    if not validate:
        return _read(data)
    train = _read(data).split("train")
    shuffled = train.table.sample(frac=1, random_state=0)
    turn = shuffled.groupby("node").cumcount().sort_index()
    split = np.where(turn % 5 == seed % 5, "test", "train")
    return replace(train, table=train.table.assign(split=split))


def trained(collection: Collection, **settings: Any) -> Trained:
    """What `hrn train` makes of these photos."""
    config, device = resolve(**settings)
    encoder = _encoder(config.backbone, config.image_size, config.second_look, device)
    if config.tunes_backbone or config.letterbox or config.averaging:
        encoder = pretrained_encoder(config, device)
    return fit_model(as_training_sees(collection, config), config, encoder)


def frozen_model(collection: Collection, **settings: Any) -> Model:
    return trained(collection, recipe="frozen", **settings).model


def show(rows: Iterable[dict[str, Any]], by: Sequence[str], decimals: int = 1) -> None:
    """Print the mean over seeds of every other column, as a Markdown table."""
    means = pd.DataFrame(rows).groupby(list(by), sort=False).mean().reset_index()
    lines = [list(means.columns), ["---"] * means.shape[1]]
    for row in means.astype(object).to_numpy():
        figures = ("-" if np.isnan(value) else f"{value:.{decimals}f}" for value in row[len(by) :])
        lines.append([*map(str, row[: len(by)]), *figures])
    Console().out("".join(f"| {' | '.join(line)} |\n" for line in lines), highlight=False)


@cache
def _read(data: str) -> Collection:
    return read_collection(dataset=data) if data in BENCHMARKS else read_collection(data=data)


@cache
def _encoder(
    backbone: str, size: int, second_look: bool | None, device: torch.device
) -> Encoder[Backbone]:
    config = Config(backbone=backbone, image_size=size, second_look=second_look)
    return pretrained_encoder(config, device)
