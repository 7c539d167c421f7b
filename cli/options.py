"""The flags that several commands share, so that each means the same everywhere."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option


def _data(text: str, *names: str, **settings: Any) -> Any:
    return Option(*names, help=text, rich_help_panel="Photos", show_default=False, **settings)


def _graph(text: str, **settings: Any) -> Any:
    return Option(help=text, rich_help_panel="CNN2Graph", show_default=False, **settings)


def given(**flags: Any) -> dict[str, Any]:
    """The flags that the user typed. The library fills in the others."""
    return {name: value for name, value in flags.items() if value is not None}


Dataset = Annotated[str | None, _data("A benchmark: cub, aircraft or cars.", metavar="NAME")]
Data = Annotated[Path | None, _data("Your photos: a label table or a folder.", metavar="PATH")]
Taxonomy = Annotated[
    str | None, _data("The tree: a file, or a built-in name.", metavar="FILE|NAME")
]
Levels = Annotated[str | None, _data("The levels, coarse to fine.", metavar="A,B,C")]
TestFraction = Annotated[
    float | None,
    _data("The share to hold out when the data names no split (default 0.2).", metavar="F"),
]
Boxes = Annotated[
    Path | None, _data("MegaDetector's output. Each box becomes a sample.", metavar="FILE.json")
]
KeepNames = Annotated[
    str | None, _data("Names such as 'unknown' that are real classes.", metavar="A,B")
]
SkipUnreadable = Annotated[
    bool | None, _data("Leave out the photos that cannot be read.", "--skip-unreadable")
]
Relabel = Annotated[
    float | None, _data("The share of leaf labels to replace by their parent.", metavar="R")
]
Degrade = Annotated[bool | None, _data("Relabelled photos also lose resolution.", "--degrade")]

Recipe = Annotated[
    str | None, Option(help="auto (default), frozen, finetune or paper.", metavar="NAME")
]
SelfTraining = Annotated[
    bool | None,
    Option(help="Infer the leaves of coarse-labelled photos (default: on, but not for flat)."),
]
CoarsePolicy = Annotated[
    str | None,
    Option(help="How baselines treat the nodes under a coarse label.", metavar="masked|negative"),
]
LearningRate = Annotated[float | None, Option(help="The head's learning rate.", metavar="RATE")]
BackboneRate = Annotated[float | None, Option(help="The backbone's learning rate.", metavar="RATE")]
Aggregator = Annotated[str | None, _graph("How messages are joined.", metavar="concat|max")]
Anchors = Annotated[int | None, _graph("Training photos attended to, per leaf.", metavar="N")]
Proxies = Annotated[int | None, _graph("Learned vectors attended to, per leaf.", metavar="N")]
SelfLoop = Annotated[bool | None, _graph("Let the photo's own features reach the classifier.")]

Model = Annotated[
    Path | None,
    Option(help="A run folder or model file (default: the newest run).", metavar="RUN"),
]
Backbone = Annotated[
    str | None,
    Option(help="auto (default), or timm or open_clip names joined by +.", metavar="NAME"),
]
Letterbox = Annotated[bool | None, Option(help="Pad photos to a square, and do not stretch them.")]
Averaging = Annotated[str | None, Option(help="Views to average.", metavar="none|flips|turns")]
SecondLook = Annotated[bool | None, Option(help="Find the subject, and encode a crop of it.")]
ImageSize = Annotated[int | None, Option(help="The network's input side, in pixels.", metavar="N")]
Epochs = Annotated[int | None, Option(help="Passes over the training photos.", metavar="N")]
BatchSize = Annotated[int | None, Option(help="Photos per step.", metavar="N")]
Seed = Annotated[int | None, Option(help="Seeds every random choice (default 0).", metavar="N")]
Device = Annotated[
    str | None, Option(help="cpu, cuda, cuda:1 or mps (default: a GPU if any).", metavar="NAME")
]
Json = Annotated[bool, Option("--json", help="Print JSON in place of a table.")]
