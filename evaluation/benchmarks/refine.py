"""`hrn refine` against the truth of the training photos, and its memory on very many photos."""

import argparse
import resource
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hrn.data.collection import Collection
from hrn.data.relabel import relabel
from hrn.encoders.pretrained import pretrained_encoder
from hrn.fitting.head import HeadFitter
from hrn.labelling.contact_sheet import write_contact_sheet
from hrn.labelling.proposals import METHODS, PHOTO_SETTINGS, by_graph, propose
from hrn.labelling.suspects import find_suspects
from hrn.training.recipes import head_fitter
from hrn.training.setup import as_training_sees, resolve

from .common import LIGHT, photos, show

Row = dict[str, Any]

_RATIO = 0.9
_SWAPPED = 0.05
_MANY = 100_000
_RIVALS = METHODS | {
    "learned-graph, dense rows": partial(by_graph, settings=PHOTO_SETTINGS, dense=True)
}


def proposals(truth: Collection, seed: int) -> Iterator[Row]:
    """With nine leaf labels in ten hidden: how many are found, and where the mistakes stand."""
    given = relabel(truth, _RATIO, seed)
    hidden, fitter = truth.tree.leaf_counts[given.nodes] > 1, _fitter(given, seed)
    inferred = fitter.pseudo_labels()
    suspects = find_suspects(fitter, inferred)
    for name, method in _RIVALS.items():
        proposals = propose(fitter, inferred, method, given.nodes)
        leaves, confidence = proposals.doubting(suspects, fitter.labels.numpy())
        wrong = (leaves != truth.nodes)[hidden][np.argsort(confidence[hidden], kind="stable")]
        yield {
            "case": name,
            "right": 100 * (1 - wrong.mean()),
            "mean confidence": 100 * confidence[hidden].mean(),
            "mistakes in the least sure fifth": 100 * wrong[: len(wrong) // 5].sum() / wrong.sum(),
        }


def swaps(truth: Collection, seed: int) -> Iterator[Row]:
    """How many labels that were swapped for a sibling's are listed as suspects."""
    tree, nodes, rng = truth.tree, truth.nodes, np.random.default_rng(seed)
    with_siblings = np.flatnonzero(tree.leaf_counts[tree.parent[nodes]] > 1)
    swapped = rng.permutation(with_siblings)[: round(_SWAPPED * len(nodes))]
    for row in swapped:
        leaf = int(nodes[row])
        same_parent = tree.parent[tree.leaves] == tree.parent[leaf]
        siblings = np.setdiff1d(tree.leaves[same_parent], leaf)
        nodes[row] = rng.choice(siblings)
    fitter = _fitter(replace(truth, table=truth.table.assign(node=nodes)), seed)
    listed = find_suspects(fitter, fitter.pseudo_labels()).rows
    found = np.isin(listed, swapped).sum()
    yield {"case": "swaps", "swapped": len(swapped), "listed": len(listed), "found": found}


def memory(truth: Collection, seed: int) -> Iterator[Row]:
    """All that follows embedding, on noisy copies of the features. The peak is the process's."""
    rows = np.resize(np.arange(len(truth)), _MANY)
    given, few = relabel(truth.select(rows), _RATIO, seed), _fitter(truth, seed)
    features = torch.cat([_noisy(few.features[some]) for some in torch.tensor(rows).chunk(100)])
    fitter = replace(few, features=features, labels=torch.from_numpy(given.nodes))
    inferred = fitter.pseudo_labels()
    suspects = find_suspects(fitter, inferred)
    for name in ("self-training", "learned-graph"):
        found = propose(fitter, inferred, METHODS[name], given.nodes)
        with tempfile.TemporaryDirectory() as folder:
            write_contact_sheet(Path(folder) / "sheet.html", given, fitter, found, suspects, name)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        yield {"case": name, "peak GB": peak * (1 if sys.platform == "darwin" else 1024) / 1e9}


def _noisy(features: Tensor) -> Tensor:
    return features + 0.3 * features.std(dim=0) * torch.randn_like(features)


def _fitter(given: Collection, seed: int) -> HeadFitter:
    config, device = resolve(recipe="frozen", seed=seed, **LIGHT)
    return head_fitter(as_training_sees(given, config), pretrained_encoder(config, device), config)


def main() -> None:
    tables = {table.__name__: table for table in (proposals, swaps, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=tables)
    parser.add_argument("data", nargs="+", help="benchmarks' names, label tables or folders")
    parser.add_argument("--seeds", type=int, default=3)
    asked = parser.parse_args()
    collections = [photos(data).split("train") for data in asked.data]
    rows = (
        {"data": truth.name} | row
        for truth, seed in product(collections, range(asked.seeds))
        for row in tables[asked.table](truth, seed)
    )
    show(rows, by=["data", "case"])


if __name__ == "__main__":
    main()
