"""`report.html`: one offline page about a run, in plain words first and for researchers last."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from PIL import Image, ImageOps

from hrn.config import BASE_VIT, SIGLIP, SMALL_VIT, Config
from hrn.data.collection import Collection
from hrn.metrics.intervals import rates
from hrn.metrics.paths import Paths
from hrn.metrics.scores import judge_answers, leaf_outcomes, node_precision, node_recall
from hrn.reports import plots
from hrn.reports.pages import write_page
from hrn.taxonomy import ROOT, Taxonomy

Pictures = list[tuple[str, Image.Image]]
"""Each with its caption."""

_THUMBNAIL, _ENLARGED = 240, 400
_PAIRS, _MISTAKES_SHOWN, _EXAMPLES_SHOWN = 8, 3, 2
_ROWS_SHOWN = 20
_LEAVES_ADVISED = 5
_FEW_OBSERVATIONS = 50
_FAMILIAR_NAMES = {SMALL_VIT: "DINOv2 ViT-S", BASE_VIT: "DINOv2 ViT-B", SIGLIP: "SigLIP 2"}
_AVERAGED = {"flips": "mirror images", "turns": "quarter turns"}


class Share(NamedTuple):
    """The photos whose answers end at one depth."""

    name: str
    share: float
    depth: float
    """From 0 for no answer to 1 for a leaf."""


def write_report(
    path: Path,
    config: Config,
    collection: Collection,
    history: list[dict[str, float]],
    metrics: dict[str, Any],
    paths: Paths,
    sections: dict[str, Pictures],
    answers: np.ndarray,
    comparisons: Sequence[Any] = (),
    caveat: str = "",
) -> None:
    """`paths` are predicted for the test split. `sections` are further pictures, by heading.

    `answers` [P] are the nodes that `predict` gives there by default, and `caveat` is its warning
    about them, if any. `comparisons` are the options among which `auto` chose.
    """
    tree, train, test = collection.tree, collection.split("train"), collection.split("test")
    names, nodes = _distinct_names(tree), _nodes(train, test, paths, answers)
    nodes["taken_for"] = names[nodes["taken_for"]]
    scored = {}
    if len(test):
        scored = {
            "overall": _overall(train, test, answers),
            "depths": _depths(tree, answers),
            "trade": [(row, _trade(row)) for row in metrics["answers"]],
            "trade_plot": plots.accuracy_against_depth(tree, test.nodes, paths, metrics["answers"]),
            "reliability_plot": plots.reliability_plot(*leaf_outcomes(tree, test.nodes, paths)),
        }
    in_tree_order = nodes.iloc[np.lexsort(tree.ancestors[:-1].T[::-1])]
    write_page(
        path,
        "report.html",
        config=config.to_dict(),
        encoder=describe_encoder(config),
        comparisons=comparisons,
        caveat=caveat,
        metrics=metrics,
        levels=tree.levels,
        leaves=len(tree.leaves),
        even=len(tree.leaves) == tree.sizes[-1],
        training_photos=len(train),
        leaf_labels=tree.at_leaf(train.nodes).sum(),
        advice=_advice(nodes.assign(name=names[:-1])),
        nodes=in_tree_order.astype(object).where(in_tree_order.notna(), None).itertuples(),
        page_size=_ROWS_SHOWN,
        confusions=_confusions(train, test, paths, answers, names),
        history=history,
        training_curve=plots.training_curve,
        sections=sections,
        **scored,
    )


def describe_encoder(config: Config) -> str:
    """The backbones and views of a trained model's `config`, in words."""
    names = config.backbone.split("+")
    first, *others = (_FAMILIAR_NAMES.get(name, Path(name).name) for name in names)
    tuned = " (fine-tuned)" if config.tunes_backbone and config.recipe != "paper" else ""
    parts = [" and ".join([f"{first} at {config.image_size} px{tuned}", *others])]
    parts += ["a second look"] * bool(config.second_look) + ["letterboxed"] * bool(config.letterbox)
    if config.averaging in _AVERAGED:
        parts.append(f"averaged over {_AVERAGED[config.averaging]}")
    return ", ".join(parts)


