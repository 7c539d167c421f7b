"""`hrn.train`: from settings to a finished run folder."""

import logging
import shlex
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from hrn import devices, distributed
from hrn.config import AUTO, Config
from hrn.data.collection import Collection
from hrn.data.splits import tie_near_copies
from hrn.encoders.embedding import embed
from hrn.encoders.pretrained import pretrained_encoder
from hrn.errors import HrnError
from hrn.files import user_path, write_json
from hrn.inference.assessment import assess
from hrn.inference.classifier import Classifier, load
from hrn.inference.saved_split import record_split
from hrn.models.head import Head
from hrn.models.model_file import require_storable
from hrn.progress import log
from hrn.runs import RUNS, Run, read_json, refuse_existing
from hrn.training.checkpoint import Checkpoint
from hrn.training.recipes import fit_model
from hrn.training.saving import save_run
from hrn.training.setup import (
    as_training_sees,
    read_photos,
    refuse_ignored,
    resolve,
    without_objects,
)


def train(
    data: str | Path | pd.DataFrame | None = None,
    *,
    out: str | Path | None = None,
    resume: bool = False,
    **settings: Any,
) -> Classifier:
    """Train a model, score it once on the test split, and write a run folder.

    `settings` are the fields of `Config`, named as the command line's flags are. With `resume`,
    the run in `out`, or the newest unfinished one, goes on with the settings that it had.
    """
    settings, in_memory = without_objects(settings | {"data": data})
    distributed.join(devices.pick_device(settings.get("device")))
    run = distributed.from_first(_run_to_resume(out, settings | in_memory) if resume else None)
    if run is not None and run.is_finished:
        log.info(f"{run.folder} is already finished.")
        return load(run.folder, settings.get("device"))
    if run is None and out is not None and distributed.rank() == 0:
        refuse_existing(user_path(out))
    if run is None:
        refuse_ignored(settings)
    config, device = resolve(**(_resumed_settings(run, settings) if run else settings))
    full = read_photos(config, **in_memory)
    as_training_sees(full, config)  # It may refuse the labels, and no run exists yet.
    with devices.seeded(0):  # a method may refuse its settings, and no run exists yet
        Head(full.tree, 8, config)
    require_storable(full.tree)
    encoder = pretrained_encoder(config, device)
    with ExitStack() as stack, devices.explaining_memory():
        if distributed.rank() == 0:
            run = run or Run.create(out, f"{config.method}-{config.recipe}")
            stack.enter_context(_writing(run, config))
        run = distributed.from_first(run)
        assert run is not None
        full = tie_near_copies(full, partial(embed, encoder.cheapest()))
        if distributed.rank() == 0:
            record_split(full, run)
        collection = as_training_sees(full, config)
        log.info(_introduction(collection, config, device))
        fit = fit_model(collection, config, encoder, Checkpoint(run.resume))
        assessment = assess(fit.model, collection.split("test"))
        if distributed.rank() == 0:
            save_run(run, fit, collection, assessment)
            write_json(run.config, fit.model.config.to_dict())  # with what `auto` chose
    return Classifier(fit.model, Run(run.folder.absolute()))


def _run_to_resume(out: str | Path | None, settings: dict[str, Any]) -> Run | None:
    """None where a run was stopped before it wrote anything, and can simply start again."""
    run = Run.newest(finished=False) if out is None else Run(user_path(out))
    if run is not None and (run.is_finished or run.resume.exists()):
        return run
    if "data" not in settings and "dataset" not in settings:
        raise HrnError(f"There is no run to resume in {out or RUNS}. Start one without --resume.")
    return None


def _resumed_settings(run: Run, settings: dict[str, Any]) -> dict[str, Any]:
    if not run.config.exists():
        return settings
    stored = read_json(run.config)
    asked = resolve(**stored | settings)[0].to_dict()
    free = {"device"} | {name for name in ("recipe", "backbone") if settings.get(name) == AUTO}
    if changed := [name for name in settings.keys() - free if asked[name] != stored.get(name)]:
        flags = ", ".join(f"--{name.replace('_', '-')} {stored.get(name)}" for name in changed)
        raise HrnError(f"{run.folder} began with {flags}. Resume with that, or start a new run.")
    return stored | {"device": asked["device"]}


@contextmanager
def _writing(run: Run, config: Config) -> Iterator[None]:
    """Hold the folder as an unfinished run, with a log, until the block ends well."""
    with run.claimed(), _logging_to(run.log):
        if not run.resume.exists():
            Checkpoint(run.resume).save({})
        write_json(run.config, config.to_dict())
        try:
            yield
        except (KeyboardInterrupt, OSError) as stop:
            stop.add_note(f"To go on: hrn train --resume --out {shlex.quote(str(run.folder))}")
            raise
        run.resume.unlink()
        log.info(f"Saved the run in {run.folder}. Open {run.report} for its report.")


@contextmanager
def _logging_to(path: Path) -> Iterator[None]:
    handler, level = logging.FileHandler(path, encoding="utf-8", delay=True), log.level
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    handler.handleError = lambda record: None  # type: ignore[method-assign]
    log.addHandler(handler)
    log.setLevel(min(log.getEffectiveLevel(), logging.INFO))
    try:
        yield
    finally:
        log.setLevel(level)
        log.removeHandler(handler)
        with suppress(OSError):
            handler.close()


def _introduction(collection: Collection, config: Config, device: torch.device) -> str:
    train = collection.split("train")
    precision = str(devices.fast_dtype(device)).removeprefix("torch.")
    named = f"{config.backbone} at {config.image_size} px"
    return (
        f"Recipe {config.recipe}: {config.method} on "
        f"{'a backbone to be chosen' if config.backbone == AUTO else named}, "
        f"on {device} in {precision}.\n{len(train):,} training photos of {collection.name}, "
        f"{collection.tree.at_leaf(train.nodes).sum():,} with a leaf."
    )
