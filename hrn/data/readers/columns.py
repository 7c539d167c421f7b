"""Which columns of a table are the levels of a tree, and in what order."""

import re
import shlex
import unicodedata
from collections.abc import Iterable, Sequence
from functools import cmp_to_key, lru_cache
from itertools import pairwise

import numpy as np
import pandas as pd

from hrn.data.problems import some
from hrn.data.readers.names import RANKS, is_placeholder
from hrn.data.sheets.reading import UNNAMED
from hrn.errors import HrnError, printable, unknown
from hrn.progress import log
from hrn.taxonomy import name_key


def _words(text: str) -> list[str]:
    return text.split()


_LADDERS = [
    [*RANKS, "scientificname"],
    _words("manufacturer maker make brand family model variant"),
    _words("type model"),
    _words("supercategory category subcategory"),
    _words("coarse fine"),
    [f"{stem}{number}" for number in range(100) for stem in ("level", "l")],
]
"""Names of levels whose order is common knowledge, coarse to fine."""

LABEL_HEADERS = {"label", "labels", "taxon", "taxonomy", "lineage", "path", "name"}
LEVEL_HEADERS = LABEL_HEADERS.union(*_LADDERS)
_CLASS_HEADERS = {"kind", "type", "category", "supercategory", "clade"}
"""Beside familiar ranks, these are levels wherever they fit into the tree."""

_ANSWER_COLUMNS = _words(
    "image label level confidence error runner_up runner_up_p observation photos images"
)

_REMARKS = {UNNAMED} | set(
    _words(
        "id key index date time timestamp datetime year month day note notes comment comments "
        "remark remarks description caption lat latitude lon long lng longitude location locality "
        "site camera observer photographer author by license licence url source confidence "
        "proposed count width height sex age fingerprint thumbnail"
    )
)
"""A header with one of these words says something about a photo other than its class."""

_DATE_OR_MEASURE = re.compile(
    r"\d{1,4}([-/.:])\d\d?\1\d{2,4}(\b|[T_]).*"  # 2024-03-15T10:00, 15.03.2024
    r"|\d{8}[T_ ]\d{4}.*"  # 20240315T1000
    r"|\d\d?[ -][A-Za-z]{3,9}\.?[ -]\d{2,4}\b.*"  # 15-Mar-24
    r"|[A-Za-z]{3,9}\.? \d\d?, \d{4}\b.*"  # March 15, 2024
    r"|\d\d?:\d\d.*"  # 14:05
    r"|-?\d+[.,]\d+([eE][+-]?\d+)?"  # 10.5
)
_NESTED = 0.8
"""Typing errors and shared names keep real levels from nesting perfectly."""
_MOST_ROWS = 20_000
"""As many as are looked at to tell how columns relate."""

_SYNONYMS = _words("species scientificname latinname commonname vernacularname englishname")
"""Headers for one taxon's several names. The first that a table has is the level."""


def parse_levels(levels: str | Sequence[str] | None) -> list[str]:
    """`--levels`, from a sequence or a comma string."""
    names = levels.split(",") if isinstance(levels, str) else list(levels or ())
    names = [name.strip() for name in names if name.strip()]
    if len({header_key(name) for name in names}) < len(names):
        raise HrnError(f"--levels {','.join(names)} names a level twice. Name each once.")
    return names


@lru_cache(maxsize=4096)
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
    taken = {*_ANSWER_COLUMNS, *(f"{name}_p" for name in names)}
    return [f"{name}_name" if name in taken else name for name in names]


def numbered_levels(count: int) -> list[str]:
    return [f"level{number + 1}" for number in range(count)]


