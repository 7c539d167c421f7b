"""`hrn.load`, which imports torch only for a model that needs it."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from hrn.errors import HrnError
from hrn.files import user_path

if TYPE_CHECKING:
    from hrn.inference.classifier import Classifier
    from hrn.inference.exported import ExportedClassifier


def load(
    model: str | Path | None = None, device: str | None = None
) -> "Classifier | ExportedClassifier":
    """Open a run folder, a model file or an exported `.onnx` file; by default the newest run."""
    if model is not None and (path := user_path(model)).suffix.lower() == ".onnx":
        from hrn.inference.exported import ExportedClassifier

        return ExportedClassifier(path, device)
    if not find_spec("torch"):
        raise HrnError("Without torch, only an exported model runs. Give --model FILE.onnx.")
    from hrn.inference import classifier

    return classifier.load(model, device)
