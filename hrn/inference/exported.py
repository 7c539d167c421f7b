"""An exported model, which runs on ONNX Runtime and never imports torch.

To any runtime the file is one graph, from pixels to probabilities. hrn runs that graph's stages
apart, under its own `Encoder`. They are small graphs in the last metadata entry, whose weights
are stored as references into the file.
"""

import base64
import json
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from hrn import distributed, limits
from hrn.encoders.encoder import Encoder, Extraction, Schedule, Views
from hrn.errors import HrnError
from hrn.images.digests import digest
from hrn.images.preprocessing import TRANSFORMS, View
from hrn.inference.decisions import Thresholds
from hrn.inference.exported_file import Content, damaged
from hrn.inference.predictor import Predictor
from hrn.taxonomy import Taxonomy

VERSION = 1
THIS_FILE = "this file"
"""The location in a stage's references to its weights."""

_BATCH_PIXELS = 200_000
_MOST_WORKERS = 8
_LARGEST_SIDE = 4096
_SESSION = {
    # Idle threads leave their cores to the workers that decode and run other batches.
    "intra_op.allow_spinning": "0",
    "model_external_initializers_file_folder_path": os.devnull,
    # All stages use the one copy of the weights, which halves the memory and the time to start.
    "use_external_initializer_file_buffers_directly": "1",
    "disable_prepacking": "1",
}


@dataclass(frozen=True, eq=False)
class OnnxExtractor:
    """A backbone, as `Encoder` takes it."""

    session: Any
    view: View
    width: int
    key: bytes
    glance: "OnnxExtractor | None" = None

    def resized(self, size: int) -> "OnnxExtractor":
        assert self.glance and self.glance.view.size == size
        return self.glance

    def extract(self, pictures: Sequence[np.ndarray]) -> Extraction:
        pixels = np.stack(pictures).transpose(0, 3, 1, 2).astype(np.float32, order="C")
        features, *attention = self.session.run(None, {"pixels": pixels})
        return Extraction(features, attention[0] if attention else None)

    def scheduled(self) -> AbstractContextManager[Schedule]:
        size = min(64, max(2, _BATCH_PIXELS // self.view.size**2))
        return nullcontext(Schedule(size, min(_cores(), _MOST_WORKERS)))


class ExportedClassifier(Predictor):
    """What `hrn.load` returns for an `.onnx` file. Opening one reads that file alone."""

    def __init__(self, path: Path, content: Content) -> None:
        self.path, self._digest = path, digest(content.description)
        try:
            self._assemble(json.loads(content.description), content.whole)
        except HrnError:
            raise
        except Exception as error:  # ONNX Runtime's errors have no other common base.
            raise damaged(path, error) from error
        distributed.join()

    def __repr__(self) -> str:
        return f"ExportedClassifier({self.path}, {self.tree})"

    def _assemble(self, about: dict[str, Any], content: np.ndarray) -> None:
        if about["version"] > VERSION:
            raise HrnError(
                f"{self.path} has format version {about['version']}, and this hrn reads up to "
                f"version {VERSION}. Upgrade hrn to open it."
            )
        limits.enforce("nodes", len(about["tree"]["paths"]), "The model")
        limits.enforce("levels", len(about["tree"]["levels"]), "The model")
        self.tree, views = Taxonomy(**about["tree"]), Views(**about["views"])
        with np.load(BytesIO(base64.b64decode(about["held_out"]))) as arrays:
            self.held_out = dict(arrays)
        for accuracy, thresholds, warning in about["rules"]:
            self.rules[accuracy] = Thresholds(*thresholds), warning

        def extractor(stage: dict[str, Any], glance: OnnxExtractor | None = None) -> OnnxExtractor:
            view, key = View(**stage["view"]), self._digest + digest(stage["graph"].encode())
            if (
                not 0 < view.size <= view.resize <= _LARGEST_SIDE
                or views.averaging not in TRANSFORMS
            ):
                raise ValueError("its preprocessing is none that hrn does")
            session = _session(stage["graph"], content)
            return OnnxExtractor(session, view, stage["width"], key, glance)

        first, *others = about["backbones"]
        glance = extractor(about["glance"]) if views.second_look else None
        backbones = [extractor(first, glance), *map(extractor, others)]
        self.encoder = Encoder(backbones, views, about["scales"])
        self._head = _session(about["head"], content)

    def classify(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        probabilities, whitened = self._head.run(None, {"features": features.astype(np.float32)})
        return probabilities, whitened

    def fingerprint(self) -> bytes:
        return self._digest

    def explain(self, *arguments: Any, **options: Any) -> NoReturn:
        raise HrnError("Heat maps need gradients, which an exported model lacks. Give its run.")


def _cores() -> int:
    asked = os.environ.get("OMP_NUM_THREADS", "")  # as torch reads it, and torchrun sets it
    return (int(asked) if asked.isdecimal() else os.process_cpu_count()) or 1


def _session(graph: str, content: np.ndarray) -> Any:
    try:
        import onnxruntime
    except ImportError:
        raise HrnError("An exported model needs ONNX Runtime: pip install onnxruntime") from None
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = _cores(), 3
    for name, value in _SESSION.items():
        options.add_session_config_entry(f"session.{name}", value)
    options.add_external_initializers_from_files_in_memory([THIS_FILE], [content], [len(content)])
    session = onnxruntime.InferenceSession(
        base64.b64decode(graph), options, ["CPUExecutionProvider"]
    )
    session.content = content  # It holds the session's weights, so it must live as long.
    return session
