"""A sweep's files: tidy CSVs, the tables as Markdown and as LaTeX, and a plot."""

import re
from pathlib import Path
from textwrap import fill
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hrn.data.sheets.writing import write_csv
from hrn.errors import printable
from hrn.files import replacing, write_text
from hrn.progress import log

from .grid import Experiment
from .tables import Result, Section, Table, sections_of, summary, tables_of, tidy

_PANELS_IN_A_ROW = 2
_LINES = ("-", "--", ":", "-.")
_MARKERS = "osD^vPX"
# pandas' own escaping reaches neither captions, nor `[`, `*`, `<`, `>` and `|`.
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    # After a row's end, these would be read as its arguments.
    | {character: f"{{{character}}}" for character in "[*"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
    }
)


def write_report(folder: Path, experiment: Experiment, results: list[Result]) -> None:
    """The files bear the experiment's name, so that several can share a folder's cells."""
    stem = folder / experiment.name
    write_csv([tidy(results)], f"{stem}.csv")
    if not (sections := sections_of(results)):
        log.warning("No photo was held out, so there is nothing to score.")
        return
    tables = tables_of(sections, experiment)
    pairs = (
        section.differences.assign(table=section.title, conditions=", ".join(section.conditions))
        for section in sections
    )
    write_csv(
        (pair.rename(columns={"column": "relabel"}) for pair in pairs), f"{stem}-differences.csv"
    )
    write_text(Path(f"{stem}.md"), as_markdown(experiment.title, tables))
    write_text(Path(f"{stem}.tex"), as_latex(tables))
    write_plot(Path(f"{stem}.png"), sections)
    log.info(f"Saved the results of {len(results)} cells as {stem}.csv, .md, .tex and .png.")


def as_markdown(title: str, tables: list[Table]) -> str:
    blocks = [f"# {_markdown(title)}"] if title else []
    for table in tables:
        text = table.text.map(_markdown).rename(index=_markdown)
        header, *rows = table._replace(text=text).rows(bold="**{}**")
        rule = ["---"] * text.index.nlevels + ["---:"] * text.shape[1]
        body = "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *rows])
        blocks += [f"## {_markdown(table.title)}", _markdown(table.note), body]
    return "\n\n".join(blocks) + "\n"


def as_latex(tables: list[Table]) -> str:
    return "\n".join(["% Needs \\usepackage{booktabs}\n", *map(_latex_table, tables)])


def _latex_table(table: Table) -> str:
    style = table.text.rename_axis([None, None]).style.format(_latex_entry).format_index(_latex)
    style.apply(lambda _: np.where(table.bold, "textbf:--rwrap", ""), axis=None)
    style.set_table_styles([{"selector": r"footnotesize\tabcolsep=3pt", "props": ":"}])
    latex = style.to_latex(
        caption=_latex(f"{table.title}. {table.note}"),
        column_format="ll" + "r" * table.text.shape[1],
        position_float="centering",
        multirow_align="naive",
        hrules=True,
        clines="skip-last;data",
    )
    return re.sub(r"\\cline.*\n(\\bottomrule\n)?", lambda rule: rule[1] or "\\midrule\n", latex)


def _latex_entry(text: str) -> str:
    """An interval goes under its difference, so that five ratios fit on a page."""
    if not text.endswith("]"):
        return _latex(text)
    lines = text.replace(" ", r"$\\\scriptsize$", 1)
    return r"\begin{tabular}[t]{@{}r@{}}$" + lines + r"$\end{tabular}"


def _markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&#$~]", r"\\\g<0>", printable(text))


def _latex(text: str) -> str:
    return printable(text).translate(_LATEX)


def write_plot(path: Path, sections: list[Section]) -> None:
    """Leaf accuracy against the ratio. A method has one colour, and a variant one kind of line."""
    everything = pd.concat(section.values for section in sections)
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
    stats = summary(section.values)
    leaf_accuracy = stats["metric"].iloc[0]
    stats = stats[stats["metric"] == leaf_accuracy].sort_values("column", kind="stable")
    for (method, variant), own in stats.groupby(["method", "variant"], sort=False):
        number = methods.index(method)
        axes.errorbar(
            own["column"],
            100 * own["mean"],
            100 * own["std"].fillna(0),
            label=fill(printable(own["row"].iloc[0]), 32),
            color=f"C{number}",
            marker=_MARKERS[number % len(_MARKERS)],
            linestyle=_LINES[variants.index(variant) % len(_LINES)],
            markerfacecolor="white" if variants.index(variant) % 2 else None,
            markersize=4.5,
            linewidth=1.2,
            elinewidth=0.6,
        )
    caption = fill(printable(", ".join(section.conditions)), 64, max_lines=3)
    axes.set_title(f"{printable(section.title)}\n{caption}", fontsize=10)
    axes.set_xlabel("share of training photos relabelled to the parent")
    axes.set_ylabel(f"{printable(leaf_accuracy)}, %")
    axes.set_xticks(stats["column"].unique())
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e8ebef")
