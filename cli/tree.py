"""`hrn tree`: print a taxonomy."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

from typer import Argument

import hrn
from hrn.errors import printable
from hrn.files import user_path

from . import options
from .output import out

if TYPE_CHECKING:
    from hrn.taxonomy import Taxonomy


def tree(
    taxonomy: Annotated[
        str,
        Argument(help="cub, cub-paper, aircraft, cars, a file or a run.", metavar="NAME_OR_FILE"),
    ],
    levels: options.Levels = None,
) -> None:
    """Print a taxonomy, or the one that a run has learned.

    Example: hrn tree cub
    """
    from hrn.data.readers.taxonomies import read_taxonomy
    from hrn.runs import Run

    place = user_path(taxonomy)
    if place.suffix == ".safetensors" or Run(place).config.exists():
        found = hrn.load(place, "cpu").tree
    else:
        found = read_taxonomy(taxonomy, levels)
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
