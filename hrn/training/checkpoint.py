"""`resume.pt`: the state of a run between epochs."""

import io
import pickle
import time
from pathlib import Path
from typing import Any

import torch

from hrn import distributed
from hrn.errors import HrnError
from hrn.files import replacing

_TRAINING_PER_SAVE = 20
"""Seconds of training for each second that saving takes."""
_FIRST_SAVE_SECONDS = 20


class Checkpoint:
    """Saves often enough to lose little, and seldom enough to cost little."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._due = time.monotonic() + _FIRST_SAVE_SECONDS

    def is_due(self) -> bool:
        return distributed.rank() == 0 and time.monotonic() >= self._due

    def save(self, state: dict[str, Any]) -> None:
        start = time.monotonic()
        # torch reports a full disk as an internal error, so Python does the writing.
        torch.save(state, buffer := io.BytesIO())
        with replacing(self.path) as partial:
            partial.write_bytes(buffer.getbuffer())
        self._due = time.monotonic() + _TRAINING_PER_SAVE * (time.monotonic() - start)

    def load(self) -> dict[str, Any]:
        """The last state saved, which is empty before the first. Only one process reads it."""
        return distributed.from_first(self._read() if distributed.rank() == 0 else {})

    def _read(self) -> dict[str, Any]:
        if not self.path.exists():
            return {}
        try:
            return torch.load(self.path, map_location="cpu", weights_only=True)
        except (RuntimeError, EOFError, OSError, pickle.UnpicklingError) as error:
            raise HrnError(
                f"{self.path} is damaged. Delete it, and --resume starts from the first epoch."
            ) from error
