"""The run folder: its files, and how a new, a finished or an unfinished one is found."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from hrn.errors import HrnError
from hrn.files import PARTIAL, user_path
from hrn.progress import log

RUNS = Path("runs")


@dataclass(frozen=True)
class Run:
    """A run is unfinished for as long as its `resume.pt` exists."""

    folder: Path

    config = property(lambda self: self.folder / "config.json")
    model = property(lambda self: self.folder / "model.safetensors")
    metrics = property(lambda self: self.folder / "metrics.json")
    predictions = property(lambda self: self.folder / "predictions.csv")
    split = property(lambda self: self.folder / "split.csv")
    report = property(lambda self: self.folder / "report.html")
    log = property(lambda self: self.folder / "train.log")
    resume = property(lambda self: self.folder / "resume.pt")

    @classmethod
    def create(cls, out: str | Path | None, name: str) -> Self:
        """Make the folder `out`, which may exist only if empty, or a new one under `runs/`."""
        if out is not None:
            refuse_existing(folder := user_path(out))
            folder.mkdir(parents=True, exist_ok=True)
            return cls(folder)
        stem = f"{datetime.now():%Y%m%d-%H%M%S}-{name}"
        for attempt in count(1):
            folder = RUNS / (stem if attempt == 1 else f"{stem}-{attempt}")
            try:
                folder.mkdir(parents=True)
            except FileExistsError:
                continue
            break
        return cls(folder)

    @classmethod
    def newest(cls, finished: bool) -> Self | None:
        """The latest run directly under `runs/`. Demos and sweeps lie deeper, so never count."""
        marks = RUNS.glob("*/model.safetensors" if finished else "*/resume.pt")
        dated = [(mark.stat().st_mtime, mark.parent) for mark in marks]
        fitting = [entry for entry in dated if cls(entry[1]).is_finished == finished]
        return cls(max(fitting)[1]) if fitting else None

    @property
    def is_finished(self) -> bool:
        return self.model.is_file() and not self.resume.exists()

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other processes out, and clear away what a killed one left half written."""
        path = self.folder / ".hrn-lock"
        try:
            lock = FileLock(path).acquire(timeout=0)
        except Timeout:
            raise HrnError(f"Another process is training in {self.folder}.") from None
        with lock:
            for partial in self.folder.glob(f"{PARTIAL}*"):
                partial.unlink()
            yield
        path.unlink(missing_ok=True)


def refuse_existing(folder: Path) -> None:
    """Nothing that a user has stored is ever overwritten."""
    if folder.is_file() or any(folder.glob("[!.]*")):
        unfinished = " or continue it with --resume" if Run(folder).resume.exists() else ""
        raise HrnError(f"{folder} already exists. Choose another --out{unfinished}.")


def find_model(model: str | Path | None) -> Path:
    """The model file that `--model` stands for: itself, a run's, or the newest run's."""
    if model is None:
        if (run := Run.newest(finished=True)) is None:
            raise HrnError(f"There is no finished run under {RUNS}/. Train one, or give --model.")
        log.info(f"Using the newest run, {run.folder}.")
        return run.model
    run = Run(user_path(model))
    if run.folder.is_file():
        return run.folder
    if run.model.is_file():
        return run.model
    if run.resume.exists():
        raise HrnError(f"{model} is unfinished. Finish it with: hrn train --resume --out {model}")
    raise HrnError(f"There is no model at {model}. Give a run folder or its model.safetensors.")


def read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise HrnError(f"{path} is damaged: {error}.") from error
