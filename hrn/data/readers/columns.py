"""Which columns of a table are the levels of a tree, and in what order."""

import re
import shlex
import unicodedata
from collections.abc import Sequence
from functools import cmp_to_key
from itertools import pairwise

import pandas as pd

from hrn.data.problems import some
from hrn.data.sheets.reading import UNNAMED
from hrn.errors import HrnError, printable, unknown
from hrn.progress import log
from hrn.taxonomy import name_key


def _words(text: str) -> list[str]:
    return text.split()


_RANKS = _words("domain kingdom phylum division class order family tribe genus species")
_LADDERS = [
    [prefix + rank for rank in _RANKS for prefix in ("super", "", "sub", "infra")],
    _words("manufacturer maker make brand family model variant"),
    _words("type model"),
    _words("supercategory category subcategory"),
    _words("coarse fine"),
    [f"{stem}{number}" for number in range(100) for stem in ("level", "l")],
]
"""Names of levels whose order is common knowledge, coarse to fine."""

LABEL_HEADERS = {"label", "labels", "taxon", "taxonomy", "lineage", "path", "name"}
LEVEL_HEADERS = LABEL_HEADERS.union(*_LADDERS)

_REMARKS = {UNNAMED} | set(
    _words(
        "id key index date time timestamp datetime year month day note notes comment comments "
        "remark remarks description caption lat latitude lon long lng longitude location locality "
        "site camera observer photographer author by license licence url source confidence "
        "proposed count width height sex age"
    )
)
"""A header with one of these words says something about a photo other than its class."""

_DATE_OR_MEASURE = re.compile(
    r"\d{1,4}([-/.])\d\d?\1\d{2,4}\b.*"  # 2024-03-15, 15.03.2024
    r"|\d\d?:\d\d.*"  # 14:05
    r"|-?\d+[.,]\d+([eE][+-]?\d+)?"  # 10.5
)
_NESTED = 0.8
"""Typing errors and shared names keep real levels from nesting perfectly."""


def parse_levels(levels: str | Sequence[str] | None) -> list[str]:
    """`--levels`, from a sequence or a comma string."""
    names = levels.split(",") if isinstance(levels, str) else list(levels or ())
    names = [name.strip() for name in names if name.strip()]
    if len({header_key(name) for name in names}) < len(names):
        raise HrnError(f"--levels {','.join(names)} names a level twice. Name each once.")
    return names


def header_key(header: str) -> str:
    """One key for `File Name`, `file_name` and `fileName`."""
    return name_key(header).replace(" ", "")


def find_column(table: pd.DataFrame, name: str, file: str) -> str | None:
    """The column with this name, however it is spelled."""
    found = [column for column in table.columns if header_key(column) == header_key(name)]
    if len(found) > 1:
        raise HrnError(f"{file} has {len(found)} columns named '{name}'. Rename or remove one.")
    return found[0] if found else None


def named_columns(table: pd.DataFrame, levels: Sequence[str], file: str) -> list[str]:
    """The columns that `--levels` names."""
    columns = []
    for level in levels:
        if (column := find_column(table, level, file)) is None:
            raise no_such_column(table, level, file)
        columns.append(column)
    return columns


def no_such_column(table: pd.DataFrame, name: str, file: str) -> HrnError:
    return HrnError(f"{file}: {unknown('column', name, table.columns)}")


def level_names(headers: Sequence[str]) -> list[str]:
    """What levels with these headers are called: never the name of another column of `predict`."""
    names = ["_".join(unicodedata.normalize("NFKC", text).lower().split()) for text in headers]
    if len(names) == 1 and names[0] in LABEL_HEADERS:
        return ["class"]
    taken = {"image", "label", "level", "confidence", "error", *(f"{name}_p" for name in names)}
    return [f"{name}_name" if name in taken else name for name in names]


def numbered_levels(count: int) -> list[str]:
    return [f"level{number + 1}" for number in range(count)]


def infer_levels(table: pd.DataFrame, file: str, *, row_per_leaf: bool = False) -> list[str]:
    """The columns that hold labels, coarse to fine. Where that is unclear, ask."""
    candidates = label_candidates(table, file)
    if not row_per_leaf:
        candidates = [name for name in candidates if not _numbers_rows(table[name])] or candidates
    distinct = table[candidates].drop_duplicates()
    if len(candidates) == 1:
        levels, clear = candidates, True
    elif levels := _ladder(distinct):
        others = [name for name in candidates if name not in levels]
        fitting = [name for name in others if _may_be_level(distinct, name, levels)]
        clear = not fitting
        if fitting := [name for name in fitting if not _is_free_text(table[name])]:
            levels = _coarse_to_fine(distinct, levels + fitting)
    else:
        levels = _coarse_to_fine(distinct, candidates)
        clear = all(_refines(distinct[a], distinct[b]) for a, b in pairwise(levels))
        clear &= row_per_leaf or not _is_free_text(table[levels[-1]])
    if not clear:
        raise HrnError(
            f"{file}: it is unclear which of the columns {', '.join(candidates)} are levels. "
            f"Name them, coarse to fine, as in --levels {shlex.quote(','.join(levels))}"
        )
    if unused := [name for name in table if name not in levels]:
        message = f"{file}: labels come from {', '.join(levels)}, not from {some(unused)}."
        log.info("%s", printable(message))
    return levels


