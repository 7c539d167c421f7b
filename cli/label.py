"""`hrn label`."""

import shlex
import signal
import webbrowser
from contextlib import suppress
from pathlib import Path
from threading import Thread
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from hrn.errors import printable

from . import options
from .output import err
from .output import out as console

if TYPE_CHECKING:
    from hrn.labelling.labeller import Labeller

Port = Annotated[
    int, Option(help="The port (default: any free one).", metavar="N", show_default=False)
]
Browser = Annotated[bool, Option(help="Open the page, besides printing its link.")]


def label(
    data: Annotated[
        Path, Argument(help="A folder of photos, or a table.", metavar="PHOTOS_OR_TABLE")
    ],
    taxonomy: options.Taxonomy = None,
    out: Annotated[
        Path | None, Option(help="The table of labels (default: labels.csv).", metavar="FILE.csv")
    ] = None,
    levels: options.Levels = None,
    boxes: options.Boxes = None,
    folder_labels: Annotated[
        bool | None,
        Option(
            help="Whether subfolders are labels (default: unless they look like dates or cameras).",
            rich_help_panel="Photos",
        ),
    ] = None,
    port: Port = 0,
    browser: Browser = True,
    backbone: options.Backbone = None,
    image_size: options.ImageSize = None,
    device: options.Device = None,
) -> None:
    """Label photos in the browser, with a model that proposes and picks what to ask.

    Example: hrn label photos/ --taxonomy tree.csv
    """
    flags = options.given(**locals())
    del flags["port"], flags["browser"]

    import hrn

    open_page(hrn.labeller(**flags), port, browser)


def open_page(labeller: "Labeller", port: int = 0, browser: bool = True) -> None:
    """Serve the labelling page until Ctrl+C."""
    from hrn.labelling.session import Session
    from hrn.web.label import label_app
    from hrn.web.server import Server

    session = Session(labeller)
    server = Server(label_app(session), port=port, private=True)
    table = printable(str(labeller.out))
    err.print(f"Every answer is saved at once, for {table}. Ctrl+C stops. The page is at")
    console.out(server.url)
    if browser:
        # Some browsers' commands do not return until their window is closed.
        Thread(target=webbrowser.open, args=[server.url], daemon=True).start()
    # Being told to end, like Ctrl+C, leaves time to write the table.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with session, suppress(KeyboardInterrupt):
        server.run()
    quoted = shlex.quote(table)
    err.print(f"To go on: hrn label {quoted}\nTo train: hrn train --data {quoted}")
