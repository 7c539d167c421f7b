"""`hrn predict`."""

import json as json_text
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from hrn.errors import HrnError
from hrn.files import user_path

from . import options
from .output import err, print_table, records

if TYPE_CHECKING:
    from pandas import DataFrame


def predict(
    photos: Annotated[
        list[Path],
        Argument(
            help="Photos, folders of them, or tables that list them.", metavar="PHOTO_OR_FOLDER"
        ),
    ],
    model: options.Model = None,
    accuracy: Annotated[
        float, Option(help="The share of answers that should be right.", metavar="P")
    ] = 0.95,
    out: Annotated[
        Path | None, Option(help="Write every level's answer as CSV.", metavar="FILE.csv")
    ] = None,
    device: options.Device = None,
    json: options.Json = False,
) -> None:
    """Name each photo, at the deepest level that the model is sure of.

    Example: hrn predict photos/ --accuracy 0.99 --out answers.csv
    """
    from hrn.data.sheets.writing import write_csv
    from hrn.inference.answers import require_answers_file
    from hrn.inference.classifier import load

    if out is not None:
        require_answers_file(out := user_path(out))
    total = failed = 0

    def counted(tables: Iterator["DataFrame"]) -> Iterator["DataFrame"]:
        nonlocal total, failed
        for table in tables:
            total, failed = total + len(table), failed + (table["error"] != "").sum()
            yield table

    tables = counted(load(model, device).stream(photos, accuracy))
    if json or out is None:
        tables = _printing_json(tables) if json else _printing_tables(tables)
    if out is None:
        for _ in tables:
            pass
    else:
        write_csv(tables, out)
        err.print(f"Wrote {total:,} rows to {out}.")
    if failed:
        raise HrnError(f"{failed:,} of {total:,} photos could not be read. Their rows say why.")


def _printing_tables(tables: Iterator["DataFrame"]) -> Iterator["DataFrame"]:
    for table in tables:
        rows = table[["image", "label", "level", "confidence", "error"]].to_numpy()
        print_table(
            ["image", "label", "level", "confidence"],
            (
                [image, label, level, f"{p:.2f}"] if label else [image, error or "(unsure)", "", ""]
                for image, label, level, p, error in rows
            ),
            left=3,
        )
        yield table


def _printing_json(tables: Iterator["DataFrame"]) -> Iterator["DataFrame"]:
    """One array, written as its rows come."""
    before = "["
    for table in tables:
        for row in records(table):
            sys.stdout.write(f"{before}\n  {json_text.dumps(row)}")
            before = ","
        yield table
    sys.stdout.write("\n]\n")
