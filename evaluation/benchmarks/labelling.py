"""`hrn label` with a simulated expert, who knows every training photo's leaf."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby, product
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

import numpy as np
import pandas as pd

import hrn
from hrn.data.collection import Collection
from hrn.encoders.embedding import embed
from hrn.encoders.encoder import Encoder
from hrn.encoders.names import TextTower
from hrn.encoders.pretrained import pretrained_encoder, spelled_out
from hrn.labelling.labeller import Labeller, Verdict
from hrn.labelling.learner import classify
from hrn.labelling.views import page
from hrn.taxonomy import ROOT, NodePath, Taxonomy
from hrn.training.setup import resolve
from hrn.web.label import QUESTIONS

from .common import arguments, photos, show

PER_LEAF = (0.5, 1, 1.5, 2, 3, 6)
PLANTED = 0.05
COLUMNS, SCREEN = 8, 40
"""A window of 1440 by 900 shows rows of 8 photos: 32 to 48 in all, as the headings leave room."""

Row = dict[str, Any]


@dataclass(frozen=True)
class Expert:
    """The expert labels the training photos. The test photos only score the result."""

    tree: Taxonomy
    features: np.ndarray
    nodes: np.ndarray
    is_test: np.ndarray
    encoder: Encoder
    tower: TextTower | None
    seed: int
    folder: str

    @property
    def truth(self) -> list[NodePath]:
        return [self.tree.paths[node] for node in self.nodes[~self.is_test]]

    def start(self) -> Labeller:
        """A job without labels. The seed is in the photos' ids, which decide the spot checks."""
        out = Path(mkdtemp(dir=self.folder)) / "labels.csv"
        rows = np.arange((~self.is_test).sum())
        images = pd.DataFrame(
            {"image": [str(out.parent / f"{self.seed}-{row}.jpg") for row in rows]}
        )
        labeller = hrn.labeller(images, self.tree, out)
        labeller.encoder, labeller.tower = self.encoder, self.tower
        labeller.add_features(rows, self.features[~self.is_test])
        return labeller

    def answer(self, labeller: Labeller, rows: np.ndarray) -> None:
        truth = self.truth
        labeller.answer([Verdict(row, "label", truth[row]) for row in rows.tolist()])

    def score(self, labeller: Labeller) -> float:
        """The percentage of the test photos whose likeliest class is their leaf."""
        predictions = labeller.update().predictions
        guesses = classify(predictions, self.features[self.is_test])
        nodes = np.array([predictions.state.tree.index(path) for path in self.tree.paths])
        return 100 * (guesses == nodes[self.nodes[self.is_test]]).mean()


def curves(expert: Expert) -> Iterator[Row]:
    """Accuracy by answers. Spot checks count as answers, and every random label is learned from."""
    asking, drawing = expert.start(), expert.start()
    drawing.checks = replace(drawing.checks, rows=drawing.checks.rows[:0])
    done, nobody = 0, np.zeros(len(expert.truth), bool)
    for per_leaf in PER_LEAF:
        count = round(per_leaf * len(expert.tree.leaves))
        expert.answer(drawing, drawing.checks.shuffled[done:count])
        while done < count:
            rows = np.append(*asking.update().questions(min(QUESTIONS, count - done), nobody))
            expert.answer(asking, rows)
            done += len(rows)
        row = {"a leaf": per_leaf, "asked": expert.score(asking), "random": expert.score(drawing)}
        if shown := asking.accuracy():
            row["shown"] = 100 * shown.value
            row["interval"] = 100 * (shown.high - shown.low)
            row["covers"] = 100 * (shown.low <= row["asked"] / 100 <= shown.high)
            row["plateau"] = 100 * asking.has_plateaued()
        yield row


