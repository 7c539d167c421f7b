"""`hrn extend`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from hrn.errors import printable

from . import options
from .output import out as console


def extend(
    leaf: Annotated[str, Option(help="The new leaf's whole path.", metavar='"A > B > C"')],
    photos: Annotated[
        list[Path] | None,
        Argument(help="A few photos of it, or a folder of them.", metavar="PHOTO"),
    ] = None,
    model: options.Model = None,
    attributes: Annotated[
        Path | None,
        Option(help="A table that describes it and the known leaves in numbers.", metavar="FILE"),
    ] = None,
    method: Annotated[
        str | None,
        Option(
            help="prototype (default), or a teacher: gnn, egnn or a few-shot run's folder. "
            "With --attributes: learned-graph (default), fixed-graph or ridge.",
            metavar="NAME",
        ),
    ] = None,
    boxes: options.Boxes = None,
    out: Annotated[
        Path | None, Option(help="The run folder (default: a new one in runs/).", metavar="RUN")
    ] = None,
    device: options.Device = None,
) -> None:
    """Teach a model one more leaf, from a few photos, attributes or its name, as a new run.

    Example: hrn extend --leaf "Passeriformes > Corvidae > Fish Crow" a.jpg b.jpg c.jpg
    """
    flags = options.given(**locals())

    from hrn.labelling.extend.run import extend as run

    tree = run(**flags).tree
    console.out(printable(f"Added '{leaf}'. The model now knows {len(tree.leaves):,} leaves."))
