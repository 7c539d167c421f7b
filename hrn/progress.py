"""How long work reports its progress. The library never prints; a caller may listen.

Messages go to the standard `hrn` logger, and counts to the listener set by `listening`.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")
Advance = Callable[[int], None]
Listener = Callable[[str, int | None], AbstractContextManager[Advance]]

log = logging.getLogger("hrn")
_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextmanager
def listening(listener: Listener | None) -> Iterator[None]:
    """Send the tasks started in this block to `listener`, or to nobody."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def task(description: str, total: int | None) -> AbstractContextManager[Advance]:
    """A piece of work of `total` units. Call the yielded function with each amount done."""
    listener = _listener.get()
    return listener(description, total) if listener else nullcontext(lambda amount: None)


def track[T](items: Iterable[T], description: str, total: int | None) -> Iterator[T]:
    """Iterate over `items` as a task with a unit for each."""
    with task(description, total) as advance:
        for item in items:
            yield item
            advance(1)