def infer_levels(table: pd.DataFrame, file: str, *, row_per_leaf: bool = False) -> list[str]:
    """The columns that hold labels, coarse to fine. Where that is unclear, ask."""
    if not (candidates := label_candidates(table, file)):
        raise HrnError(
            f"{file} has no column of labels. Add a column per level, or name yours with --levels."
        )
    sample = _sample(table[candidates])
    codes = {name: _name_codes(sample[name]) for name in candidates}
    free = set() if row_per_leaf else {name for name in candidates if _is_free_text(sample[name])}
    numbering = {name for name in free if _numbers_rows(sample[name])}
    candidates = [name for name in candidates if name not in numbering] or candidates
    if len(candidates) == 1:
        levels, clear = candidates, True
    elif levels := _ladder(codes):
        others = [name for name in candidates if name not in levels]
        if header_key(levels[-1]) in _SYNONYMS:  # A catalogue number does not divide a species.
            others = [name for name in others if name not in free]
        fitting = [name for name in others if _may_be_level(codes, name, levels)]
        clear = all(header_key(name) in _CLASS_HEADERS and name not in free for name in fitting)
        if fitting := [name for name in fitting if name not in free]:
            levels = _coarse_to_fine(codes, levels + fitting)
    else:
        levels = _coarse_to_fine(codes, candidates)
        clear = all(_refines(codes[a], codes[b]) for a, b in pairwise(levels))
        clear &= levels[-1] not in free
    if not clear:
        raise HrnError(
            f"{file}: it is unclear which of the columns {some(candidates, 20)} are levels. "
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
    keys = set(map(header_key, names))
    synonyms = [key for key in _SYNONYMS if key in keys][1:]
    names = [name for name in names if header_key(name) not in synonyms]
    paths = [name for name in names if _mostly(table[name], re.compile(".+>.+"))]
    return paths if paths and len(_familiar(names)) < 2 else names


def is_top_level(column: pd.Series, below: pd.Series) -> bool:
    """Whether `column` sorts the classes of `below` into fewer, under names that are no codes."""
    sample = _sample(pd.DataFrame({"coarse": column, "fine": below}))
    coarse, fine = _name_codes(sample["coarse"]), _name_codes(sample["fine"])
    if coarse.max() < 1 or (coarse[fine >= 0] < 0).any():
        return False
    nested = _nesting(coarse, fine) == 1 > _nesting(fine, coarse)
    return nested and not _mostly(column, re.compile(r".*\d.*|.|.* ."))


def _sample(table: pd.DataFrame) -> pd.DataFrame:
    return table.sample(_MOST_ROWS, random_state=0) if len(table) > _MOST_ROWS else table


def _name_codes(column: pd.Series) -> np.ndarray:
    """An integer for each name, however it is spelled; -1 for a blank or a placeholder."""
    codes, names = pd.factorize(column)
    if len(names) > _MOST_ROWS // 4:  # Among so many, the odd other spelling makes no difference.
        return np.where((column == "").to_numpy(bool), -1, codes)
    keys = [None if is_placeholder(name) else name_key(name) or None for name in names]
    return pd.factorize(np.array(keys, object))[0][codes]


def _is_remark(header: str) -> bool:
    words = name_key(re.sub(r"(?<=[a-z])(?=[A-Z])|\W", " ", header)).split()
    return header_key(header) not in LEVEL_HEADERS and not _REMARKS.isdisjoint(words)


def _first_cells(column: pd.Series) -> list[str]:
    """Some cells that are not blank, if there are any."""
    cells = list(filter(None, column.head(200).tolist()))
    return cells if len(cells) > 50 else column[column != ""].head(200).tolist()


def _mostly(column: pd.Series, pattern: re.Pattern[str]) -> bool:
    cells = _first_cells(column)
    return 2 * sum(bool(pattern.fullmatch(cell)) for cell in cells) > len(cells)


def _holds_names(column: pd.Series) -> bool:
    is_level = header_key(str(column.name)) in LEVEL_HEADERS
    return bool(_first_cells(column)) and (is_level or not _mostly(column, _DATE_OR_MEASURE))


def _is_free_text(column: pd.Series) -> bool:
    """Remarks, different in nearly every row, would otherwise pass for the finest level."""
    cells = column[column != ""]
    return len(column) >= 20 and cells.nunique() > 0.8 * len(cells)


def _numbers_rows(column: pd.Series) -> bool:
    """Whether a column of free text is made of whole numbers, whatever its header."""
    is_level = header_key(str(column.name)) in LEVEL_HEADERS
    return not is_level and _mostly(column, re.compile(r"\d+\.?"))


def _coarse_to_fine(codes: dict[str, np.ndarray], names: list[str]) -> list[str]:
    def compare(a: str, b: str) -> int:
        return int(np.sign(_nesting(codes[b], codes[a]) - _nesting(codes[a], codes[b])))

    return sorted(names, key=cmp_to_key(compare))


def _familiar(names: Iterable[str]) -> list[str]:
    """The most names that are on one ladder, in its order."""
    keys = {header_key(name): name for name in names}
    return max(([keys[key] for key in ladder if key in keys] for ladder in _LADDERS), key=len)


def _ladder(codes: dict[str, np.ndarray]) -> list[str]:
    """The columns with well-known names of levels, in order, if there are several."""
    if len(known := _familiar(codes)) < 2:
        return []
    # The names may mislead: a last column called `class` is the label, not the rank.
    written = [name for name in codes if name in known]
    return max(
        known,
        written,
        key=lambda order: sum(_nesting(codes[a], codes[b]) for a, b in pairwise(order)),
    )


def _nesting(coarse: np.ndarray, fine: np.ndarray) -> float:
    """1 if each name in `fine` stands under one name in `coarse`; less, the more it has."""
    both = (coarse >= 0) & (fine >= 0)
    pairs = pd.unique(coarse[both] * len(fine) + fine[both])
    return len(pd.unique(fine[both])) / len(pairs) if len(pairs) else 0


def _refines(coarse: np.ndarray, fine: np.ndarray) -> bool:
    """Whether `fine` divides the classes of `coarse`, and is not just other names for them."""
    synonyms = _nesting(fine, coarse) == 1 and np.array_equal(coarse < 0, fine < 0)
    return _nesting(coarse, fine) >= _NESTED and not synonyms


def _may_be_level(codes: dict[str, np.ndarray], name: str, levels: Sequence[str]) -> bool:
    """Whether a column fits into the tree of `levels`, and is more than another name for one."""
    column = codes[name]
    fits = [(_nesting(codes[level], column), _nesting(column, codes[level])) for level in levels]
    return (
        len(np.unique(column[column >= 0])) > 1
        and all(max(fit) >= _NESTED for fit in fits)
        and not any(min(fit) == 1 for fit in fits)
    )
