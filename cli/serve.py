"""`hrn serve`."""

from contextlib import suppress
from typing import Annotated

from typer import Option

from . import options
from .predict import Accuracy, Model, Only


def serve(
    model: Model = None,
    host: Annotated[
        str, Option(help="The address. Any but loopback needs a token.", metavar="ADDRESS")
    ] = "127.0.0.1",
    port: Annotated[int, Option(help="The port; 0 is any free one.", metavar="N")] = 8000,
    token: Annotated[
        str | None,
        Option(help="The secret that callers send. Safer in HRN_TOKEN.", metavar="SECRET"),
    ] = None,
    accuracy: Accuracy = 0.95,
    only: Only = None,
    queue: Annotated[
        int, Option(help="Requests in progress at most; more get status 503.", metavar="N")
    ] = 128,
    device: options.Device = None,
) -> None:
    """Answer photos over HTTP, until Ctrl+C or SIGTERM.

    Example: hrn serve --model birds.onnx --port 8000
    """
    flags = options.given(**locals())

    import hrn

    with suppress(KeyboardInterrupt):
        hrn.serve(**flags)
