"""`hrn explain`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from hrn.errors import printable
from hrn.files import unused_path

from . import options
from .output import err, print_json, print_table, records
from .output import out as console

if TYPE_CHECKING:
    from hrn.inference.explanation import Explanation


def explain(
    photo: Annotated[Path, Argument(help="The photo.", metavar="PHOTO")],
    model: options.Model = None,
    node: Annotated[
        str | None, Option(help="Map this node and its ancestors instead.", metavar="NAME")
    ] = None,
    out: Annotated[
        Path | None,
        Option(help="The picture (default: PHOTO-explained.png, here).", metavar="FILE.png"),
    ] = None,
    accuracy: Annotated[
        float, Option(help="The share of answers that should be right.", metavar="P")
    ] = 0.95,
    boxes: options.Boxes = None,
    device: options.Device = None,
    json: options.Json = False,
) -> None:
    """Show where a photo's answer stops and why, and draw where the model looked.

    Example: hrn explain crow.jpg --node "Fish Crow"
    """
    from hrn.inference.classifier import load

    out = out or unused_path(Path(f"{photo.stem}-explained.png"))
    explanation = load(model, device).explain(photo, node, out, accuracy=accuracy, boxes=boxes)
    if json:
        print_json(records(explanation.table))
        err.print(printable(explanation.reason))
    else:
        print_explanation(explanation)
    err.print(f"Saved the heat maps as {out}.")


def print_explanation(explanation: "Explanation") -> None:
    levels = (
        [row.level, row.node, f"{row.probability:.3f}", "only a guess" if row.guess else ""]
        for row in explanation.table.itertuples()
    )
    print_table(["level", "node", "probability", ""], levels, 2)
    console.out(f"\n{printable(explanation.reason)}")
    if explanation.attended is not None:
        rows = explanation.attended[["node", "image", "weight"]].to_numpy()
        console.out("")
        print_table(
            ["attended to", "photo", "weight"], ([*names, f"{w:.3f}"] for *names, w in rows), 2
        )
