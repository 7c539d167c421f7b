"""The entry point. Commands import the library only when they run, so `--help` is instant."""

import atexit
import gc
import sys
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

import typer

import hrn
from hrn.errors import HrnError, printable

from . import (
    check,
    compare,
    demo,
    embed,
    explain,
    export,
    extend,
    fetch,
    fewshot,
    label,
    predict,
    refine,
    serve,
    sweep,
    train,
    tree,
)
from .output import err, out, showing_progress

app = typer.Typer(
    help="Classify photos into a taxonomy, from labels at mixed levels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

COMMANDS: list[Callable[..., None]] = [
    demo.demo,
    fetch.fetch,
    label.label,
    train.train,
    train.evaluate,
    predict.predict,
    explain.explain,
    check.check,
    tree.tree,
    embed.embed,
    export.export,
    serve.serve,
    refine.refine,
    extend.extend,
    fewshot.fewshot,
    sweep.sweep,
    compare.compare,
]


def _print_version(asked: bool) -> None:
    if asked:
        out.out(f"hrn {hrn.__version__}")
        raise typer.Exit


@app.callback()
def _shared(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def _reporting(command: Callable[..., None]) -> Callable[..., None]:
    """Show a command's progress, and end a user's mistake with one message."""

    @wraps(command)
    def run(**flags: Any) -> None:
        try:
            with showing_progress():
                command(**flags)
        except BrokenPipeError:
            raise  # typer ends quietly when the reader has seen enough
        except ModuleNotFoundError as error:  # as in an install for exported models alone
            err.print(
                f"Error: This needs {error.name}. Install hrn in full: pip install .", style="red"
            )
            sys.exit(1)
        except (HrnError, OSError, KeyboardInterrupt) as error:
            stopped = isinstance(error, KeyboardInterrupt)
            lines = ["Stopped."] if stopped else f"Error: {error}".split("\n")
            for line in lines + getattr(error, "__notes__", []):
                err.print(printable(line), style="red")
            sys.exit(130 if stopped else 1)

    return run


for _command in COMMANDS:
    app.command()(_reporting(_command))


def main() -> None:
    # Importing torch makes a million lasting objects. Searching them for garbage again and again
    # would take a second of every command.
    gc.set_threshold(200_000)
    # So would the last search, at exit. With torch it must stay, or Triton reports leaks.
    atexit.register(lambda: None if "torch" in sys.modules else gc.freeze())
    app()