def thumbnails(collection: Collection, rows: np.ndarray, side: int = _THUMBNAIL) -> Pictures:
    picked = collection.select(rows)
    pictures = (photo.open(side) for photo in picked.photos)
    small = (ImageOps.contain(picture, (side, side)) for picture in pictures)
    return list(zip(picked.table["image"], small, strict=True))


def _observations(collection: Collection) -> np.ndarray:
    """[P] an integer shared by the photos that count as one."""
    return collection.table.get("observation", collection.table["group"]).to_numpy(np.int64)


def _distinct_names(tree: Taxonomy) -> np.ndarray:
    """[N + 1] each node's name, or its whole path if it has a namesake. `ROOT`'s is empty."""
    uses = Counter(path[-1] for path in tree.paths)
    names = [tree.full_name(n) if uses[p[-1]] > 1 else p[-1] for n, p in enumerate(tree.paths)]
    return np.array([*names, ""], dtype=object)


def _overall(train: Collection, test: Collection, answers: np.ndarray) -> dict[str, Any]:
    """How often the answers are right, and how much evidence there is for that."""
    judged, right = judge_answers(test.tree, test.nodes, answers)
    observations, full = _observations(test), judged & test.tree.at_leaf(answers)
    rate = rates(np.zeros(judged.sum(), int), right[judged], observations[judged], 1).iloc[0]
    independent = len(np.unique(observations))
    return {
        "right": rate["share"] if judged.any() else None,
        "full_right": right[full].mean() if full.any() else None,
        "low": rate["low"],
        "high": rate["high"],
        "unchecked": int((~judged & (answers != ROOT)).sum()),
        "observations": independent,
        "groups": test.table["group"].nunique(),
        "shared": np.isin(observations, _observations(train)).sum(),
        "few": independent < _FEW_OBSERVATIONS,
        "untested": len(np.setdiff1d(test.tree.leaves, test.nodes)),
    }


def _depths(tree: Taxonomy, answers: np.ndarray) -> list[Share]:
    """The leaves, then the answers that stop at each level from fine to coarse, then none."""
    full, depths = tree.at_leaf(answers), tree.depth(answers)
    stopped = np.bincount(depths[~full], minlength=len(tree.levels)) / len(answers)
    coarse = [
        Share(f"stops at the {level}", stopped[depth], depth / len(tree.levels) * 0.8)
        for depth, level in enumerate(tree.levels[:-1], 1)
    ]
    return [Share("full answer", full.mean(), 1), *coarse[::-1], Share("no answer", stopped[0], 0)]


def _trade(row: dict[str, float]) -> list[Share]:
    full, none = row["leaf_share"], row["no_answer"]
    between = Share("less specific", round(abs(1 - full - none), 9), 0.4)
    return [Share("full answer", full, 1), between, Share("no answer", none, 0)]


def _nodes(train: Collection, test: Collection, paths: Paths, answers: np.ndarray) -> pd.DataFrame:
    """A row per node, which counts the photos at it or under it."""
    tree, truth, observations = test.tree, test.nodes, _observations(test)
    recall = node_recall(tree, truth, answers, observations)
    intervals = {
        "precision": node_precision(tree, truth, answers, observations),
        "recall": recall,
        "guess": node_recall(tree, truth, paths.leaves, observations),
    }
    columns = {
        "name": [path[-1] for path in tree.paths],
        "above": list(map(tree.full_name, tree.parent.tolist())),
        "level": tree.level,
        "is_leaf": tree.is_leaf,
        "training": _counts(tree, train.nodes),
        "photos": _counts(tree, truth),
        "observations": recall["groups"],
        "given": _counts(tree, answers),
        "taken_for": _taken_for(tree, truth, paths),
    }
    for name, rate in intervals.items():
        columns |= {name: rate["share"], f"{name}_low": rate["low"], f"{name}_high": rate["high"]}
    return pd.DataFrame(columns)


