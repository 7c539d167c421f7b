"""`hrn tree`: print a taxonomy."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import hrn
from hrn.errors import HrnError, printable
from hrn.files import user_path

from . import options
from .output import err, out

if TYPE_CHECKING:
    from hrn.taxonomy import Taxonomy


def tree(
    taxonomy: Annotated[
        str,
        Argument(help="cub, cub-paper, aircraft, cars, a file or a run.", metavar="NAME_OR_FILE"),
    ],
    levels: options.Levels = None,
    lookup: Annotated[
        bool, Option("--lookup", help="Ask GBIF where the file's scientific names belong.")
    ] = False,
    kingdom: Annotated[
        str | None, Option(help="With --lookup: the kingdom, for shared names.", metavar="NAME")
    ] = None,
    table: Annotated[
        Path | None, Option("--out", help="Write it as a table for --taxonomy.", metavar="FILE.csv")
    ] = None,
) -> None:
    """Print a taxonomy, or build one from species names.

    Example: hrn tree species.txt --lookup --out taxonomy.csv
    """
    import pandas as pd

    from hrn.data import lookup as gbif
    from hrn.data.outputs import require_replaceable, write_table
    from hrn.data.readers.taxonomies import read_taxonomy
    from hrn.runs import Run

    if kingdom and not lookup:
        raise HrnError("--kingdom guides a look-up. Add --lookup.")
    if table is not None:
        if table.suffix.lower() != ".csv":
            raise HrnError(f"Cannot write a taxonomy to {table}. End its name in .csv.")
        require_replaceable(table := user_path(table))
    place, rows = user_path(taxonomy), None
    if lookup:
        found = read_taxonomy(rows := gbif.lookup(place, kingdom=kingdom), levels)
    elif place.suffix == ".safetensors" or Run(place).config.exists():
        found = hrn.load(place, "cpu").tree
    else:
        found = read_taxonomy(taxonomy, levels)
    if table is not None:
        if rows is None:
            rows = pd.DataFrame([found.paths[leaf] for leaf in found.leaves], columns=found.levels)
        write_table(rows, table)
        err.print(printable(f"Wrote {table}."))
    print_tree(found, found.name, len(found.levels))
    sizes = (f"{level}: {size:,}" for level, size in zip(found.levels, found.sizes, strict=True))
    out.out("\n" + printable(", ".join(sizes)))


def print_tree(taxonomy: "Taxonomy", describe: Callable[[int], str], depth: int) -> None:
    """Print a line for each node in the top `depth` levels."""
    from anytree import AsciiStyle, ContStyle, RenderTree

    style = AsciiStyle() if out.options.ascii_only else ContStyle()
    lines = [
        branch + printable(describe(node.index))
        for top in taxonomy.to_anytree().children
        for branch, _, node in RenderTree(top, style, maxlevel=depth)
    ]
    out.out("\n".join(lines))
