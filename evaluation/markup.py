"""Tables as Markdown and as LaTeX. A user's names stay text in both."""

import re
from collections.abc import Callable

from hrn.errors import printable

from .tables import TEXT_COLUMNS, Entry, Table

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


def as_markdown(title: str, tables: list[Table]) -> str:
    blocks = [f"# {_markdown(title)}"] if title else []
    for table in tables:
        rule = ["---"] * TEXT_COLUMNS + ["---:"] * (len(table.header) - TEXT_COLUMNS)
        rows = [list(map(_markdown, table.header)), rule]
        rows += [_cells(row, _markdown, "**{}**") for group in table.groups for row in group]
        body = "\n".join(f"| {' | '.join(row)} |" for row in rows)
        blocks += [f"## {_markdown(table.title)}", _markdown(table.note), body]
    return "\n\n".join(blocks) + "\n"


def as_latex(tables: list[Table]) -> str:
    return "\n\n".join([r"% Needs \usepackage{booktabs}", *map(_latex_table, tables)]) + "\n"


def _latex_table(table: Table) -> str:
    def line(cells: list[str]) -> str:
        return f"    {' & '.join(cells)} \\\\"

    alignment = "l" * TEXT_COLUMNS + "r" * (len(table.header) - TEXT_COLUMNS)
    lines = [
        r"\begin{table}",
        r"  \centering",
        rf"  \caption{{{_latex(table.title)}. {_latex(table.note)}}}",
        rf"  \begin{{tabular}}{{{alignment}}}",
        r"    \toprule",
        line(list(map(_latex, table.header))),
    ]
    for group in table.groups:
        lines += [r"    \midrule", *(line(_cells(row, _latex, r"\textbf{{{}}}")) for row in group)]
    return "\n".join([*lines, r"    \bottomrule", r"  \end{tabular}", r"\end{table}"])


def _cells(row: list[Entry], escape: Callable[[str], str], bold: str) -> list[str]:
    return [bold.format(escape(text)) if best else escape(text) for text, best in row]


def _markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&#$~]", r"\\\g<0>", printable(text))


def _latex(text: str) -> str:
    return printable(text).translate(_LATEX)
