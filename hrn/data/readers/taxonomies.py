"""Reading a taxonomy: a table with a column per level and a row per leaf."""

from collections.abc import Sequence
from importlib.resources import as_file, files
from pathlib import Path

import pandas as pd

from hrn.data.problems import Problems
from hrn.data.readers.columns import (
    LEVEL_HEADERS,
    find_column,
    infer_levels,
    named_columns,
    parse_levels,
)
from hrn.data.readers.labels import Labels
from hrn.data.sheets.reading import read_sheet
from hrn.errors import HrnError, unknown
from hrn.files import user_path
from hrn.taxonomy import Taxonomy, name_key


def built_in_names() -> list[str]:
    names = (file.name for file in files("hrn_hierarchies").iterdir())
    return sorted(name.removesuffix(".csv") for name in names if name.endswith(".csv"))


def read_taxonomy(
    name_or_file: str | Path | Taxonomy, levels: str | Sequence[str] | None = None
) -> Taxonomy:
    """A built-in taxonomy, or one from a file, in which `levels` may name the columns to use."""
    if isinstance(name_or_file, Taxonomy):
        return name_or_file
    name, path = str(name_or_file), user_path(name_or_file)
    if path.is_file() or path.suffix:
        return _read_file(path, parse_levels(levels))
    if name.lower() not in built_in_names():
        raise HrnError(f"{unknown('taxonomy', name, built_in_names())} Or give a file's path.")
    with as_file(files("hrn_hierarchies") / f"{name.lower()}.csv") as built_in:
        return _read_file(built_in, parse_levels(levels))


def _read_file(path: Path, levels: list[str]) -> Taxonomy:
    file = str(path)
    table = read_sheet(path, LEVEL_HEADERS | set(map(name_key, levels)))
    _require_header(table, file)
    # The same flag picks the columns of a label table, which need not be the taxonomy's.
    if len(levels) > 1 and all(find_column(table, level, file) for level in levels):
        columns = named_columns(table, levels, file)
    else:
        columns = infer_levels(table, file, row_per_leaf=True)
    labels = Labels.from_columns(table[columns])
    tree = labels.build_tree(file)
    problems = Problems(file, table.index.to_numpy())
    labels.match(tree, problems)
    problems.settle()
    return tree


def _require_header(table: pd.DataFrame, file: str) -> None:
    """Without a header, the first leaf would be lost and give the levels their names."""
    top = table.columns[0]
    if name_key(top) not in LEVEL_HEADERS and (table.iloc[:, 0] == top).any():
        raise HrnError(
            f"{file} has no header: its first row, which starts with '{top}', is a leaf. Add a "
            "row above it that names the levels, such as order,family,species."
        )
