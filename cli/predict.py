"""`hrn predict`."""

import json as json_text
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from hrn import distributed
from hrn.errors import HrnError, printable

from . import options
from .output import err, print_table, records

if TYPE_CHECKING:
    from pandas import DataFrame

Photos = Annotated[
    list[Path],
    Argument(
        help="Photos, folders of them, or tables and exports that list them.",
        metavar="PHOTOS_OR_TABLE",
    ),
]
Model = Annotated[
    Path | None,
    Option(help="A run, or an exported model (default: the newest run).", metavar="RUN|FILE.onnx"),
]
Accuracy = Annotated[float, Option(help="The share of answers that should be right.", metavar="P")]
Only = Annotated[
    Path | None,
    Option(help="A region's list. What is not on it goes to an ancestor.", metavar="NAMES.txt"),
]


def predict(
    photos: Photos,
    model: Model = None,
    accuracy: Accuracy = 0.95,
    out: Annotated[
        Path | None,
        Option(help="Write the answers. An interrupted job goes on from there.", metavar="PATH"),
    ] = None,
    format: Annotated[
        str, Option(help="What --out holds.", metavar="csv|megadetector|camtrap-dp")
    ] = "csv",
    per: Annotated[
        str,
        Option(help="Answer each photo, or each burst or specimen.", metavar="photo|observation"),
    ] = "photo",
    only: Only = None,
    boxes: options.Boxes = None,
    device: options.Device = None,
    json: options.Json = False,
) -> None:
    """Name each photo, at the deepest level that the model is sure of.

    Example: hrn predict photos/ --accuracy 0.99 --out answers.csv
    """
    from hrn.inference.loading import load

    classifier, tally = load(model, device), Tally("photos" if per == "photo" else "observations")
    prints = distributed.rank() == 0

    def show(table: "DataFrame") -> None:
        if prints and json:  # one array, written as its rows come
            rows = ",\n  ".join(map(json_text.dumps, records(table)))
            sys.stdout.write(f"{',' if tally.rows else '['}\n  {rows}")
        elif prints and out is None:
            _print_answers(table)
        tally.add(table)

    given = photos if photos[1:] else photos[0]
    classifier.write(
        given, accuracy, out, per=per, only=only, boxes=boxes, format=format, each=show
    )
    if prints and json:
        sys.stdout.write("\n]\n")
    tally.conclude(out)


@dataclass
class Tally:
    """Counts the rows of a job, and those with an error."""

    unit: str = "photos"
    rows: int = 0
    failed: int = 0

    def add(self, table: "DataFrame") -> None:
        self.rows += len(table)
        self.failed += int((table["error"] != "").sum())

    def conclude(self, out: Path | None) -> None:
        if distributed.rank() > 0:
            return
        if out is not None:
            err.print(printable(f"Wrote {self.rows:,} rows to {out}."))
        if self.failed:
            wholly = "" if self.unit == "photos" else " in full"
            raise HrnError(
                f"{self.failed:,} of {self.rows:,} {self.unit} could not be read{wholly}. Their "
                "rows say why."
            )


def _print_answers(table: "DataFrame") -> None:
    columns = [table.columns[0], "label", "level", "confidence"]
    print_table(
        columns,
        (
            [name, label, level, f"{p:.2f}"] if label else [name, error or "(unsure)", "", ""]
            for name, label, level, p, error in table[[*columns, "error"]].to_numpy()
        ),
        left=3,
    )
