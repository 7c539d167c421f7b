"""`hrn check`: read the data without training, and say all that is wrong with it."""

from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from hrn.errors import HrnError, printable

from . import options
from .output import out, print_json, print_table
from .tree import print_tree

if TYPE_CHECKING:
    from hrn.data.checks import Findings

_MOST_NODES_SHOWN = 500


def check(
    path: Annotated[
        Path | None,
        Argument(help="A label table, an export or a folder of photos.", metavar="PATH"),
    ] = None,
    data: options.Data = None,
    taxonomy: options.Taxonomy = None,
    levels: options.Levels = None,
    boxes: Annotated[Path | None, Option(help="MegaDetector's boxes.", metavar="FILE.json")] = None,
    skip_unreadable: Annotated[
        bool, Option("--skip-unreadable", help="Leave out the photos that cannot be read.")
    ] = False,
    keep_names: Annotated[
        str | None, Option(help="Real classes that look like placeholders.", metavar="A,B")
    ] = None,
    json: options.Json = False,
) -> None:
    """Read your photos and labels without training, and list every problem.

    Exits with status 1 only for what would stop training.

    Example: hrn check labels.csv
    """
    from hrn.data import checks

    if (source := path or data) is None or (path and data):
        raise HrnError("Give one label table or folder, as in: hrn check labels.csv")
    findings = checks.check(
        source,
        taxonomy,
        levels,
        boxes=boxes,
        skip_unreadable=skip_unreadable,
        keep_names=keep_names,
    )
    if json:
        print_json(findings.to_dict())
    else:
        _print_photos(findings)
        _print_problems(findings)
    if findings.errors:
        raise Exit(1)


def _print_photos(findings: "Findings") -> None:
    from hrn.taxonomy import ROOT

    if (collection := findings.collection) is None:
        return
    tree, counts = collection.tree, findings.counts
    if depth := sum(total <= _MOST_NODES_SHOWN for total in accumulate(tree.sizes)):
        print_tree(tree, lambda node: f"{tree.name(node)} ({counts[node]:,})", depth)
        out.line()
    print_table(
        ["level", "nodes", "photos"],
        (
            [printable(at["name"]), f"{at['nodes']:,}", f"{at['photos']:,}"]
            for at in findings.levels
        ),
    )
    sizes = {name: len(collection.split(name)) for name in ("train", "val", "test")}
    splits = ", ".join(f"{size:,} {name}" for name, size in sizes.items() if size)
    unlabelled = (collection.nodes == ROOT).sum()
    out.out(f"\n{len(collection):,} photos: {splits}; {unlabelled:,} without a label.")


def _print_problems(findings: "Findings") -> None:
    from hrn.data.problems import MOST_SHOWN, SKIP_HINT, summarise

    for line in summarise(findings.warnings, MOST_SHOWN):
        out.out(f"Warning: {line}", style="yellow")
    for line in summarise(findings.errors, MOST_SHOWN):
        out.out(f"Error: {line}", style="red")
    if any(error.kind == "unreadable-photo" for error in findings.errors):
        out.out(SKIP_HINT)
    verdict = "Fix the errors before training." if findings.errors else "Ready to train."
    out.out(f"Errors: {len(findings.errors):,}. Warnings: {len(findings.warnings):,}. {verdict}")
