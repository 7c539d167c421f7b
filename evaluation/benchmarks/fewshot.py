"""The few-shot methods beside the prototype baseline, as `hrn fewshot` scores them."""

import argparse
import tempfile
import time
from itertools import product
from typing import Any

from hrn.config import SMALL_VIT
from hrn.graphs.fewshot.run import fewshot

from .common import show

_METHODS: list[dict[str, Any]] = [
    {"method": "gnn"},
    {"method": "egnn", "transductive": False},
    {"method": "egnn"},
]
_GNN, _EGNN = ({"siblings": True, "method": method} for method in ("gnn", "egnn"))
_HIDDEN = {"shots": 5, "labelled": 1}
_SHORT = {"backbone": "conv4", "shots": 5, "queries": 15, "steps": 100, "batch_size": 1}

TABLES: dict[str, list[dict[str, Any]]] = {
    "main": [
        {"siblings": siblings, "shots": shots, **method}
        for siblings, shots, method in product((False, True), (1, 5), _METHODS)
    ],
    "variants": [
        _GNN | _HIDDEN,
        _GNN | _HIDDEN | {"active": "random"},
        _GNN | _HIDDEN | {"active": "learned"},
        _EGNN | _HIDDEN,
        _EGNN | {"layers": 1},
        _EGNN | {"layers": 2},
        _EGNN | {"test_ways": 3},
        {"method": "egnn", "test_ways": 10},
        _GNN | {"head_start": False, "steps": 600},
        _EGNN | {"head_start": False, "steps": 600},
    ],
    "conv4": [_SHORT | {"method": method, "episodes": 200} for method in ("gnn", "egnn")],
}
_FIGURES = ("accuracy", "interval", "prototype_accuracy", "gain_interval")


def measure(data: str, settings: dict[str, Any], seed: int) -> dict[str, Any]:
    started = time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        metrics = fewshot(data, out=folder, seed=seed, **{"backbone": SMALL_VIT} | settings)
    named = " ".join(f"{name}={value}" for name, value in settings.items())
    row = {"data": metrics["data"], "settings": named}
    row |= {name: 100 * metrics[name] for name in _FIGURES}
    row |= {f"uneven {name}": 100 * metrics["uneven"][name] for name in _FIGURES}
    return row | {"CPU seconds": time.process_time() - started}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("data", nargs="+", help="label tables or folders")
    parser.add_argument("--seed", type=int, default=0)
    asked = parser.parse_args()
    cases = product(asked.data, TABLES[asked.table])
    show((measure(data, settings, asked.seed) for data, settings in cases), by=["data", "settings"])


if __name__ == "__main__":
    main()
