"""`hrn sweep`: run every cell of an experiment that is not finished yet, and report them all."""

import statistics
import time
import traceback
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from hrn.errors import HrnError
from hrn.files import user_path, write_text
from hrn.progress import log
from hrn.runs import RUNS, Run, read_json, refuse_existing

from .grid import Cell, Experiment, cells_of, in_words, read_experiment
from .report import write_report
from .runner import Runner
from .tables import Result, Table, sections_of, tables_of, tidy

_MARK = ".hrn-sweep"
"""Tells a sweep's folder, whose reports may be written again, from one with a user's files."""


class Failure(NamedTuple):
    cell: str
    reason: str


@dataclass
class Sweep:
    """What a sweep has found so far."""

    experiment: Experiment
    folder: Path
    finished: list[Result] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)

    @property
    def results(self) -> pd.DataFrame:
        """A row per cell, level and metric."""
        return tidy(self.finished)

    @property
    def tables(self) -> list[Table]:
        return tables_of(sections_of(self.finished), self.experiment)


def sweep(
    experiment: str | Path | None = None, *, out: str | Path | None = None, **settings: Any
) -> Sweep:
    """Train and score every combination of `settings`, or of a built-in or TOML `experiment`.

    `settings` are those of `hrn.train`, each a value or a list, and win over the experiment's.
    Cells that `out` already holds are not run again. A cell that fails is listed in `failures`.
    """
    plan = Experiment([{}]) if experiment is None else read_experiment(experiment)
    plan = plan.overridden(settings)
    cells = cells_of(plan)
    outcome = Sweep(
        plan, RUNS / "sweeps" / plan.default_folder_name if out is None else user_path(out)
    )
    if not (outcome.folder / _MARK).exists():
        refuse_existing(outcome.folder)
    runner = Runner(outcome.folder / "cells")
    jobs = _jobs(cells, runner, outcome)
    write_text(outcome.folder / _MARK, "")
    with Run(outcome.folder).claimed():
        try:
            _train_missing(jobs, runner, outcome)
        except KeyboardInterrupt as stop:
            stop.add_note("To go on, give the same command again.")
            raise
        finally:
            _report(jobs, outcome)
    return outcome


def _jobs(cells: list[Cell], runner: Runner, outcome: Sweep) -> list[tuple[Cell, Run]]:
    """Every data set is read now, so that none turns out to be missing hours later."""
    jobs = []
    for cell in cells:
        try:
            jobs.append((cell, runner.run_of(cell)))
        except HrnError as error:
            outcome.failures.append(Failure(_describe(cell), str(error)))
    reasons = "\n".join(dict.fromkeys(reason for _, reason in outcome.failures))
    if not jobs:
        raise HrnError(reasons)
    if reasons:
        log.warning(f"{len(outcome.failures)} of the cells cannot run: {reasons}")
    return jobs


def _train_missing(jobs: list[tuple[Cell, Run]], runner: Runner, outcome: Sweep) -> None:
    distinct = {run: cell for cell, run in jobs}
    missing = {run: cell for run, cell in distinct.items() if not run.metrics.exists()}
    done = len(distinct) - len(missing)
    log.info(f"Sweep in {outcome.folder}: {done} of {len(distinct)} cells are already finished.")
    durations: list[float] = []
    for number, (run, cell) in enumerate(missing.items(), done + 1):
        cells_left = len(distinct) - number + 1
        left = f", about {time_left(durations, cells_left)} left" if durations else ""
        log.info(f"Cell {number}/{len(distinct)}{left}: {_describe(cell)}")
        start = time.monotonic()
        if reason := _attempt(runner, cell, run):
            outcome.failures.append(Failure(_describe(cell), reason))
            log.warning(f"The cell failed: {reason}")
        else:
            durations.append(time.monotonic() - start)


def _attempt(runner: Runner, cell: Cell, run: Run) -> str | None:
    """Why the cell failed, if it did. A fault in one method must not cost the others' night."""
    trace = run.folder / "error.txt"
    trace.unlink(missing_ok=True)
    try:
        runner.train(cell, run)
    except (HrnError, OSError) as error:
        return str(error)
    except Exception as error:
        write_text(trace, traceback.format_exc())
        return f"{type(error).__name__}: {error} (the traceback is in {trace})"
    return None


def time_left(durations: list[float], cells: int) -> str:
    """From recent cells. The slowest is left out, since a data set's first also embeds it."""
    recent = sorted(durations[-30:])
    seconds = cells * statistics.fmean(recent[:-1] or recent)
    if seconds < 90:
        return f"{max(1, seconds):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def _report(jobs: list[tuple[Cell, Run]], outcome: Sweep) -> None:
    for cell, run in jobs:
        try:
            if run.metrics.exists():
                outcome.finished.append(Result(cell, run.folder.name, read_json(run.metrics)))
        except HrnError as error:
            reason = f"{error} Delete it, and the cell runs again."
            outcome.failures.append(Failure(_describe(cell), reason))
    if outcome.finished:
        write_report(outcome.folder, outcome.experiment, outcome.finished)


def _describe(cell: Cell) -> str:
    """The cell as the settings of `hrn train`."""
    return ", ".join(in_words(key, value) for key, value in cell.asked.items())
