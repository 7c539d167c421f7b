"""`hrn refine`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from . import options
from .output import out as console
from .output import percent, print_json, print_table

_COUNTS = {
    "with_leaf": "given a leaf",
    "proposed": "leaf proposed",
    "no_leaf_fits": "no listed leaf fits",
    "suspects": "of all these, label looks wrong",
}


def refine(
    out: Annotated[
        Path, Option(help="The new table. A contact sheet goes beside it.", metavar="FILE.csv")
    ],
    dataset: options.Dataset = None,
    data: options.Data = None,
    taxonomy: options.Taxonomy = None,
    levels: options.Levels = None,
    boxes: options.Boxes = None,
    keep_names: options.KeepNames = None,
    skip_unreadable: options.SkipUnreadable = None,
    test_fraction: Annotated[
        float | None,
        Option(
            help="Leave out the photos that train would hold out (default: only a named split).",
            metavar="F",
            rich_help_panel="Photos",
        ),
    ] = None,
    relabel: options.Relabel = None,
    degrade: options.Degrade = None,
    method: Annotated[
        str | None,
        Option(help="self-training (default), learned-graph or fixed-graph.", metavar="NAME"),
    ] = None,
    sheet_size: Annotated[
        int | None, Option(help="Photos per section of the sheet (default 200).", metavar="N")
    ] = None,
    backbone: options.Backbone = None,
    image_size: options.ImageSize = None,
    seed: options.Seed = None,
    device: options.Device = None,
    json: options.Json = False,
) -> None:
    """Propose a leaf for each photo that lacks one, and list labels that look wrong.

    Example: hrn refine --data labels.csv --out refined.csv
    """
    flags = options.given(**locals())
    del flags["json"]

    import hrn

    (print_json if json else _print_summary)(hrn.refine(**flags).attrs)


def _print_summary(summary: dict[str, Any]) -> None:
    print_table(["", "photos"], ([text, f"{summary[name]:,}"] for name, text in _COUNTS.items()))
    if summary.get("hidden"):
        console.out(
            f"\n{percent(summary['accuracy'])}% of {summary['hidden']:,} hidden leaves were found, "
            "not counting parents with one leaf."
        )
