"""`hrn sweep`: run every cell of an experiment that is not finished yet, and report them all."""

import json
import statistics
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch

from hrn.config import AUTO, Config
from hrn.data.problems import some
from hrn.errors import HrnError
from hrn.files import user_path, write_text
from hrn.progress import log
from hrn.reports.report import describe_encoder
from hrn.runs import RUNS, Run, read_json, refuse_existing

from .differences import read_outcomes
from .grid import Cell, Experiment, cells_of, in_words, read_experiment
from .report import write_report
from .runner import Runner
from .tables import Result, Table, sections_of, tables_of, tidy

_MARK = ".hrn-sweep"
"""Tells a sweep's folder, whose reports may be written again, from one with a user's files.
It lists, by experiment, the cells that sweeps into the folder have asked for."""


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
    The files in `out` also keep the cells of earlier sweeps of the same experiment.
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
    outcome.folder.mkdir(parents=True, exist_ok=True)
    with Run(outcome.folder).claimed():
        everything = _record(cells, outcome.folder / _MARK, plan.name)
        try:
            _train_missing(jobs, runner, outcome)
        except KeyboardInterrupt as stop:
            stop.add_note("To go on, give the same command again.")
            raise
        finally:
            _report(everything, cells, runner, outcome)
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
    if any(cell.config.tunes_backbone and cell.device.type == "cpu" for cell in missing.values()):
        log.warning(
            "These cells train the backbone, which takes far longer without a GPU. With --recipe "
            "frozen, the same comparison runs on a laptop."
        )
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


def _record(cells: list[Cell], path: Path, name: str) -> list[Cell]:
    """Add `cells` to the experiment's list in `path`, and return the whole list."""
    try:
        listed = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):  # it is empty in a folder of hrn 0.2
        listed = {}
    earlier = []
    for asked, config in listed.get(name, []):
        with suppress(HrnError):  # settings of another release name no cell of this one
            earlier.append(Cell(asked, Config.from_dict(config), torch.device("cpu")))
    everything = list({cell.key: cell for cell in [*earlier, *cells]}.values())
    listed[name] = [(cell.asked, cell.config.to_dict()) for cell in everything]
    write_text(path, json.dumps(listed, default=str))
    return everything


def _report(everything: list[Cell], own: list[Cell], runner: Runner, outcome: Sweep) -> None:
    """Write the files for `everything` that is finished. Only its `own` cells are the outcome's.

    An earlier cell is looked up afresh, so one whose photos or method have changed is left out.
    """
    results: dict[tuple[str, bool], Result] = {}
    own_keys, failed = {cell.key for cell in own}, {failure.cell for failure in outcome.failures}
    left_out = 0
    for cell in everything:
        try:
            result = _result(cell, runner)
        except HrnError as error:
            result = None
            if cell.key in own_keys and _describe(cell) not in failed:
                reason = f"{error} Delete it, and the cell runs again."
                outcome.failures.append(Failure(_describe(cell), reason))
        if result is None:
            left_out += cell.key not in own_keys
            continue
        # One cell may have been asked for twice, on another device or with its photos moved.
        results[result.folder, result.settings["degrade"]] = result
        if cell.key in own_keys:
            outcome.finished.append(result)
    if left_out:
        log.warning(
            f"The report leaves out {left_out} cells of earlier sweeps: they are unfinished, or "
            "their photos or method have changed or gone. Give those commands again to add them."
        )
    if unpaired := [result.folder for result in results.values() if not result.outcomes]:
        log.warning(
            f"{len(unpaired)} cells are compared with no other, since their predictions.csv does "
            f"not give the accuracies of their metrics.json: {some(unpaired)}. To have intervals "
            "for one, delete its folder, and it runs again."
        )
    if results:
        write_report(outcome.folder, outcome.experiment, list(results.values()))


def _result(cell: Cell, runner: Runner) -> Result | None:
    """None for a cell that is not finished."""
    if not (run := runner.run_of(cell)).metrics.exists():
        return None
    metrics, test = read_json(run.metrics), runner.collection_of(cell).split("test")
    chose = AUTO in (cell.config.backbone, cell.config.recipe)
    encoder = describe_encoder(Config.from_dict(read_json(run.config)) if chose else cell.config)
    outcomes = read_outcomes(run.predictions, test, metrics)
    return Result(cell, run.folder.name, metrics, outcomes, encoder)


def _describe(cell: Cell) -> str:
    """The cell as the settings of `hrn train`."""
    return ", ".join(in_words(key, value) for key, value in cell.asked.items())
