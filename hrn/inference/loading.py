"""`hrn.load`, which imports torch only for a model that needs it."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hrn.inference.classifier import Classifier


def load(model: str | Path | None = None, device: str | None = None) -> "Classifier | Any":
    """Open a run folder, a model file or an exported `.onnx` file; by default the newest run."""
    from hrn.inference import classifier

    return classifier.load(model, device)