def _counts(tree: Taxonomy, nodes: np.ndarray) -> np.ndarray:
    """[N] how many of `nodes` lie at or under each node."""
    above = tree.ancestors[nodes]
    return np.bincount(above[above != ROOT], minlength=len(tree))


def _taken_for(tree: Taxonomy, truth: np.ndarray, paths: Paths) -> np.ndarray:
    """[N] the commonest wrong guess at each node's level, or `ROOT`."""
    true, guessed = tree.ancestors[truth], np.maximum.accumulate(paths.nodes, axis=1)
    wrong = (true != ROOT) & (true != guessed)
    pairs, counts = np.unique(np.stack([true[wrong], guessed[wrong]]), axis=1, return_counts=True)
    pairs = pairs[:, np.argsort(-counts, kind="stable")]
    nodes, first = np.unique(pairs[0], return_index=True)
    commonest = np.full(len(tree), ROOT)
    commonest[nodes] = pairs[1, first]
    return commonest


def _advice(nodes: pd.DataFrame) -> dict[str, list[Any]]:
    """The leaves that have no label, and those where one more should mend the most answers.

    A leaf's errors are taken to fall in proportion to its labels. With no test photo at all, the
    leaves with fewer labels than the median come first.
    """
    leaves = nodes[nodes["is_leaf"]].rename(columns={"training": "labels"})
    seen = leaves[leaves["labels"] > 0]
    if nodes["photos"].any():
        need = seen["observations"] * (1 - seen["recall"]) / (seen["labels"] + 1)
    else:
        need = seen["labels"].median() - seen["labels"]
    weak = seen.loc[need[need > 0].nlargest(_LEAVES_ADVISED).index]
    unseen = leaves[leaves["labels"] == 0].sort_values("photos", ascending=False, kind="stable")
    return {"weak": list(weak.itertuples()), "unseen": list(unseen["name"])}


def _confusions(
    train: Collection, test: Collection, paths: Paths, answers: np.ndarray, names: np.ndarray
) -> list[dict[str, Any]]:
    """The pairs of a label and a wrong leaf that the most observations have, with photos.

    Two leaves that are taken for each other come once, in the commoner direction.
    """
    tree, truth, guesses = test.tree, test.nodes, paths.leaves
    judged, right = judge_answers(tree, truth, answers)
    photos = pd.DataFrame({"truth": truth, "guess": guesses, "observation": _observations(test)})
    photos = photos.assign(score=paths.leaf_scores, given=judged & ~right)
    wrong = photos[~tree.contains(truth, guesses)].sort_values("score", ascending=False)
    pairs = wrong.groupby(["truth", "guess"])
    commonest: dict[frozenset[int], tuple[int, int]] = {}
    counts = pairs["observation"].agg(["nunique", "size"])
    for pair in counts.nlargest(2 * _PAIRS, ["nunique", "size"]).index:
        commonest.setdefault(frozenset(pair), pair)

    def examples(node: int) -> Pictures:
        under = tree.contains(np.array(node), train.nodes)
        rows = np.random.default_rng(0).permutation(np.flatnonzero(under))
        repeated = pd.Index(_observations(train)[rows]).duplicated()
        return thumbnails(train, rows[~repeated][:_EXAMPLES_SHOWN], _ENLARGED)

    return [
        {
            "truth": names[true],
            "guess": names[guess],
            "count": len(own),
            "given": own["given"].sum(),
            "reversed": ((truth == guess) & (guesses == true)).sum(),
            "total": (truth == true).sum(),
            "mistaken": thumbnails(
                test, own.drop_duplicates("observation").index[:_MISTAKES_SHOWN], _ENLARGED
            ),
            "truth_examples": examples(true),
            "guess_examples": examples(guess),
        }
        for true, guess in list(commonest.values())[:_PAIRS]
        for own in [pairs.get_group((true, guess))]
    ]
