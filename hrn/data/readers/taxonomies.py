"""Reading a taxonomy: a table with a column per level and a row per leaf, or another list."""

import re
from collections.abc import Sequence
from importlib.resources import as_file, files
from pathlib import Path

import pandas as pd

from hrn.data.problems import Problems
from hrn.data.readers.columns import (
    LEVEL_HEADERS,
    find_column,
    header_key,
    infer_levels,
    named_columns,
    parse_levels,
)
from hrn.data.readers.labels import Labels
from hrn.data.sheets.reading import read_sheet
from hrn.errors import HrnError, unknown
from hrn.files import user_path
from hrn.limits import enforce
from hrn.taxonomy import ROOT, Taxonomy, name_key

LOOKUP_COLUMNS = ["query", "match", "gbif_name"]
"""What `lookup` writes after the levels."""

_NAME_HEADERS = {"scientificname", "sciname", "latinname", "commonname", "names", "classes", "taxa"}
_BINOMIAL = re.compile(r"([A-Z][a-z]+)[ _]([a-z-]{2,})\b.*")
_LATIN = re.compile(r".*(a|ae|i|is|us|um|ns|ax|ex|ix|or|os|ps|es|o)")
_EBIRD_LEVELS = {"order1": "order", "primarycomname": "species", "sciname": "species"}


def built_in_names() -> list[str]:
    names = (file.name for file in files("hrn_hierarchies").iterdir())
    return sorted(name.removesuffix(".csv") for name in names if name.endswith(".csv"))


def read_taxonomy(
    name_or_file: str | Path | pd.DataFrame | Taxonomy, levels: str | Sequence[str] | None = None
) -> Taxonomy:
    """A built-in taxonomy, or one from a file, in which `levels` may name the columns to use."""
    if isinstance(name_or_file, Taxonomy):
        return name_or_file
    if isinstance(name_or_file, pd.DataFrame):
        table = name_or_file.astype("str").fillna("").rename(columns=str).reset_index(drop=True)
        return _from_table(table, "The taxonomy", parse_levels(levels))
    name, path = str(name_or_file), user_path(name_or_file)
    if path.is_file() or path.suffix:
        return _read_file(path, parse_levels(levels))
    if name.lower() not in built_in_names():
        raise HrnError(f"{unknown('taxonomy', name, built_in_names())} Or give a file's path.")
    with as_file(files("hrn_hierarchies") / f"{name.lower()}.csv") as built_in:
        return _read_file(built_in, parse_levels(levels))


def read_names(path: Path, headers: Sequence[str] = ()) -> list[str] | None:
    """The entries of a file that has one on each line and no header; None for a table."""
    if path.suffix.lower() not in (".txt", ".csv", "") or not path.is_file():
        return None
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        top = list(filter(None, map(str.strip, file.read(10_000).splitlines())))
    known = LEVEL_HEADERS | _NAME_HEADERS | set(map(header_key, headers))
    cells = (cell.strip(' "') for line in top[:5] for cell in re.split("[,;\t|]", line))
    # The comma in `Pica pica (Linnaeus, 1758)` parts no cells.
    parted = [line for line in top if re.search(r"[;\t|]|,(?! \d{4})", line)]
    if not top or 2 * len(parted) > len(top) or not known.isdisjoint(map(header_key, cells)):
        return None
    # The first line of a CSV is its header, unless it is plainly an entry.
    binomial = _BINOMIAL.fullmatch(top[0]) and known.isdisjoint(name_key(top[0]).split())
    is_entry = ">" in top[0] or (binomial and _are_scientific(top))
    return _lines(path) if is_entry or path.suffix.lower() != ".csv" else None


def _lines(path: Path) -> list[str]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise HrnError(f"{path}: the file's encoding is not UTF-8. Save it as UTF-8.") from error
    enforce("nodes", text.count("\n"), path)
    lines = (re.sub(r'^"(.*)"$', r"\1", line.strip()) for line in text.splitlines())
    return [line for line in lines if line and not line.startswith("# ")]


def _read_file(path: Path, levels: list[str]) -> Taxonomy:
    file = str(path)
    if (names := read_names(path, levels)) is None:
        table = read_sheet(path, LEVEL_HEADERS | set(map(name_key, levels)))
        return _from_table(table, file, levels)
    if all(re.fullmatch(r"\d+ +\d+", line) for line in names):
        return _from_parents(_named_pairs(names, path), file, levels)
    return _from_names(names, file)


def _from_table(table: pd.DataFrame, file: str, levels: list[str]) -> Taxonomy:
    _require_header(table, file)
    keys = {header_key(name): name for name in table}
    # The same flag picks the columns of a label table, which need not be the taxonomy's.
    picked = len(levels) > 1 and all(find_column(table, level, file) for level in levels)
    columns = named_columns(table, levels, file) if picked else []
    if {"category", "primarycomname", "sciname", "family"} <= keys.keys():
        return _from_ebird(table.rename(columns=header_key), file, list(map(header_key, columns)))
    if not picked and {"child", "parent"} <= keys.keys():
        children, parents = table[keys["child"]], table[keys["parent"]]
        if parents.isin(children).any():
            return _from_parents(list(zip(children, parents, strict=True)), file, levels)
    looked_up = set(LOOKUP_COLUMNS) <= set(table)
    if looked_up and not picked:
        columns = list(table.columns[: table.columns.get_loc(LOOKUP_COLUMNS[0])])
    columns = columns or infer_levels(table, file, row_per_leaf=True)
    labels = Labels.from_columns(table[columns])
    tree = labels.build_tree(file)
    problems = Problems(file, table.index.to_numpy())
    nodes = labels.match(tree, problems)
    problems.settle()
    if looked_up:  # A label that was looked up means its row's node, whatever that is called.
        queries = zip(table[LOOKUP_COLUMNS[0]], nodes.tolist(), strict=True)
        tree.aliases |= {name_key(query): node for query, node in queries if node != ROOT}
    return tree


