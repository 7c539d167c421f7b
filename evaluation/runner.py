"""Running one cell as `hrn train` would, without repeating the work that cells have in common."""

import json
from dataclasses import fields, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import torch

from hrn import devices
from hrn.config import Config, DataSettings, EncoderSettings, Settings
from hrn.data.collection import Collection
from hrn.data.splits import tie_near_copies
from hrn.encoders.backbone import Backbone
from hrn.encoders.embedding import embed
from hrn.encoders.encoder import Encoder
from hrn.encoders.pretrained import pretrained_encoder
from hrn.errors import HrnError
from hrn.files import write_json
from hrn.images.digests import digest
from hrn.inference.assessment import assess
from hrn.runs import Run
from hrn.training.checkpoint import Checkpoint
from hrn.training.recipes import fit_model
from hrn.training.saving import save_results
from hrn.training.setup import as_training_sees, read_photos

from .cell_names import cell_folder
from .grid import Cell


class _Photos(NamedTuple):
    collection: Collection
    digest: str
    """Changes with any photo, label or split, and not when the files move."""


class Runner:
    """Keeps each data set, and each frozen backbone, from its first use to the end of the sweep."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._photos: dict[tuple[object, ...], _Photos | HrnError] = {}
        self._tied: dict[tuple[object, ...], Collection] = {}
        self._encoders: dict[tuple[object, ...], Encoder[Backbone]] = {}

    def run_of(self, cell: Cell) -> Run:
        """The cell's folder, which depends on its photos. This reads them."""
        collection, content = self._read(cell.config)
        return Run(cell_folder(self._folder, cell.config, collection, content))

    def collection_of(self, cell: Cell) -> Collection:
        """The cell's photos with their full labels, and with bursts kept on one side."""
        photos = self._read(cell.config)
        key = photos.digest, *_values(cell.config, EncoderSettings)
        if key not in self._tied:
            encoder = cache(lambda: self._encoder(cell).cheapest())
            self._tied[key] = tie_near_copies(
                photos.collection, lambda some: embed(encoder(), some)
            )
        return self._tied[key]

    def train(self, cell: Cell, run: Run) -> None:
        """`metrics.json` is written last, so a cell that has one is finished."""
        config = cell.config
        # An earlier release's cell is recognised by the config that it has.
        if not run.config.exists():
            write_json(run.config, config.to_dict())
        collection = as_training_sees(self.collection_of(cell), config)
        with run.claimed(), devices.explaining_memory():
            encoder = self._encoder(cell)
            fit = fit_model(collection, config, encoder, Checkpoint(run.resume))
            if fit.model.config != config:  # by what `auto` chose
                write_json(run.config, fit.model.config.to_dict())
            save_results(run, assess(fit.model, collection.split("test")))
        run.resume.unlink(missing_ok=True)

    def _read(self, config: Config) -> _Photos:
        # The seed draws the split of a user's photos, where they name none.
        seed = config.seed if config.data else None
        key = seed, *_values(replace(config, relabel=0.0, degrade=False), DataSettings)
        if key not in self._photos:
            try:
                self._photos[key] = _with_digest(read_photos(config))
            except HrnError as error:
                self._photos[key] = error
        if isinstance(photos := self._photos[key], HrnError):
            raise photos
        return photos

    def _encoder(self, cell: Cell) -> Encoder[Backbone]:
        config = cell.config
        if config.tunes_backbone:
            # After a few different networks, torch would stop compiling the step.
            torch.compiler.reset()
            return pretrained_encoder(config, cell.device)
        key = cell.device, *_values(config, EncoderSettings)
        if key not in self._encoders:
            self._encoders[key] = pretrained_encoder(config, cell.device)
        return self._encoders[key]


def _values(config: Config, group: type[Settings]) -> list[object]:
    return [getattr(config, field.name) for field in fields(group)]


def _with_digest(collection: Collection) -> _Photos:
    labels = pd.util.hash_pandas_object(collection.table[["node", "split", "group"]])
    parts = [json.dumps(collection.tree.to_dict()).encode(), labels.to_numpy().tobytes()]
    parts += [photo.fingerprint() for photo in collection.photos]
    return _Photos(collection, digest(b"".join(parts)).hex())
