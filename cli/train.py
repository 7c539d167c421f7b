"""`hrn train` and `hrn evaluate`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from . import options
from .output import out as console
from .output import percent, print_json, print_table


def train(
    dataset: options.Dataset = None,
    data: options.Data = None,
    taxonomy: options.Taxonomy = None,
    levels: options.Levels = None,
    boxes: options.Boxes = None,
    keep_names: options.KeepNames = None,
    skip_unreadable: options.SkipUnreadable = None,
    test_fraction: options.TestFraction = None,
    relabel: options.Relabel = None,
    degrade: options.Degrade = None,
    recipe: options.Recipe = None,
    method: Annotated[
        str | None, Option(help="hrn (default), flat, or another method.", metavar="NAME")
    ] = None,
    backbone: options.Backbone = None,
    image_size: options.ImageSize = None,
    letterbox: options.Letterbox = None,
    averaging: options.Averaging = None,
    second_look: options.SecondLook = None,
    epochs: options.Epochs = None,
    batch_size: options.BatchSize = None,
    learning_rate: options.LearningRate = None,
    backbone_rate: options.BackboneRate = None,
    self_training: options.SelfTraining = None,
    coarse_policy: options.CoarsePolicy = None,
    aggregator: options.Aggregator = None,
    anchors: options.Anchors = None,
    proxies: options.Proxies = None,
    self_loop: options.SelfLoop = None,
    seed: options.Seed = None,
    device: options.Device = None,
    out: Annotated[
        Path | None, Option(help="The run folder (default: a new one in runs/).", metavar="RUN")
    ] = None,
    resume: Annotated[
        bool, Option("--resume", help="Go on with --out, or with the newest unfinished run.")
    ] = False,
    json: options.Json = False,
) -> None:
    """Train a model, score it on the test split, and save the run.

    Example: hrn train --dataset cub --relabel 0.5
    """
    flags = options.given(**locals())
    del flags["json"]

    from hrn import distributed
    from hrn.training import run

    classifier = run.train(**flags)
    if distributed.rank() == 0 and (metrics := classifier.metrics):
        (print_json if json else print_metrics)(metrics)


def evaluate(
    model: options.Model = None,
    dataset: options.Dataset = None,
    data: options.Data = None,
    levels: options.Levels = None,
    boxes: options.Boxes = None,
    keep_names: options.KeepNames = None,
    skip_unreadable: options.SkipUnreadable = None,
    device: options.Device = None,
    json: options.Json = False,
) -> None:
    """Score a saved model on its test split, or on other labelled photos.

    Example: hrn evaluate --model runs/birds --data new-season.csv
    """
    from hrn import distributed
    from hrn.inference.classifier import load

    reading = options.given(boxes=boxes, keep_names=keep_names, skip_unreadable=skip_unreadable)
    metrics = load(model, device).evaluate(data, dataset=dataset, levels=levels, **reading)
    if distributed.rank() == 0:
        (print_json if json else print_metrics)(metrics)


def print_metrics(metrics: dict[str, Any]) -> None:
    if not metrics["photos"]:
        console.out("No photo was held out, so there is nothing to score.")
        return
    print_table(
        ["level", "OA %", "mAP %", "photos"],
        (
            [level["name"], percent(level["oa"]), percent(level["map"]), f"{level['count']:,}"]
            for level in metrics["levels"]
        ),
    )
    figures = {
        "AU(PRC)": metrics["auprc"],
        "full path": metrics["full_path_accuracy"],
        "inconsistency": metrics["inconsistency"],
        "calibration error": metrics["calibration_error"],
    }
    known = (f"{name} {value:.3f}" for name, value in figures.items() if value is not None)
    console.out("\n" + ", ".join(known))