def _require_header(table: pd.DataFrame, file: str) -> None:
    """Without a header, the first leaf would be lost and give the levels their names."""
    top = table.columns[0]
    if name_key(top) not in LEVEL_HEADERS and (table.iloc[:, 0] == top).any():
        raise HrnError(
            f"{file} has no header: its first row, which starts with '{top}', is a leaf. Add a "
            "row above it that names the levels, such as order,family,species."
        )


def _are_scientific(names: list[str]) -> bool:
    """Whether names are binomials, and not common names such as `Blue jay`."""
    long = [name for name in names if re.search("[ _]", name)]
    epithets = [match[2] for name in long if (match := _BINOMIAL.fullmatch(name))]
    latin = sum(bool(_LATIN.fullmatch(epithet)) for epithet in epithets)
    plain = not any(re.search("[>;]", name) for name in long)
    return plain and len(epithets) > 0.9 * len(long) and 2 * latin > len(long)


def _from_names(names: list[str], file: str) -> Taxonomy:
    """Species stand under their genera. Other names, or paths, are read as they are."""
    if not _are_scientific(names):
        return Labels.from_columns(pd.DataFrame({"label": names})).build_tree(file)
    paths = [
        (match[1], name) if (match := _BINOMIAL.fullmatch(name)) else (name,) for name in names
    ]
    return Labels.from_paths(paths, ["genus", "species"]).build_tree(file)


def _named_pairs(lines: list[str], path: Path) -> list[tuple[str, str]]:
    """NABirds' lines of `child parent`, whose numbers `classes.txt` names."""
    classes = path.with_name("classes.txt")
    if not classes.is_file():
        raise HrnError(
            f"{path} lists children and parents by number, but there is no {classes} to name "
            "them. Add it, or give a table with a column per level and a row per leaf."
        )
    names = dict(line.partition(" ")[::2] for line in _lines(classes))
    pairs = [line.split() for line in lines]
    if lacking := next((id for pair in pairs for id in pair if not names.get(id)), None):
        raise HrnError(f"{classes} has no name for {lacking}, which {path} uses. Add it.")
    # Names repeat, so each carries its number until the paths are built.
    return [(f"{names[child]}\0{child}", f"{names[parent]}\0{parent}") for child, parent in pairs]


def _from_parents(pairs: list[tuple[str, str]], file: str, levels: list[str]) -> Taxonomy:
    """The tree of (child, parent) pairs, without a root that holds everything."""
    parents: dict[str, str] = {}
    for child, parent in pairs:
        if parents.setdefault(child, parent) != parent:
            raise HrnError(f"{file} gives '{child.split(chr(0))[0]}' two parents. Keep one.")
    paths = []
    for child in parents:
        path = [child]
        while (parent := parents.get(path[0], "")) and parent != path[0]:
            if parent in path:
                raise HrnError(f"{file} makes '{parent.split(chr(0))[0]}' its own ancestor.")
            path.insert(0, parent)
            enforce("levels", len(path) - 1, file)
        paths.append(path)
    start = len({path[0] for path in paths}) == 1
    named = [[name.split("\0")[0] for name in path[start:]] for path in paths]
    fitting = levels if len(levels) == max(map(len, named)) else []
    return Labels.from_paths(named, fitting).build_tree(file)


def _from_ebird(table: pd.DataFrame, file: str, columns: list[str]) -> Taxonomy:
    """eBird's species are the leaves. Its other rows, and its other names, are aliases.

    A subspecies or form stands for the species that it is reported as; a spuh, slash or hybrid
    for its family or order.
    """
    columns = columns or ["order1" if "order1" in table else "order", "family", "primarycomname"]
    rows = table.assign(
        **{name: "" for name in (*columns, "speciescode", "reportas") if name not in table}
    )
    species = rows["category"].str.lower() == "species"
    if not species.any():
        raise HrnError(f"{file} is eBird's taxonomy, but no row's CATEGORY is 'species'.")
    levels = [_EBIRD_LEVELS.get(column, column) for column in columns]
    tree = Labels.from_paths(rows.loc[species, columns].to_numpy(), levels).build_tree(file)
    ends_in_species = levels[-1] == "species"
    paths = [
        list(filter(None, path if is_species or not ends_in_species else path[:-1]))
        for path, is_species in zip(rows[columns].to_numpy(), species, strict=True)
    ]
    reported = dict(zip(rows["speciescode"], paths, strict=True))
    for path, row in zip(paths, rows.itertuples(), strict=True):
        node = tree.index(reported.get(row.reportas, path) if row.reportas else path)
        if node is not None:
            for name in filter(None, (row.primarycomname, row.sciname, row.speciescode)):
                tree.aliases.setdefault(name_key(name), node)
    for node, names in enumerate(tree.paths):  # `Anatidae`, for `Anatidae (Ducks)`
        tree.aliases.setdefault(name_key(names[-1].partition(" (")[0]), node)
    return tree
