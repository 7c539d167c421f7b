"""The record of a labelling job: every answer and every edit of the tree, on disk.

The journal is an SQLite file of changes that are only ever appended. Replayed over the labels
that the input came with, they give the present state. A change holds the values before and after
it, so that undoing one is appending its inverse.
"""

import json
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from threading import RLock
from typing import Any, NamedTuple, Self

import numpy as np

from hrn.errors import HrnError
from hrn.taxonomy import NodePath, Taxonomy

NOT_A_SUBJECT = ("not a subject",)
"""The label of an empty frame. It is learned like any leaf, but is in no output tree."""

GIVEN, PERSON, CHECKED, UNSURE = "given", "person", "checked", "not sure"

_FORMAT = 1
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS changes (number INTEGER PRIMARY KEY, change TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS notes (name TEXT PRIMARY KEY, value TEXT NOT NULL);
PRAGMA user_version = {_FORMAT};
COMMIT;
"""


class ConflictError(HrnError):
    """A change was based on something that has changed since."""


class Answer(NamedTuple):
    """What is known about one photo."""

    label: NodePath = ()
    source: str = ""
    """`GIVEN` with the input, by a `PERSON`, `CHECKED` by being given again, `UNSURE`, or blank."""
    rejected: tuple[NodePath, ...] = ()
    """Proposals that a person turned down."""


class Change(NamedTuple):
    answers: dict[str, tuple[Answer, Answer]]
    """Each photo's answer before and after, by its id."""
    added: Sequence[NodePath] = ()
    removed: Sequence[NodePath] = ()

    def inverse(self) -> "Change":
        swapped = {photo: (after, before) for photo, (before, after) in self.answers.items()}
        return Change(swapped, self.removed, self.added)

    @classmethod
    def from_json(cls, text: str) -> Self:
        def answer(label: list[str], source: str, rejected: list[list[str]]) -> Answer:
            return Answer(tuple(label), source, tuple(map(tuple, rejected)))

        answers, added, removed = json.loads(text)
        pairs = {photo: (answer(*old), answer(*new)) for photo, (old, new) in answers.items()}
        return cls(pairs, list(map(tuple, added)), list(map(tuple, removed)))


@dataclass(frozen=True, eq=False)
class State:
    """The answers for P photos after some number of changes. Immutable, so threads share it."""

    version: int
    """The number of the last change."""
    rows: dict[str, int]
    """Each photo's position, by its id."""
    answers: list[Answer]
    changed: np.ndarray
    """[P] the number of each photo's last change, or 0."""
    paths: frozenset[NodePath]
    """The nodes that the input, the taxonomy or a person has named."""

    def after(self, changes: Iterable[tuple[int, Change]]) -> "State":
        answers, changed, paths = list(self.answers), self.changed.copy(), set(self.paths)
        version = self.version
        for version, change in changes:
            paths.difference_update(change.removed)
            paths.update(change.added)
            for photo, (_, answer) in change.answers.items():
                # A photo that has left the folder keeps its answer in the journal.
                if (row := self.rows.get(photo)) is not None:
                    answers[row], changed[row] = answer, version
        return replace(
            self, version=version, answers=answers, changed=changed, paths=frozenset(paths)
        )

    @cached_property
    def tree(self) -> Taxonomy:
        """Every node, and `NOT_A_SUBJECT`. Levels are only numbered."""
        labels = {answer.label for answer in self.answers}
        paths = [NOT_A_SUBJECT, *sorted(self.paths), *sorted(labels - self.paths)]
        return Taxonomy([str(level) for level in range(max(map(len, paths)))], paths)

    @cached_property
    def labels(self) -> np.ndarray:
        """[P] int64, each photo's node in `tree`."""
        labels = [answer.label for answer in self.answers]
        nodes = {label: self.tree.index(label) for label in set(labels)}
        return np.array([nodes[label] for label in labels], dtype=np.int64)

    @cached_property
    def sources(self) -> np.ndarray:
        """[P] str."""
        return np.array([answer.source for answer in self.answers])

    @cached_property
    def is_open(self) -> np.ndarray:
        """[P] bool: the photos that have no leaf, unless a person has said that this will do."""
        return ~self.tree.at_leaf(self.labels) & ~np.isin(self.sources, [CHECKED, UNSURE])


class Journal:
    """Several threads and processes may share one: each catches up before it writes."""

    def __init__(self, path: Path, start: State) -> None:
        self.path, self.start, self.state = path, start, start
        self._lock = RLock()
        path.parent.mkdir(parents=True, exist_ok=True)
        with _connection(self.path) as database:
            (found,) = database.execute("PRAGMA user_version").fetchone()
            if found > _FORMAT:
                raise HrnError(f"{path} was written by a newer hrn. Upgrade hrn to go on with it.")
            if not found:
                database.executescript(_SCHEMA)
        self.refresh()

    def refresh(self) -> State:
        """The present state, with what other processes have written."""
        with self._lock, _connection(self.path) as database:
            return self._catch_up(database)

    def commit(self, make: Callable[[State], Change]) -> int | None:
        """Append the change that `make` derives from the present state, and return its number.

        It is on disk when this returns. If this raises, or the change is empty, nothing happened.
        """
        with self._lock, _connection(self.path) as database:
            database.execute("BEGIN IMMEDIATE")
            change = make(self._catch_up(database))
            if not any(change):
                return None
            number = self.state.version + 1
            database.execute("INSERT INTO changes VALUES (?, ?)", (number, json.dumps(change)))
            database.execute("COMMIT")
            self.state = self.state.after([(number, change)])
            return number

    def change(self, number: int) -> Change:
        for _, change in self._changes(number, number):
            return change
        raise HrnError(f"There is no change number {number} to undo.")

    def state_at(self, version: int) -> State:
        return self.start.after(self._changes(1, version))

    def write_note(self, name: str, value: Any) -> None:
        """Keep a JSON value with the job."""
        with _connection(self.path) as database:
            database.execute("REPLACE INTO notes VALUES (?, ?)", (name, json.dumps(value)))

    def _catch_up(self, database: sqlite3.Connection) -> State:
        if changes := list(_read(database, self.state.version + 1)):
            self.state = self.state.after(changes)
        return self.state

    def _changes(self, first: int, last: int) -> list[tuple[int, Change]]:
        with _connection(self.path) as database:
            return list(_read(database, first, last))


def read_note(path: Path, name: str) -> Any:
    """What `Journal.write_note` kept in the journal at `path`, or None."""
    if not path.exists():
        return None
    with _connection(path) as database:
        if not database.execute("PRAGMA user_version").fetchone()[0]:
            return None
        found = database.execute("SELECT value FROM notes WHERE name = ?", (name,)).fetchone()
    return found and json.loads(found[0])


def _read(
    database: sqlite3.Connection, first: int, last: int = 2**62
) -> Iterator[tuple[int, Change]]:
    query = "SELECT * FROM changes WHERE number BETWEEN ? AND ? ORDER BY number"
    for number, text in database.execute(query, (first, last)):
        yield number, Change.from_json(text)


@contextmanager
def _connection(path: Path) -> Iterator[sqlite3.Connection]:
    """Closing it rolls back whatever was not committed."""
    try:
        with closing(sqlite3.connect(path, timeout=30, autocommit=True)) as database:
            database.execute("PRAGMA synchronous = EXTRA")
            yield database
    except sqlite3.OperationalError as error:
        raise HrnError(
            f"Cannot use {path}: {error}. Check that the disk has room and that its folder can be "
            "written to. Earlier answers are safe."
        ) from error
    except sqlite3.DatabaseError as error:
        raise HrnError(
            f"{path} is damaged ({error}). To go on from the table beside it, move this file "
            "away and give that table to hrn label."
        ) from error
