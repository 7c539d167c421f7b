"""Ten held-out leaves added one by one from five photos each, against training anew with them."""

import tempfile
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from hrn.config import SMALL_VIT
from hrn.data.collection import Collection
from hrn.graphs.fewshot.run import fewshot
from hrn.labelling.extend.graft import NewLeaf, graft
from hrn.labelling.extend.prototypes import prototype_from_photos
from hrn.models.model import Model

from .common import arguments, frozen_model, photos, show
from .held_out import accuracy, features, never_seen, shot_rows

LEAVES = 10
SHOTS = 5
_TEACHERS: dict[str, dict[str, Any]] = {"gnn": {}, "egnn": {"transductive": False}}


def one_by_one(model: Model, shots: list[Collection], method: str) -> Model:
    for some in shots:
        own, path = features(model, some), some.tree.paths[some.nodes[0]]
        model = graft(model, [NewLeaf(path, prototype_from_photos(model, own, method), own)])
    return model


def teachers(known: Collection, seed: int) -> Iterator[tuple[str, str]]:
    """Each teacher's name and folder. It sees the old leaves' training photos alone."""
    train = known.split("train")
    labels = list(map(train.tree.full_name, train.nodes))
    table = train.table[["source"]].set_axis(["image"], axis=1).assign(label=labels)
    for method, settings in _TEACHERS.items():
        with tempfile.TemporaryDirectory() as folder:
            short = {"shots": SHOTS, "steps": 50, "episodes": 2, "seed": seed}
            fewshot(table, out=Path(folder), method=method, backbone=SMALL_VIT, **short, **settings)
            yield method, folder


def models(
    full: Collection, new: np.ndarray, seed: int, taught: bool
) -> Iterator[tuple[str, Model]]:
    known = never_seen(full, new)
    yield "before", (before := frozen_model(known, backbone=SMALL_VIT, seed=seed))
    rows = [shot_rows(full, leaf, SHOTS, seed) for leaf in new]
    kept = np.union1d(np.flatnonzero(~np.isin(full.nodes, new)), np.concatenate(rows))
    yield "trained anew", frozen_model(full.select(kept), backbone=SMALL_VIT, seed=seed)
    shots = list(map(full.select, rows))
    yield "prototype", one_by_one(before, shots, "prototype")
    for name, folder in teachers(known, seed) if taught else ():
        yield name, one_by_one(before, shots, folder)


def main() -> None:
    parser = arguments(__doc__, any_encoder=False)
    parser.add_argument("--teachers", action="store_true", help="also learn from gnn and egnn")
    asked, rows = parser.parse_args(), []
    for data, seed in product(asked.data, range(asked.seeds)):
        full = photos(data, seed, asked.validate)
        new = np.random.default_rng(seed).permutation(full.tree.leaves)[:LEAVES]
        test = full.split("test")
        is_new = np.isin(test.nodes, new)
        for name, model in models(full, new, seed, asked.teachers):
            scores = {"old leaves": accuracy(model, test.select(~is_new))}
            if name != "before":
                scores["new leaves"] = accuracy(model, test.select(is_new))
            rows.append({"data": full.name, "model": name} | scores)
    show(rows, by=["data", "model"])


if __name__ == "__main__":
    main()
