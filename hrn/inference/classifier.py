"""What `hrn.train` and `hrn.load` return."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch

from hrn import devices, distributed
from hrn.errors import HrnError
from hrn.files import user_path
from hrn.images.digests import digest
from hrn.images.photo import Source
from hrn.inference.decisions import DEFAULT_ACCURACY
from hrn.inference.predictor import Predictor
from hrn.models.model import Model
from hrn.models.model_file import load_model
from hrn.progress import log
from hrn.runs import Run, find_model, read_json

if TYPE_CHECKING:
    from hrn.inference.explanation import Explanation


class Classifier(Predictor):
    """A trained model in torch, with the folder that it came from."""

    def __init__(self, model: Model, run: Run | None = None) -> None:
        self.model, self.run = model, run
        self.tree, self.config, self.encoder = model.tree, model.config, model.encoder
        self.held_out = model.calibration.held_out()

    def __repr__(self) -> str:
        return f"Classifier({self.config.method}, {self.config.backbone}, {self.tree})"

    @property
    def metrics(self) -> dict[str, Any] | None:
        """The figures on the run's test split, if the run folder is at hand."""
        return read_json(self.run.metrics) if self.run and self.run.metrics.exists() else None

    @torch.no_grad()
    def classify(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows = torch.from_numpy(features)
        whitened = self.model.head.neck(rows.to(self.model.device))
        return np.concatenate(list(self.model.blocks(rows))), whitened.cpu().numpy()

    def fingerprint(self) -> bytes:
        model, encoder = self.model, self.model.encoder
        fitted = [*model.head.state_dict().values(), *model.calibration.state_dict().values()]
        parts = [digest(tensor.cpu().numpy().tobytes()) for tensor in fitted]
        parts += [backbone.key for backbone in encoder.backbones]
        return digest(b"".join(parts) + f"{encoder.views} {list(encoder.scales)}".encode())

    def running(self) -> AbstractContextManager[None]:
        return devices.explaining_memory()

    def evaluate(
        self,
        data: str | Path | pd.DataFrame | None = None,
        *,
        dataset: str | None = None,
        levels: str | Sequence[str] | None = None,
        **reading: Any,
    ) -> dict[str, Any]:
        """The figures of `metrics.json`, on other photos or, by default, the run's test split.

        `reading` may hold `boxes`, `keep_names` and `skip_unreadable`, as for `hrn.train`.
        """
        from hrn.inference.assessment import assess
        from hrn.inference.saved_split import photos_to_score

        test, unknown = photos_to_score(self.tree, self.run, dataset, data, levels, **reading)
        if unknown:
            log.warning(
                f"{unknown:,} photos have a label that the model does not know. They are scored "
                "at the levels above it."
            )
        with devices.explaining_memory():
            return assess(self.model, test).metrics | {"unknown": unknown}

    def explain(
        self,
        photo: Source,
        node: str | None = None,
        out: str | Path | None = None,
        *,
        accuracy: float = DEFAULT_ACCURACY,
        boxes: str | Path | None = None,
    ) -> "Explanation":
        """Show where the answer stops and why, with heat maps of its path or of `node`'s."""
        from hrn.inference.explanation import explain, one_sample

        with devices.explaining_memory():
            explanation = explain(self.model, one_sample(photo, boxes), node, self.run, accuracy)
        if out is not None:
            explanation.save(out)
        return explanation

    def export(self, out: str | Path) -> Path:
        """Write one ONNX file that gives the same answers without torch."""
        from hrn.inference.export import export

        export(self.model, path := user_path(out))
        return path


def load(model: str | Path | None = None, device: str | None = None) -> Classifier:
    """Open a run folder or a model file; by default the newest finished run under `runs/`."""
    chosen, path = devices.pick_device(device), find_model(model)
    if path.suffix.lower() == ".onnx":
        raise HrnError(
            f"{path} is an exported model, which can only predict, embed and serve. Give the run "
            "that it came from."
        )
    distributed.join(chosen)
    run = Run(path.absolute().parent)
    with devices.explaining_memory(), torch.inference_mode(False):  # heat maps need gradients
        loaded = load_model(path).to_device(chosen)
    return Classifier(loaded, run if run.model == path.absolute() else None)
