"""The terminal: results on standard output, progress and messages on standard error."""

import json
import logging
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeRemainingColumn,
)
from rich.table import Table

from hrn import progress
from hrn.errors import printable

if TYPE_CHECKING:
    from pandas import DataFrame

# Users' names are text, never rich markup.
out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True, soft_wrap=True)


def print_json(value: Any) -> None:
    sys.stdout.write(json.dumps(value, indent=2) + "\n")


def records(table: "DataFrame") -> list[dict[str, Any]]:
    from hrn.inference import answers

    return answers.records(table)


def print_table(columns: Sequence[str], rows: Iterable[Sequence[str]], left: int = 1) -> None:
    """Print a table whose first `left` columns hold text and the others figures."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for position, column in enumerate(columns):
        table.add_column(
            printable(column), justify="left" if position < left else "right", overflow="fold"
        )
    for row in rows:
        table.add_row(*map(printable, row))
    # A pipe has no width, so a row stays on one line there.
    console = out if out.is_terminal else Console(markup=False, emoji=False, width=10_000)
    console.print(table)


def percent(value: float | None) -> str:
    return "-" if value is None else f"{100 * value:.1f}"


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        text = "\n".join(map(printable, record.getMessage().split("\n")))
        if record.levelno >= logging.WARNING:
            err.print(f"Warning: {text}", style="yellow")
        else:
            err.print(text)


@contextmanager
def showing_progress() -> Iterator[None]:
    """Show the library's messages, and a bar for each of its tasks."""
    bars = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=err,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
    )

    @contextmanager
    def bar(description: str, total: int | None) -> Iterator[progress.Advance]:
        task = bars.add_task(description, total=total)
        bars.start()
        try:
            yield lambda amount: bars.advance(task, amount)
        finally:
            bars.remove_task(task)
            if not bars.tasks:
                bars.stop()

    messages = _Messages(logging.INFO)
    progress.log.setLevel(logging.INFO)
    progress.log.addHandler(messages)
    try:
        with progress.listening(bar if err.is_terminal else None):
            yield
    finally:
        progress.log.removeHandler(messages)
        if bars.live.is_started:
            bars.stop()
