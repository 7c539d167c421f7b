"""`hrn compare`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from hrn.files import unused_path

from . import options
from .output import err, print_json, print_table, records


def compare(
    photo: Annotated[Path, Argument(help="The photo.", metavar="PHOTO")],
    models: Annotated[list[Path], Argument(help="Run folders or model files.", metavar="RUN")],
    node: Annotated[
        str | None, Option(help="Map this node and its ancestors in every run.", metavar="NAME")
    ] = None,
    out: Annotated[
        Path | None,
        Option(help="The picture (default: PHOTO-compared.png, here).", metavar="FILE.png"),
    ] = None,
    device: options.Device = None,
    json: options.Json = False,
) -> None:
    """Draw where several models look in a photo: a row per run, a heat map per level.

    Example: hrn compare crow.jpg runs/hrn runs/chang --node "Fish Crow"
    """
    from hrn_evaluation import comparison

    out = out or unused_path(Path(f"{photo.stem}-compared.png"))
    table = comparison.compare(photo, models, out, node, device)
    columns = ["run", "method", "level", "node", "probability"]
    if json:
        print_json(records(table))
    else:
        print_table(columns, ([*names, f"{p:.3f}"] for *names, p in table[columns].to_numpy()), 4)
    err.print(f"Saved the heat maps as {out}.")
