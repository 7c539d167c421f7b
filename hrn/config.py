"""A run's settings: small validated groups, which `Config` joins under flat names.

A recipe is a set of defaults for them.
"""

import math
from dataclasses import asdict, fields, replace
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import ConfigDict, Field, ValidationError, model_validator
from pydantic.dataclasses import dataclass
from pydantic_core import ErrorDetails

from hrn.errors import HrnError, unknown

AUTO = "auto"
SMALL_VIT = "vit_small_patch14_reg4_dinov2.lvd142m"
BASE_VIT = "vit_base_patch14_reg4_dinov2.lvd142m"
SIGLIP = "hf-hub:timm/ViT-B-16-SigLIP2"

Recipe = Literal["auto", "frozen", "finetune", "paper"]
RECIPES = get_args(Recipe)
Averaging = Literal["none", "flips", "turns"]
Share = Annotated[float, Field(ge=0, le=1)]
Rate = Annotated[float, Field(ge=0, le=10**6)]
Shrinkage = Annotated[float, Field(ge=0.001, le=1)]
PerLeaf = Annotated[int, Field(ge=1, le=100)]


def flag(name: str) -> str:
    """The command line's spelling of a setting."""
    return "--" + name.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A frozen group of settings. Wrong values raise one `HrnError` that names each flag."""

    __pydantic_config__ = ConfigDict(strict=True, extra="forbid")

    @model_validator(mode="wrap")
    @classmethod
    def _explain(cls, given: Any, validate: Any) -> Self:
        try:
            return validate(given)
        except ValidationError as error:
            raise HrnError("\n".join(map(cls._describe, error.errors()))) from None

    @classmethod
    def _describe(cls, problem: ErrorDetails) -> str:
        name, value = str(problem["loc"][0]), problem["input"]
        if problem["type"] == "unexpected_keyword_argument":
            return str(unknown("setting", name, [field.name for field in fields(cls)]))
        if problem["type"] == "literal_error":
            choices = problem["ctx"]["expected"].split("'")[1::2]
            return str(unknown(name.replace("_", " "), str(value), choices))
        return f"{flag(name)} {problem['msg'].removeprefix('Input ')}, not {value!r}."

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, settings: dict[str, Any]) -> Self:
        return cls(**settings)


@dataclass(frozen=True, kw_only=True)
class DataSettings(Settings):
    """Which photos are read, and how their labels are changed for an experiment."""

    dataset: Literal["cub", "aircraft", "cars"] | None = None
    data: str | None = None
    taxonomy: str | None = None
    levels: str | None = None
    """The levels' names, coarse to fine, joined by commas."""
    boxes: str | None = None
    """A MegaDetector file, whose boxes become the samples."""
    keep_names: str | None = None
    """Names such as `unknown` that are real classes, joined by commas."""
    skip_unreadable: bool = False
    test_fraction: Annotated[float, Field(ge=0, le=0.9)] = 0.2
    relabel: Share = 0.0
    """The share of each leaf's training photos that get its parent as their label."""
    degrade: bool = False
    """Whether relabelled photos also lose resolution."""


@dataclass(frozen=True, kw_only=True)
class EncoderSettings(Settings):
    """How photos become features. `--backbone auto` chooses what is left at None."""

    backbone: str = AUTO
    """`auto`, a timm or open_clip name, or several joined by `+`."""
    image_size: Annotated[int, Field(ge=28, le=2048)] = 308
    """The first backbone's input side. `auto` may take three quarters of it."""
    letterbox: bool | None = None
    """Whether a photo is padded to a square, and not stretched."""
    averaging: Averaging | None = None
    """Features are averaged over a photo's mirror images, or over its quarter turns."""
    second_look: bool | None = None
    """Whether a subject that does not fill the photo is cropped and encoded again."""
    drop_path: Annotated[float, Field(ge=0, le=0.9)] = 0.0


