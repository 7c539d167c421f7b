"""The report's plots."""

import io

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from PIL import Image

from hrn.metrics.paths import Paths
from hrn.metrics.scores import answer_metrics, reliability
from hrn.taxonomy import ROOT, Taxonomy

BLUE, ORANGE, GREY = "#2563a8", "#c2410c", "#9aa3af"


def new_plot(x_label: str, y_label: str) -> Axes:
    axes = Figure(figsize=(5, 3.6), dpi=140).add_axes((0.19, 0.15, 0.77, 0.81))
    axes.set_xlabel(x_label, parse_math=False)
    axes.set_ylabel(y_label, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e8ebef")
    axes.set_axisbelow(True)
    return axes


def rendered(axes: Axes) -> Image.Image:
    figure, pixels = axes.get_figure(root=True), io.BytesIO()
    assert figure is not None
    figure.savefig(pixels, format="rgba")
    return Image.frombytes("RGBA", figure.canvas.get_width_height(), pixels.getvalue())


def training_curve(history: list[dict[str, float]], name: str) -> Image.Image:
    axes = new_plot("epoch", f"training {name}")
    values = [epoch[name] for epoch in history]
    axes.plot(range(1, len(values) + 1), values, color=BLUE, marker="." * (len(values) < 40))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if name == "accuracy":
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    return rendered(axes)


def accuracy_against_depth(
    tree: Taxonomy, truth: np.ndarray, paths: Paths, chosen: list[dict[str, float]]
) -> Image.Image:
    """A curve over all thresholds, with the `chosen` ones of `metrics.json` marked."""
    axes = new_plot(f"mean depth of answer (0: none, {len(tree.levels)}: deepest)", "answers right")
    deepest = (
        np.where(paths.scores >= threshold, paths.nodes, ROOT).max(axis=1)
        for threshold in 1 - np.geomspace(1, 0.01, 40)
    )
    curve = [answer_metrics(tree, truth, answers) for answers in deepest]
    axes.plot(*([point[name] for point in curve] for name in ("mean_depth", "right")), color=BLUE)
    for point in (point for point in chosen if point["right"] is not None):
        place = point["mean_depth"], point["right"]
        axes.plot(*place, "o", color=ORANGE)
        label = f"{point['accuracy']:.0%} asked"
        axes.annotate(label, place, (-6, -12), textcoords="offset points", ha="right", color=ORANGE)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.margins(0.1)
    return rendered(axes)


def reliability_plot(confidence: np.ndarray, correct: np.ndarray) -> Image.Image:
    axes = new_plot("probability of the predicted leaf", "share right")
    bins = reliability(confidence, correct)
    count, claimed, achieved = bins[:, bins[0] > 0]
    axes.plot([0, 1], [0, 1], color=GREY, linestyle="--", linewidth=1)
    area = 10 + 400 * count / count.sum()
    axes.scatter(claimed / count, achieved / count, area, BLUE, alpha=0.8, clip_on=False)
    return rendered(axes)
