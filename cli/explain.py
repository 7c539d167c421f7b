"""`hrn explain`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from hrn.files import unused_path

from . import options
from .output import err, print_json, print_table, records
from .output import out as console

if TYPE_CHECKING:
    from hrn.reports.explanation import Explanation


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
    device: options.Device = None,
    json: options.Json = False,
) -> None:
    """Show a photo's probability at each level, and draw where the model looked.

    Example: hrn explain crow.jpg --node "Fish Crow"
    """
    from hrn.inference.classifier import load

    out = out or unused_path(Path(f"{photo.stem}-explained.png"))
    explanation = load(model, device).explain(photo, node, out)
    if json:
        print_json(records(explanation.table))
    else:
        print_explanation(explanation)
    err.print(f"Saved the heat maps as {out}.")


def print_explanation(explanation: "Explanation") -> None:
    rows = explanation.table[["level", "node", "probability"]].to_numpy()
    print_table(
        ["level", "node", "probability"], ([level, name, f"{p:.3f}"] for level, name, p in rows), 2
    )
    if explanation.attended is not None:
        rows = explanation.attended[["node", "image", "weight"]].to_numpy()
        console.out("")
        print_table(
            ["attended to", "photo", "weight"], ([*names, f"{w:.3f}"] for *names, w in rows), 2
        )
