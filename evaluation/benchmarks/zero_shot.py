"""27 held-out species added from their attributes, with no photo and with a few."""

from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

from hrn.config import SMALL_VIT
from hrn.data.collection import Collection
from hrn.graphs.class_graph import FROM_ATTRIBUTES
from hrn.labelling.extend.graft import NewLeaf, graft
from hrn.labelling.extend.prototypes import described_prototypes, own_prototype
from hrn.models.model import Model

from .common import arguments, frozen_model, photos, show
from .held_out import accuracy, features, never_seen, shot_rows

UNSEEN = 27
_CASES = [
    *((0, method) for method in FROM_ATTRIBUTES),
    *product((1, 5), ("prototype", "learned-graph")),
]


def cub_attributes(folder: Path) -> pd.DataFrame:
    """The 312 attributes in a CUB_200_2011 folder, as a table that `hrn extend` reads."""
    classes = pd.read_csv(folder / "classes.txt", sep=" ", header=None)[1]
    values = np.loadtxt(folder / "attributes" / "class_attribute_labels_continuous.txt")
    return pd.DataFrame(values, index=classes.str.partition(".")[2].rename("leaf"))


def among_unseen(model: Model, test: Collection, unseen: np.ndarray) -> float:
    """The accuracy when only the `unseen` leaves may be the answer."""
    columns = np.array([model.tree.index(test.tree.paths[leaf]) for leaf in unseen])
    probabilities = np.concatenate(list(model.blocks(features(model, test))))
    return 100 * float(np.mean(unseen[probabilities[:, columns].argmax(axis=1)] == test.nodes))


def added(
    model: Model, shots: list[Collection], leaves: np.ndarray, table: pd.DataFrame, method: str
) -> Model:
    paths = [shots[0].tree.paths[leaf] for leaf in leaves]
    own = [features(model, some) for some in shots]
    if method == "prototype":
        prototypes = [own_prototype(model, some) for some in own]
    else:
        prototypes = described_prototypes(model, paths, own, table, method)
    return graft(model, list(map(NewLeaf, paths, prototypes, own)))


def main() -> None:
    parser = arguments(__doc__, any_encoder=False)
    parser.add_argument("--cub", type=Path, required=True, help="a CUB_200_2011 folder")
    asked, rows = parser.parse_args(), []
    table = cub_attributes(asked.cub)
    for data, seed in product(asked.data, range(asked.seeds)):
        full = photos(data, seed, asked.validate)
        # The test species are the same for every seed, so that others can choose the settings.
        unseen, rest = np.split(np.random.default_rng(0).permutation(full.tree.leaves), [UNSEEN])
        known = never_seen(full, unseen)
        if asked.validate:
            full, paths = known, [full.tree.paths[leaf] for leaf in np.roll(rest, -25 * seed)[:25]]
            unseen = np.array([full.tree.index(path) for path in paths])
            known = never_seen(full, unseen)
        before, test = frozen_model(known, backbone=SMALL_VIT, seed=seed), full.split("test")
        new, old = (test.select(np.isin(test.nodes, unseen) == side) for side in (True, False))
        row = {"data": full.name, "photos": "-", "method": "before"}
        rows.append(row | {"seen, among all": accuracy(before, old)})
        for count, method in _CASES:
            shots = [full.select(shot_rows(full, leaf, count, seed)) for leaf in unseen]
            model = added(before, shots, unseen, table, method)
            scores = {
                "seen, among all": accuracy(model, old),
                "unseen, among all": accuracy(model, new),
                "unseen only": among_unseen(model, new, unseen),
            }
            rows.append(row | {"photos": str(count), "method": method} | scores)
    show(rows, by=["data", "photos", "method"])


if __name__ == "__main__":
    main()
