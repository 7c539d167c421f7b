"""`hrn fewshot`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from . import options
from .output import out as console
from .output import percent, print_json, print_table


def _episode(text: str, *names: str, **settings: Any) -> Any:
    return Option(*names, help=text, rich_help_panel="Episodes", show_default=False, **settings)


def fewshot(
    dataset: options.Dataset = None,
    data: options.Data = None,
    taxonomy: options.Taxonomy = None,
    levels: options.Levels = None,
    boxes: options.Boxes = None,
    keep_names: options.KeepNames = None,
    skip_unreadable: options.SkipUnreadable = None,
    method: Annotated[
        str | None, Option(help="egnn (default), gnn or prototype.", metavar="NAME")
    ] = None,
    ways: Annotated[int | None, _episode("Classes per episode (default 5).", metavar="N")] = None,
    shots: Annotated[int | None, _episode("Supports per class (default 1).", metavar="K")] = None,
    labelled: Annotated[
        int | None, _episode("Shots per class that show their label (default: all).", metavar="K")
    ] = None,
    queries: Annotated[
        int | None, _episode("Photos to classify, in all classes together.", metavar="N")
    ] = None,
    test_ways: Annotated[
        int | None, _episode("Classes per test episode, if not --ways.", metavar="N")
    ] = None,
    siblings: Annotated[
        bool | None, _episode("Draw classes under one parent; hold out parents.", "--siblings")
    ] = None,
    episodes: Annotated[int | None, _episode("Test episodes (default 600).", metavar="N")] = None,
    active: Annotated[
        str | None, Option(help="gnn: ask for one hidden label.", metavar="learned|random")
    ] = None,
    transductive: Annotated[
        bool | None, Option(help="egnn: let the queries share one graph (default: on).")
    ] = None,
    layers: Annotated[int | None, Option(help="Graph layers (default 3).", metavar="N")] = None,
    head_start: Annotated[
        bool | None, Option(help="Start from the prototype solution (default: on).")
    ] = None,
    backbone: Annotated[
        str | None, Option(help="As for train, or conv4 to train end to end.", metavar="NAME")
    ] = None,
    image_size: options.ImageSize = None,
    letterbox: options.Letterbox = None,
    averaging: options.Averaging = None,
    second_look: options.SecondLook = None,
    steps: Annotated[int | None, Option(help="Training steps (default 150).", metavar="N")] = None,
    batch_size: Annotated[
        int | None, Option(help="Episodes per step (default 4).", metavar="N")
    ] = None,
    learning_rate: Annotated[
        float | None, Option(help="Adam's first rate (default 0.001).", metavar="RATE")
    ] = None,
    seed: options.Seed = None,
    device: options.Device = None,
    out: Annotated[
        Path | None, Option(help="The run folder (default: a new one in runs/).", metavar="RUN")
    ] = None,
    json: options.Json = False,
) -> None:
    """Learn to tell classes apart from a few photos, and test on leaves never seen.

    Example: hrn fewshot --dataset cub --method egnn --ways 5 --shots 1
    """
    flags = options.given(**locals())
    del flags["json"]

    from hrn.graphs.fewshot.run import fewshot as run

    (print_json if json else _print_scores)(run(**flags))


def _print_scores(metrics: dict[str, Any]) -> None:
    rows = [(metrics["method"], "")]
    rows += [("prototype", "prototype_")] * (metrics["method"] != "prototype")

    def figure(scores: dict[str, float], prefix: str) -> str:
        return f"{percent(scores[f'{prefix}accuracy'])} ± {percent(scores[f'{prefix}interval'])}"

    print_table(
        ["method", "even queries %", "uneven queries %"],
        ([name, figure(metrics, key), figure(metrics["uneven"], key)] for name, key in rows),
    )
    console.out(
        f"\n{metrics['ways']}-way {metrics['shots']}-shot on {len(metrics['classes']['test'])} "
        f"unseen leaves; {metrics['episodes']:,} episodes each, with 95% intervals."
    )
