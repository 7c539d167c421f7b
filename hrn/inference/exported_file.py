"""The bytes of an exported model, and the check that they are as hrn wrote them."""

import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hrn.errors import HrnError

OPENING = '{"format": "hrn-onnx", "checksum": "'
"""How the last metadata entry begins. Eight hexadecimal digits follow."""

_USUAL_TAIL = 2**23


class Content(NamedTuple):
    whole: np.ndarray
    """uint8, a copy: writing over the file changes no model that was opened from it."""
    description: bytes
    """The last metadata entry."""


def checksum(content: bytearray | np.ndarray, start: int) -> bytes:
    """The CRC-32 of all but the eight digits at `start`, as those digits."""
    whole = memoryview(content)
    return b"%08x" % zlib.crc32(whole[start + 8 :], zlib.crc32(whole[:start]))


def read(path: Path) -> Content:
    if not path.is_file():
        raise HrnError(f"There is no model at {path}. Write it with: hrn export --out {path}")
    whole = np.fromfile(path, np.uint8)
    for size in (_USUAL_TAIL, len(whole)):
        _, found, rest = whole[-size:].tobytes().rpartition(OPENING.encode())
        if found:
            if rest[:8] != checksum(whole, len(whole) - len(rest)):
                raise damaged(path, "its checksum does not match")
            return Content(whole, found + rest)
    raise HrnError(
        f"{path} is cut short, or was not exported by hrn 0.3 or later. Copy it again, or export "
        "it anew."
    )


def damaged(path: Path, cause: object) -> HrnError:
    return HrnError(
        f"{path} is damaged or was changed ({cause}). Copy it again, or export it anew."
    )
