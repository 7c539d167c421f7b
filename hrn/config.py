"""Every setting of a run, in one frozen dataclass. A recipe is a set of its defaults."""

import math
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Self

from hrn.errors import HrnError, unknown

RECIPES = ("auto", "frozen", "finetune", "paper")
SMALL_VIT = "vit_small_patch14_reg4_dinov2.lvd142m"
BASE_VIT = "vit_base_patch14_reg4_dinov2.lvd142m"


@dataclass(frozen=True)
class Config:
    """The settings of one run. The defaults here are those of the frozen recipe on a CPU."""

    dataset: str | None = None
    data: str | None = None
    taxonomy: str | None = None
    levels: str | None = None
    """The levels' names, coarse to fine, joined by commas."""
    test_fraction: float = 0.2
    relabel: float = 0.0
    """The share of each leaf's training photos that get its parent as their label."""
    degrade: bool = False
    """Whether relabelled photos also lose resolution."""

    recipe: str = "frozen"
    method: str = "hrn"
    backbone: str = SMALL_VIT
    image_size: int = 308
    self_training: bool = True
    """Whether leaves are inferred for photos without one, and learned from."""
    coarse_policy: str = "masked"
    """What a per-node loss makes of the nodes under a coarse label: nothing, or negatives."""
    seed: int = 0
    device: str | None = None

    epochs: int | None = None
    """Passes over the training photos. Without it, as many as make `steps` steps."""
    steps: int = 100
    batch_size: int = 256
    optimizer: str = "adamw"
    learning_rate: float = 3e-3
    backbone_rate: float = 0.0
    """The backbone's learning rate. At 0 it is frozen, and its features are cached."""
    weight_decay: float = 0.01
    schedule: str = "warm-cosine"
    label_smoothing: float = 0.0
    noise: float = 1.0
    """Noise added to features in training, as a multiple of their spread within a leaf."""
    shrinkage: float = 0.3
    """How far the neck takes that spread for a sphere. The head learns the rest of its shape."""
    self_training_shrinkage: float = 0.06
    """The same in self-training, whose Whitening have no head after them."""
    drop_path: float = 0.0

    aggregator: str = "concat"
    """How a CNN2Graph head joins what it drew from anchors and from proxies."""
    anchors: int = 1
    """Training photos per leaf that a CNN2Graph head attends to."""
    proxies: int = 1
    """Learned vectors per leaf that a CNN2Graph head attends to."""
    self_loop: bool = True
    """Whether a CNN2Graph head also sees the photo's own features."""

    def __post_init__(self) -> None:
        problems = [p for field in fields(self) if (p := _problem(field.name, field.type, self))]
        if self.degrade and self.relabel == 0:
            problems.append("--degrade acts on relabelled photos, so it needs --relabel above 0.")
        if self.spatial and not self.tunes_backbone:
            problems.append("The paper recipe trains everything, so --backbone-rate cannot be 0.")
        if problems:
            raise HrnError("\n".join(problems))

    @property
    def spatial(self) -> bool:
        """Whether a method reads the backbone's map at the paper's sizes, with no neck between."""
        return self.recipe == "paper"

    @property
    def tunes_backbone(self) -> bool:
        return self.backbone_rate > 0

    def epochs_for(self, photos: int) -> int:
        return self.epochs or max(3, math.ceil(self.steps / max(1, photos // self.batch_size)))

    def for_head(self, method_defaults: dict[str, Any]) -> Self:
        """The settings that fit a head on fixed features, before and after fine-tuning."""
        if self.spatial or not self.tunes_backbone:
            return self
        frozen = {name: getattr(Config, name) for name in _OPTIMISATION}
        return replace(self, **frozen | method_defaults)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, settings: dict[str, Any]) -> Self:
        names = [field.name for field in fields(cls)]
        if wrong := [name for name in settings if name not in names]:
            raise HrnError("\n".join(str(unknown("setting", name, names)) for name in wrong))
        return cls(**settings)


def recipe_defaults(recipe: str, wanted: Config, on_gpu: bool) -> dict[str, Any]:
    """What `recipe` sets. `wanted` holds the user's choices, which some of it follows."""
    if recipe == "frozen":
        return {"backbone": BASE_VIT, "image_size": 448} if on_gpu else {}
    if recipe == "finetune":
        # A network trained on ImageNet's labels has further to go than a self-supervised one.
        near = "dino" in wanted.backbone
        return _FINETUNE | ({} if near else _FINETUNE_FURTHER)
    paper = _PAPER | ({"taxonomy": "cub-paper"} if wanted.dataset == "cub" else {})
    if wanted.relabel == 0.9 and wanted.dataset:
        rate, batch_size = (1e-3, 32) if wanted.dataset == "cars" else (1e-4, 8)
        paper |= {"epochs": 100, "batch_size": batch_size, "schedule": "step"}
        paper |= {"learning_rate": rate, "backbone_rate": rate}
    return paper


_FINETUNE = {
    "backbone": BASE_VIT,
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
_OPTIMISATION = (
    *("epochs", "steps", "batch_size", "optimizer", "learning_rate", "backbone_rate"),
    *("weight_decay", "schedule", "label_smoothing", "noise"),
)

_CHOICES = {
    "dataset": ("cub", "aircraft", "cars"),
    "recipe": RECIPES,
    "coarse_policy": ("masked", "negative"),
    "aggregator": ("concat", "max"),
    "optimizer": ("adamw", "sgd"),
    "schedule": ("warm-cosine", "cosine", "step"),
}
_RANGES = {
    "test_fraction": (0, 0.9),
    "relabel": (0, 1),
    "image_size": (28, 2048),
    "seed": (0, 2**32 - 1),
    "epochs": (1, 100_000),
    "steps": (1, 10**9),
    "batch_size": (2, 65_536),
    "learning_rate": (0, 10**6),
    "backbone_rate": (0, 10**6),
    "weight_decay": (0, 1),
    "label_smoothing": (0, 1),
    "noise": (0, 100),
    "shrinkage": (0.001, 1),
    "self_training_shrinkage": (0.001, 1),
    "anchors": (1, 100),
    "proxies": (1, 100),
    "drop_path": (0, 0.9),
}


def _problem(name: str, kind: Any, config: Config) -> str | None:
    value, flag = getattr(config, name), "--" + name.replace("_", "-")
    accepted = int | float if kind is float else kind
    if not isinstance(value, accepted) or isinstance(value, bool) != (kind is bool):
        return f"{flag} takes {getattr(kind, '__name__', kind)}, not {value!r}."
    if value is not None and name in _CHOICES and value not in _CHOICES[name]:
        return str(unknown(name.replace("_", " "), str(value), _CHOICES[name]))
    if value is not None and name in _RANGES and not _RANGES[name][0] <= value <= _RANGES[name][1]:
        return f"{flag} must be between {_RANGES[name][0]} and {_RANGES[name][1]}, not {value}."
    return None