def label_candidates(table: pd.DataFrame, file: str) -> list[str]:
    """The columns that neither their header nor their cells rule out."""
    names = [name for name in table if not _is_remark(name)]
    names = [name for name in names if _holds_names(table[find_column(table, name, file)])]
    if not names:
        raise HrnError(
            f"{file} has no column of labels. Add a column per level, or name yours with --levels."
        )
    paths = [name for name in names if _mostly(table[name], re.compile(".+>.+"))]
    return paths if paths and not _ladder(table[names]) else names


def _is_remark(header: str) -> bool:
    words = name_key(re.sub(r"(?<=[a-z])(?=[A-Z])|\W", " ", header)).split()
    return header_key(header) not in LEVEL_HEADERS and not _REMARKS.isdisjoint(words)


def _mostly(column: pd.Series, pattern: re.Pattern[str]) -> bool:
    cells = column[column != ""].head(200)
    return 2 * sum(bool(pattern.fullmatch(cell)) for cell in cells) > len(cells)


def _holds_names(column: pd.Series) -> bool:
    is_level = header_key(str(column.name)) in LEVEL_HEADERS
    return (column != "").any() and (is_level or not _mostly(column, _DATE_OR_MEASURE))


def _is_free_text(column: pd.Series) -> bool:
    """Remarks, different in nearly every row, would otherwise pass for the finest level."""
    cells = column[column != ""]
    return len(column) >= 20 and cells.nunique() > 0.8 * len(cells)


def _numbers_rows(column: pd.Series) -> bool:
    """Whether a column gives each row a whole number of its own, whatever its header."""
    is_level = header_key(str(column.name)) in LEVEL_HEADERS
    return not is_level and _is_free_text(column) and _mostly(column, re.compile(r"\d+\.?"))


def _coarse_to_fine(table: pd.DataFrame, names: list[str]) -> list[str]:
    return sorted(names, key=cmp_to_key(lambda a, b: _compare(table[a], table[b])))


def _ladder(table: pd.DataFrame) -> list[str]:
    """The columns with well-known names of levels, in order, if there are several."""
    keys = {header_key(name): name for name in table}
    known = max(([keys[key] for key in ladder if key in keys] for ladder in _LADDERS), key=len)
    if len(known) < 2:
        return []
    # The names may mislead: a last column called `class` is the label, not the rank.
    written = [name for name in table if name in known]
    return max(
        known,
        written,
        key=lambda order: sum(_nesting(table[a], table[b]) for a, b in pairwise(order)),
    )


def _nesting(coarse: pd.Series, fine: pd.Series) -> float:
    """1 if each name in `fine` stands under one name in `coarse`; less, the more it has."""
    pairs = pd.DataFrame({"coarse": coarse, "fine": fine})[(coarse != "") & (fine != "")]
    pairs = pairs.drop_duplicates()
    if len(pairs) < 10_000:  # In a long table, the odd other spelling makes no difference.
        pairs = pairs.map(name_key).drop_duplicates()
    return pairs["fine"].nunique() / len(pairs) if len(pairs) else 0


def _refines(coarse: pd.Series, fine: pd.Series) -> bool:
    """Whether `fine` divides the classes of `coarse`, and is not just other names for them."""
    synonyms = _nesting(fine, coarse) == 1 and (coarse != "").equals(fine != "")
    return _nesting(coarse, fine) >= _NESTED and not synonyms


def _compare(a: pd.Series, b: pd.Series) -> int:
    """Negative if `a` is the coarser level, and 0 if nothing tells."""
    lead = _nesting(a, b) - _nesting(b, a)
    return -1 if lead > 0 else int(lead < 0)


def _may_be_level(table: pd.DataFrame, name: str, levels: Sequence[str]) -> bool:
    """Whether a column fits into the tree of `levels`, and is more than another name for one."""
    column = table[name]
    fits = [(_nesting(table[level], column), _nesting(column, table[level])) for level in levels]
    return (
        column[column != ""].nunique() > 1
        and all(max(fit) >= _NESTED for fit in fits)
        and not any(min(fit) == 1 for fit in fits)
    )
