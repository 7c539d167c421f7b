"""`hrn.load`, which imports torch only for a model that needs it."""

from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from hrn.errors import HrnError
from hrn.files import user_path
from hrn.inference import exported_file

if TYPE_CHECKING:
    from hrn.inference.classifier import Classifier
    from hrn.inference.exported import ExportedClassifier


def load(
    model: str | Path | None = None, device: str | None = None
) -> "Classifier | ExportedClassifier":
    """Open a run folder, a model file or an exported `.onnx` file; by default the newest run."""
    if model is not None and (path := user_path(model)).suffix.lower() == ".onnx":
        if device not in (None, "cpu"):
            raise HrnError(f"An exported model runs on the CPU. For {device}, give its run.")
        with ThreadPoolExecutor(1) as thread:  # The file is read while pandas is imported.
            content = thread.submit(exported_file.read, path)
            from hrn.inference.exported import ExportedClassifier

        return ExportedClassifier(path, content.result())
    if not find_spec("torch"):
        raise HrnError("Without torch, only an exported model runs. Give --model FILE.onnx.")
    from hrn.inference import classifier

    return classifier.load(model, device)
