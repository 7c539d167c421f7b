"""The error that a user can fix."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

_MOST_LISTED = 20
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class HrnError(Exception):
    """A problem with input or surroundings. The message names the cause and the fix."""


def unknown(kind: str, name: str, known: Iterable[str]) -> HrnError:
    """The error for a name that is not one of `known`, with the nearest or all valid ones."""
    names = list(known)
    message = f"Unknown {kind} '{name}'."
    if nearest := get_close_matches(name, names, n=1):
        message += f" Did you mean '{nearest[0]}'?"
    if len(names) <= _MOST_LISTED:
        message += f" Choose from: {', '.join(names)}."
    return HrnError(message)


def printable(text: str) -> str:
    """`text` with its control characters spelled out, so that a terminal obeys none."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)
