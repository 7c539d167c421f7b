"""The report's plots, as SVG that takes the page's colours."""

import io
import re

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from PIL import Image

from hrn.metrics.paths import Paths
from hrn.metrics.scores import answer_metrics, reliability
from hrn.taxonomy import ROOT, Taxonomy

BLUE, ORANGE, GREY = "#2563a8", "#c2410c", "#9aa3af"

_INK, _GRID = "#5b6675", "#dde2e8"
_TOKENS = {BLUE: "accent", ORANGE: "warn", GREY: "muted", _INK: "muted", _GRID: "line"}


def rendered(axes: Axes) -> Image.Image:
    figure, pixels = axes.get_figure(root=True), io.BytesIO()
    assert figure is not None
    figure.savefig(pixels, format="rgba")
    return Image.frombytes("RGBA", figure.canvas.get_width_height(), pixels.getvalue())


def training_curve(history: list[dict[str, float]], name: str) -> Markup:
    axes = _new_plot("epoch", f"training {name}")
    values = [epoch[name] for epoch in history]
    axes.plot(range(1, len(values) + 1), values, color=BLUE, marker="." * (len(values) < 40))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if name == "accuracy":
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    return _as_svg(axes)


def accuracy_against_depth(
    tree: Taxonomy, truth: np.ndarray, paths: Paths, chosen: list[dict[str, float]]
) -> Markup:
    """A curve over all thresholds, with the `chosen` ones of `metrics.json` marked."""
    axes = _new_plot("photos given a full answer", "answers right")
    deepest = (
        np.where(paths.scores >= threshold, paths.nodes, ROOT).max(axis=1)
        for threshold in 1 - np.geomspace(1, 0.005, 60)
    )
    curve = [answer_metrics(tree, truth, answers) for answers in deepest]
    axes.plot(*([point[name] for point in curve] for name in ("leaf_share", "right")), color=BLUE)
    for point in (point for point in chosen if point["right"] is not None):
        place = point["leaf_share"], point["right"]
        axes.plot(*place, "o", color=ORANGE)
        label = f"{point['accuracy']:.0%} asked"
        axes.annotate(label, place, (-6, -12), textcoords="offset points", ha="right", color=ORANGE)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.margins(0.08)
    axes.set_xticks([tick for tick in axes.get_xticks() if 0 <= tick <= 1])
    axes.set_yticks([tick for tick in axes.get_yticks() if 0 <= tick <= 1.000001])
    return _as_svg(axes)


def reliability_plot(confidence: np.ndarray, correct: np.ndarray) -> Markup:
    axes = _new_plot("probability of the predicted leaf", "share right")
    bins = reliability(confidence, correct)
    count, claimed, achieved = bins[:, bins[0] > 0]
    axes.plot([0, 1], [0, 1], color=GREY, linestyle="--", linewidth=1)
    area = 10 + 400 * count / count.sum()
    axes.scatter(claimed / count, achieved / count, area, BLUE, alpha=0.8, clip_on=False)
    return _as_svg(axes)


def _new_plot(x_label: str, y_label: str) -> Axes:
    axes = Figure(figsize=(5, 3.4)).add_axes((0.19, 0.16, 0.77, 0.8))
    axes.set_xlabel(x_label, color=_INK)
    axes.set_ylabel(y_label, color=_INK)
    axes.tick_params(colors=_INK, length=0, pad=6)
    axes.spines[:].set_visible(False)
    axes.grid(color=_GRID)
    axes.set_axisbelow(True)
    return axes


def _as_svg(axes: Axes) -> Markup:
    figure, text = axes.get_figure(root=True), io.StringIO()
    assert figure is not None
    no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(text, format="svg", transparent=True, metadata=no_metadata)
    svg = re.sub("|".join(_TOKENS), lambda colour: f"var(--{_TOKENS[colour[0]]})", text.getvalue())
    return Markup(re.sub(r"font-family: [^;\"]*", "font-family: inherit", svg[svg.index("<svg") :]))
