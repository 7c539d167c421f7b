"""What is wrong with a user's data, gathered so that it is all said at once."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from hrn.errors import HrnError, printable
from hrn.progress import log

MOST_SHOWN = 200
"""How many problems of one kind a person is shown. JSON holds them all."""

SKIP_HINT = "--skip-unreadable leaves out the photos that cannot be read."

_MOST_LOGGED = 3


def some(items: Sequence[object], most: int = 5) -> str:
    """The first few of `items`, and a count of the others."""
    text = ", ".join(map(str, items[:most]))
    return f"{text} and {len(items) - most:,} more" if len(items) > most else text


@dataclass(frozen=True, slots=True)
class Problem:
    kind: str
    """A fixed word for scripts, such as `unknown-name`."""
    message: str
    file: str
    rows: list[int] = field(default_factory=list)
    """As a spreadsheet numbers them; a DataFrame's count from 0. A folder has none."""

    def __str__(self) -> str:
        rows = f", row{'s' * (len(self.rows) > 1)} {some(self.rows)}" if self.rows else ""
        place = self.file + rows
        return printable(self.message if place in self.message else f"{place}: {self.message}")


@dataclass
class Problems:
    """The problems of one table or folder. Errors stop training; warnings do not."""

    file: str
    places: np.ndarray
    """Where the user finds each position: a table's row numbers, or the paths of files."""
    errors: list[Problem] = field(default_factory=list)
    warnings: list[Problem] = field(default_factory=list)

    def error(self, kind: str, message: str, positions: Iterable[int] = ()) -> None:
        self.errors.append(self._problem(kind, message, positions))

    def warn(self, kind: str, message: str, positions: Iterable[int] = ()) -> None:
        self.warnings.append(self._problem(kind, message, positions))

    def _problem(self, kind: str, message: str, positions: Iterable[int]) -> Problem:
        places = list(dict.fromkeys(self.places[list(positions)].tolist()))
        if places and isinstance(places[0], str):
            return Problem(kind, message, places[0])
        return Problem(kind, message, self.file, places)

    def settle(self) -> None:
        """Log a summary of the warnings, and raise all the errors as one."""
        for line in summarise(self.warnings, _MOST_LOGGED):
            log.warning("%s", line)
        unreadable = any(problem.kind == "unreadable-photo" for problem in self.errors)
        if len(self.errors) == 1:
            raise HrnError(str(self.errors[0]) + f" {SKIP_HINT}" * unreadable)
        if self.errors:
            head = (
                f"{len(self.errors):,} problems must be fixed first." + f" {SKIP_HINT}" * unreadable
            )
            raise HrnError("\n  ".join([head, *summarise(self.errors, MOST_SHOWN)]))


def summarise(problems: Iterable[Problem], most: int) -> Iterator[str]:
    """A line for each of the first `most` problems of every kind, and one for the rest."""
    by_kind = defaultdict(list)
    for problem in problems:
        by_kind[problem.kind].append(problem)
    for kind, alike in by_kind.items():
        yield from map(str, alike[:most])
        if len(alike) > most:
            yield f"{len(alike) - most:,} more of this kind ({kind}): `hrn check --json` lists all."