@dataclass(frozen=True, kw_only=True)
class Optimisation(Settings):
    """The training loop's settings."""

    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    epochs: Annotated[int, Field(ge=1, le=100_000)] | None = None
    """Passes over the training photos. Without it, as many as make `steps` steps."""
    steps: Annotated[int, Field(ge=1, le=10**9)] = 100
    batch_size: Annotated[int, Field(ge=2, le=65_536)] = 256
    optimizer: Literal["adamw", "sgd"] = "adamw"
    learning_rate: Rate = 3e-3
    backbone_rate: Rate = 0.0
    """The backbone's learning rate. At 0 it is frozen."""
    weight_decay: Share = 0.01
    schedule: Literal["warm-cosine", "cosine", "step"] = "warm-cosine"
    label_smoothing: Share = 0.0
    noise: Annotated[float, Field(ge=0, le=100)] = 1.0
    """Noise added to features in training, as a multiple of their spread within a leaf."""

    @property
    def tunes_backbone(self) -> bool:
        return self.backbone_rate > 0

    def epochs_for(self, photos: int) -> int:
        return self.epochs or max(3, math.ceil(self.steps / max(1, photos // self.batch_size)))


@dataclass(frozen=True, kw_only=True)
class MethodOptions(Settings):
    """Settings that only some methods read. Each names its own in `Method.options`."""

    coarse_policy: Literal["masked", "negative"] = "masked"
    """What a per-node loss makes of the nodes under a coarse label: nothing, or negatives."""
    aggregator: Literal["concat", "max"] = "concat"
    """How an attending head joins what it drew from anchors and from proxies."""
    anchors: PerLeaf = 1
    """Training photos per leaf that it attends to."""
    proxies: PerLeaf = 1
    """Learned vectors per leaf that it attends to."""
    self_loop: bool = True
    """Whether it also sees the photo's own features."""


@dataclass(frozen=True, kw_only=True)
class HeadSettings(MethodOptions, Optimisation):
    """All that a method and its fit read."""

    recipe: Recipe = "frozen"
    method: str = "hrn"
    self_training: bool = True
    """Whether leaves are inferred for photos without one, and learned from."""
    shrinkage: Shrinkage = 0.3
    """How far the neck shrinks the covariance within leaves to a sphere."""
    self_training_shrinkage: Shrinkage = 0.06
    """The same in self-training, which has no head to learn the rest."""

    @property
    def spatial(self) -> bool:
        """Whether a method reads the backbone's map at the paper's sizes, with no neck between."""
        return self.recipe == "paper"

    def for_head(self, method_defaults: dict[str, Any]) -> Self:
        """The settings that fit a head on fixed features, before and after fine-tuning."""
        if self.spatial or not self.tunes_backbone:
            return self
        return replace(self, **Optimisation(seed=self.seed).to_dict() | method_defaults)


@dataclass(frozen=True, kw_only=True)
class Config(HeadSettings, EncoderSettings, DataSettings):
    """The settings of one run."""

    device: str | None = None

    def __post_init__(self) -> None:
        if self.degrade and self.relabel == 0:
            raise HrnError("--degrade acts on relabelled photos, so it needs --relabel above 0.")
        if self.recipe == "paper" and not self.tunes_backbone:
            raise HrnError("The paper recipe trains everything, so --backbone-rate cannot be 0.")
        if self.recipe == "paper" and (self.backbone == AUTO or "+" in self.backbone):
            raise HrnError("The paper recipe takes one --backbone, by its name.")


def recipe_defaults(recipe: str, wanted: Config, on_gpu: bool) -> dict[str, Any]:
    """What `recipe` sets. `wanted` holds the user's choices, which some of it follows."""
    if recipe == "frozen":
        return {"image_size": 448 if on_gpu else 224 if wanted.backbone == AUTO else 308}
    if recipe in ("auto", "finetune"):
        # A network trained on ImageNet's labels has further to go than one trained on the web.
        near = any(word in wanted.backbone.lower() for word in (AUTO, "dino", "clip", "siglip"))
        return _FINETUNE | ({} if near else _FINETUNE_FURTHER)
    paper = _PAPER | ({"taxonomy": "cub-paper"} if wanted.dataset == "cub" else {})
    if wanted.relabel == 0.9 and wanted.dataset:
        rate, batch_size = (1e-3, 32) if wanted.dataset == "cars" else (1e-4, 8)
        paper |= {"epochs": 100, "batch_size": batch_size, "schedule": "step"}
        paper |= {"learning_rate": rate, "backbone_rate": rate}
    return paper


_FINETUNE = {
    "image_size": 448,
    "epochs": 6,
    "batch_size": 32,
    "learning_rate": 3e-4,
    "backbone_rate": 1e-5,
    "weight_decay": 0.05,
    "label_smoothing": 0.1,
    "drop_path": 0.1,
    "noise": 0.0,
    # Tuned features lie closer together on the training photos than they will on new ones.
    "shrinkage": 0.5,
    "self_training_shrinkage": 0.5,
}
_FINETUNE_FURTHER = {
    "epochs": 20,
    "learning_rate": 1e-3,
    "backbone_rate": 1e-4,
    "drop_path": 0.0,
    "shrinkage": 0.9,
    "self_training_shrinkage": 0.9,
}
_PAPER = {
    "backbone": "resnet50.tv_in1k",
    "image_size": 448,
    "self_training": False,
    "coarse_policy": "negative",
    "epochs": 200,
    "batch_size": 8,
    "optimizer": "sgd",
    "learning_rate": 2e-3,
    "backbone_rate": 2e-4,
    "weight_decay": 5e-4,
    "schedule": "cosine",
    "noise": 0.0,
}
