"""`hrn sweep`."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, BadParameter, Option

from hrn.errors import HrnError, printable

from . import options
from .output import out as console
from .output import print_json, print_table, records

if TYPE_CHECKING:
    from hrn_evaluation.sweep import Sweep

_MOST_CELLS_LISTED = 20


def _several(text: str, metavar: str, kind: Callable[[str], Any] = str) -> Any:
    """A flag of `hrn train` that takes a comma list here."""

    def parse(value: str) -> list[Any]:
        whole = kind is Path and Path(value).exists()  # a path may hold a comma
        parts = [value] if whole else [part.strip() for part in value.split(",") if part.strip()]
        try:
            return list(map(kind, parts))
        except ValueError:
            wanted = "whole numbers" if kind is int else "numbers"
            raise BadParameter(f"Give {wanted} joined by commas, not {value!r}.") from None

    return Option(help=text, metavar=f"{metavar},...", parser=parse, rich_help_panel="Comma lists")


def sweep(
    experiment: Annotated[
        str | None,
        Argument(
            help="A TOML file, or table1 to table8, baselines, ablations or degradation.",
            metavar="[NAME|FILE.toml]",
        ),
    ] = None,
    dataset: Annotated[Any, _several("Benchmarks: cub, aircraft, cars.", "NAME")] = None,
    data: Annotated[Any, _several("Label tables or folders of photos.", "PATH", Path)] = None,
    method: Annotated[Any, _several("Methods (default hrn).", "NAME")] = None,
    relabel: Annotated[Any, _several("Shares of leaf labels to replace.", "R", float)] = None,
    seed: Annotated[Any, _several("Seeds (default 0).", "N", int)] = None,
    recipe: Annotated[Any, _several("auto (default), frozen, finetune, paper.", "NAME")] = None,
    backbone: Annotated[
        Any, _several("auto (default), or timm or open_clip names.", "NAME")
    ] = None,
    image_size: Annotated[Any, _several("Input sides, in pixels.", "N", int)] = None,
    averaging: Annotated[Any, _several("none, flips, turns.", "NAME")] = None,
    epochs: Annotated[Any, _several("Passes over the training photos.", "N", int)] = None,
    batch_size: Annotated[Any, _several("Photos per step.", "N", int)] = None,
    learning_rate: Annotated[Any, _several("The head's learning rates.", "RATE", float)] = None,
    backbone_rate: Annotated[Any, _several("The backbone's learning rates.", "RATE", float)] = None,
    coarse_policy: Annotated[Any, _several("masked, negative.", "NAME")] = None,
    aggregator: Annotated[Any, _several("For CNN2Graph: concat, max.", "NAME")] = None,
    anchors: Annotated[Any, _several("For CNN2Graph: photos per leaf.", "N", int)] = None,
    proxies: Annotated[Any, _several("For CNN2Graph: learned vectors per leaf.", "N", int)] = None,
    letterbox: options.Letterbox = None,
    second_look: options.SecondLook = None,
    self_loop: options.SelfLoop = None,
    taxonomy: options.Taxonomy = None,
    levels: options.Levels = None,
    boxes: options.Boxes = None,
    keep_names: options.KeepNames = None,
    skip_unreadable: options.SkipUnreadable = None,
    test_fraction: options.TestFraction = None,
    degrade: options.Degrade = None,
    self_training: options.SelfTraining = None,
    device: options.Device = None,
    out: Annotated[
        Path | None, Option(help="Its folder (default: one in runs/sweeps/).", metavar="FOLDER")
    ] = None,
    json: options.Json = False,
) -> None:
    """Train and score every combination of some settings, and make tables of the results.

    Flags win over an experiment's settings. The same command again goes on where it stopped.

    Example: hrn sweep --dataset cub --method hrn,chang --relabel 0,0.5,0.9 --seed 0,1,2
    """
    flags = options.given(**locals())
    del flags["json"]

    from hrn_evaluation import sweep as library

    outcome = library.sweep(**flags)
    if json:
        print_json(records(outcome.results))
    else:
        _print_tables(outcome)
    if outcome.failures:
        raise HrnError(_failures(outcome))


def _print_tables(outcome: "Sweep") -> None:
    for table in outcome.tables:
        console.out(f"\n{printable(table.title)}", style="bold")
        console.out(f"{printable(table.note).replace('Bold:', 'Starred:')}\n")
        header, *rows = table.rows(bold="*{}")
        print_table(header, rows, table.text.index.nlevels)


def _failures(outcome: "Sweep") -> str:
    """Each reason once, above the cells that it stopped."""
    stopped = defaultdict(list)
    for cell, reason in outcome.failures:
        stopped[reason].append(f"  {cell}")
    total = len(outcome.failures) + len(outcome.finished)
    lines = [f"{len(outcome.failures)} of {total} cells failed. The same command tries them again."]
    for reason, cells in stopped.items():
        lines += [reason, *cells[:_MOST_CELLS_LISTED]]
        if len(cells) > _MOST_CELLS_LISTED:
            lines.append(f"  and {len(cells) - _MOST_CELLS_LISTED} more")
    return "\n".join(lines)
