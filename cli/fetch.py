"""`hrn fetch`: download an export's photos."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import hrn

from .options import given


def fetch(
    export: Annotated[
        Path, Argument(help="An export, or any table of web addresses.", metavar="EXPORT")
    ],
    out: Annotated[
        Path, Option(help="The folder for the photos and labels.csv.", metavar="FOLDER")
    ],
    allow_private: Annotated[
        bool, Option("--allow-private", help="Follow addresses into your own network too.")
    ] = False,
    max_megabytes: Annotated[
        float | None, Option(help="The largest photo to accept (default 50).", metavar="N")
    ] = None,
) -> None:
    """Download an export's photos, with their licences and authors. Run it again to go on.

    Example: hrn fetch observations.csv --out birds
    """
    from hrn.data.fetch import FAILED

    table = hrn.fetch(
        export, out, **given(allow_private=allow_private, max_megabytes=max_megabytes)
    )
    if table.with_name(FAILED).exists():
        raise Exit(1)
