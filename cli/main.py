"""The entry point. Commands import the library only when they run, so `--help` is instant."""

import sys

import typer

from hrn.errors import HrnError

from .output import err, showing_progress

app = typer.Typer(
    help="Classify photos into a taxonomy, from labels at mixed levels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

COMMANDS = []
for command in COMMANDS:
    app.command()(command)


def main() -> None:
    try:
        with showing_progress():
            app()
    except (HrnError, OSError) as error:
        err.print(f"Error: {error}", style="red")
        sys.exit(1)
