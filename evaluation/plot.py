"""Leaf accuracy against the relabel ratio, with a panel for each table of ours."""

from pathlib import Path
from textwrap import fill
from typing import Any

import matplotlib
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hrn.errors import printable
from hrn.files import replacing

from .sections import Section, row_name
from .tables import summary

_PANELS_IN_A_ROW = 2
_LINES = ("-", "--", ":", "-.")
_MARKERS = "osD^vPX"


def write_plot(path: Path, sections: list[Section]) -> None:
    """A method has one colour in every panel, and a variant of it one kind of line."""
    everything = pd.concat(section.figures for section in sections)
    methods, variants = (list(everything[name].unique()) for name in ("method", "variant"))
    columns = min(len(sections), _PANELS_IN_A_ROW)
    rows = -(-len(sections) // columns)
    with matplotlib.rc_context({"text.parse_math": False}), replacing(path) as partial:
        figure = Figure(figsize=(5 * columns + 2.5, 4 * rows), dpi=140, layout="constrained")
        curves: dict[str, Any] = {}
        for number, section in enumerate(sections, 1):
            axes = figure.add_subplot(rows, columns, number)
            _draw(axes, section, methods, variants)
            curves |= {str(curve.get_label()): curve for curve in axes.containers}
        figure.legend(curves.values(), curves, loc="outside right center", frameon=False)
        figure.savefig(partial)


def _draw(axes: Axes, section: Section, methods: list[str], variants: list[str]) -> None:
    stats = summary(section.figures)
    leaf_accuracy = stats["figure"].iloc[0]
    stats = stats[stats["figure"] == leaf_accuracy].sort_values("column", kind="stable")
    for (method, variant), own in stats.groupby(["method", "variant"], sort=False):
        number = methods.index(method)
        axes.errorbar(
            own["column"],
            100 * own["mean"],
            100 * own["std"].fillna(0),
            label=fill(printable(row_name(method, variant)), 32),
            color=f"C{number}",
            marker=_MARKERS[number % len(_MARKERS)],
            linestyle=_LINES[variants.index(variant) % len(_LINES)],
            markerfacecolor="white" if variants.index(variant) % 2 else None,
            markersize=4.5,
            linewidth=1.2,
            elinewidth=0.6,
        )
    caption = fill(printable(", ".join(section.conditions)), 64)
    axes.set_title(f"{printable(section.title)}\n{caption}", fontsize=10)
    axes.set_xlabel("share of training photos relabelled to the parent")
    axes.set_ylabel(f"{printable(leaf_accuracy)}, %")
    axes.set_xticks(stats["column"].unique())
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e8ebef")
