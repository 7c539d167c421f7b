"""Classify photos into a taxonomy, from labels at mixed levels.

The verbs are imported on first use, so that `import hrn` does not wait for torch.
"""

from importlib import import_module
from typing import Any

from hrn.errors import HrnError

__version__ = "0.3.0"

_HOMES = {
    "Classifier": "hrn.inference.classifier",
    "Method": "hrn.models.method",
    "Taxonomy": "hrn.taxonomy",
    "check": "hrn.data.checks",
    "embed": "hrn.inference.embedding",
    "extend": "hrn.labelling.extend.run",
    "fetch": "hrn.data.fetch",
    "fewshot": "hrn.graphs.fewshot.run",
    "labeller": "hrn.labelling.labeller",
    "load": "hrn.inference.loading",
    "lookup": "hrn.data.lookup",
    "method": "hrn.models.method",
    "refine": "hrn.labelling.refine",
    "serve": "hrn.web.service",
    "train": "hrn.training.run",
}

__all__ = ["HrnError"]
__all__ += list(_HOMES)


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'hrn' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