def suspects(expert: Expert) -> Iterator[Row]:
    """The percentage of planted errors that are in the top tenth of the ranking."""
    tree, truth, rng = (
        expert.tree,
        expert.nodes[~expert.is_test],
        np.random.default_rng(expert.seed),
    )
    labeller, found = expert.start(), {}
    for kind in ("any leaf", "a sibling"):
        others = truth[:, None] != tree.leaves
        if kind == "a sibling":
            others &= tree.parent[truth, None] == tree.parent[tree.leaves]
        planted = rng.choice(np.flatnonzero(others.any(axis=1)), round(PLANTED * len(truth)), False)
        labels = truth.copy()
        labels[planted] = [rng.choice(tree.leaves[others[row]]) for row in planted]
        given = [Verdict(row, "label", tree.paths[node]) for row, node in enumerate(labels)]
        change = labeller.answer(given)
        found[kind] = 100 * np.isin(planted, labeller.update().suspects[: len(truth) // 10]).mean()
        labeller.revert(change or 0)
    yield found


def actions(expert: Expert) -> Iterator[Row]:
    """Actions for 100 photos, to label all in "Confirm proposals", regrouping after each screen.

    An action is a key, a click, a drag along one row, or a name chosen from the type-ahead.
    """
    labeller, truth, spent = expert.start(), expert.truth, 0
    while (views := labeller.update()).is_open.any():
        groups = page(views.confirm(np.zeros(len(truth), bool)), SCREEN)
        screen: list[tuple[int, Any]] = []
        names = 0
        for _, node, rows in groups:
            rows = rows[: SCREEN - len(screen)].tolist()
            proposal = None if node == ROOT else views.state.tree.paths[node]
            leaves = Counter(truth[row] for row in rows)
            commonest, count = leaves.most_common(1)[0]
            renamed = count > leaves[proposal] + 1
            names += renamed
            screen += [(row, commonest if renamed else proposal) for row in rows]
        wrong = [truth[row] != label for row, label in screen]
        runs = groupby(enumerate(wrong), lambda item: (item[0] // COLUMNS, item[1]))
        in_bulk = sum(picked for (_, picked), _ in runs) + names + 1
        if in_bulk < wrong.count(False):
            spent += in_bulk
            kinds: list[Any] = ["reject" if picked else "label" for picked in wrong]
            pairs = zip(screen, kinds, strict=True)
            labeller.answer([Verdict(row, kind, label) for (row, label), kind in pairs if label])
        else:  # The cursor moves on by itself, so that a photo takes one action.
            spent += len(screen)
            expert.answer(labeller, np.array([row for row, _ in screen]))
    yield {"actions": 100 * spent / len(truth)}


PARTS = {"curves": curves, "suspects": suspects, "actions": actions}


def plot(rows: list[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    from hrn.reports.plots import BLUE, GREY

    table = pd.DataFrame(rows)
    figure = Figure((9, 2.8), dpi=100, layout="constrained")
    sets = table.groupby("data", sort=False)
    for axes, (name, own) in zip(
        figure.subplots(1, len(sets), squeeze=False)[0], sets, strict=True
    ):
        for (names, runs), arm in product(own.groupby("names", sort=False), ("asked", "random")):
            means = runs.groupby("a leaf")[arm].mean()
            style = "--" if names == "unread" and own["names"].nunique() > 1 else "-"
            axes.plot(
                means, style, color=BLUE if arm == "asked" else GREY, label=f"{arm}, names {names}"
            )
        axes.set(title=name, xlabel="answers a leaf", xticks=[1.5, 3, 6])
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("leaf accuracy, %")
    figure.axes[0].legend(frameon=False, fontsize=8)
    figure.savefig(path)


def _experts(
    collection: Collection, seed: int, folder: str, settings: dict[str, Any]
) -> Iterator[tuple[str, Expert]]:
    config, device = resolve(recipe="frozen", **settings)
    encoder = pretrained_encoder(config, device)
    tower = TextTower.of(encoder, spelled_out(config, device).backbone)
    features = embed(encoder, collection.photos).numpy()
    is_test = (collection.table["split"] == "test").to_numpy()
    expert = Expert(
        collection.tree, features, collection.nodes, is_test, encoder, tower, seed, folder
    )
    if tower:
        yield "read", expert
    yield "unread", replace(expert, tower=None)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--plot", type=Path, help="a picture of the curves")
    asked = parser.parse_args()
    rows: dict[str, list[Row]] = {part: [] for part in asked.parts}
    with TemporaryDirectory() as folder:
        for data, seed in product(asked.data, range(asked.seeds)):
            collection = photos(data, seed, asked.validate)
            experts = list(_experts(collection, seed, folder, asked.encoder))
            for (names, expert), part in product(experts, rows):
                if expert is experts[0][1] or part == "curves":
                    about = {"data": collection.name, "names": names}
                    rows[part] += [about | row for row in PARTS[part](expert)]
    for part, found in rows.items():
        show(found, by=["data", "names", *["a leaf"] * (part == "curves")])
    if asked.plot:
        plot(rows["curves"], asked.plot)


if __name__ == "__main__":
    main()
