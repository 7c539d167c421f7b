"""The `Export` that every adaptor yields, and the steps that the adaptors share."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from hrn.data.problems import some
from hrn.data.readers.columns import header_key
from hrn.errors import HrnError, unknown
from hrn.images.finding import is_photo_name, locate

RANKS = ["kingdom", "phylum", "class", "order", "family", "genus", "species"]
BOX = ["box_x", "box_y", "box_width", "box_height"]
ROLES = ["observation", "group", "split", *BOX]
"""The columns of a label table other than its photos and labels."""
CREDITS = ["license", "author"]
FRAME_TYPES = {
    **dict.fromkeys(["blank", "empty"], "blank"),
    **dict.fromkeys(["human", "person", "homo sapiens"], "human"),
    "vehicle": "vehicle",
}
"""Names for camera-trap frames that show no animal, each with Camtrap DP's word for it."""

_MISSING = ["NA", "NaN", "nan"]  # as R and pandas write a blank
_PROBES = 20
_ROWS_AT_ONCE = 20_000


@dataclass(frozen=True, eq=False)
class Sheet:
    """One of an export's tables. Columns are found however their headers are spelled."""

    cells: pd.DataFrame
    """Text, indexed by the row numbers that the user sees in `file`."""
    file: Path
    base: Path
    """The folder that the paths of photos start from."""

    @cached_property
    def _positions(self) -> dict[str, int]:
        headers = list(enumerate(map(str, self.cells.columns)))[::-1]
        return {header_key(name): at for at, name in headers}

    def has(self, *names: str) -> bool:
        return all(header_key(name) in self._positions for name in names)

    def __getitem__(self, name: str) -> pd.Series:
        """A column, or blanks if there is none of that name."""
        if not self.has(name):
            return pd.Series("", self.cells.index, dtype="str", name=name)
        column = self.cells.iloc[:, self._positions[header_key(name)]].astype("str")
        return column.mask(column.isin(_MISSING), "")

    def first(self, *names: str) -> pd.Series:
        """Each row's first filled cell among these columns."""
        column = self[names[0]]
        for name in filter(self.has, names[1:]):
            column = column.mask(column == "", self[name])
        return column

    def select(self, rows: pd.Series | np.ndarray | slice) -> Self:
        return replace(self, cells=self.cells[rows])

    def require(self, *names: str) -> None:
        if missing := [name for name in names if not self.has(name)]:
            raise HrnError(f"{self.file} has no column {', '.join(missing)}. Export it with it.")

    def refuse(self, bad: pd.Series | np.ndarray, column: str, reason: str) -> None:
        """Raise for the first of the `bad` rows, if any, quoting its cell."""
        if bad.any():
            at = int(bad.argmax())
            cell = self[column].iloc[at][:200]
            raise HrnError(f"{self.file}, row {self.cells.index[at]}: {column} '{cell}' {reason}")

    def numbers(self, name: str) -> pd.Series:
        """A column as floats, with NaN for a blank."""
        text = self[name]
        filled = text != ""
        values = pd.Series(np.nan, text.index)
        values[filled] = pd.to_numeric(text[filled].str.replace(",", "."), errors="coerce")
        self.refuse(filled & ~np.isfinite(values), name, "is not a number. Correct it.")
        return values

    def photos(self, name: str = "image") -> pd.Series:
        """The photos on disk that the user has added in a column, or else the column `name`."""
        if self.has("image"):
            return self["image"]
        if self.has(name) and not is_web_address(self[name].head(100)).any():
            return self[name]
        for header, cells in self.cells.head(100).items():
            if _count_on_disk(filter(is_photo_name, cells), self.base):
                return self[str(header)]
        return self[name]

    def layout(self, *options: pd.Series) -> pd.Series:
        """The way of writing the photos' paths that finds the most files; the first if none do."""
        step = -(-len(options[0]) // _PROBES) or 1
        return max(options, key=lambda paths: _count_on_disk(paths.iloc[::step], self.base))


@dataclass(frozen=True, eq=False)
class Export:
    """Another program's export as a plain label table. A sample is a photo or a box in one."""

    format: str
    samples: pd.DataFrame
    """`image`, the `levels`, those of `ROLES` and `CREDITS` that apply, and `guess`: whether the
    export had only a machine's label."""
    levels: list[str]
    """Coarse to fine."""
    sheet: Sheet
    """The export's own columns, with the rows of `samples`."""
    origin: str = ""
    """The one column that all the levels were read from, if there is one."""
    notes: tuple[str, ...] = ()

    @property
    def file(self) -> Path:
        return self.sheet.file

    @property
    def base(self) -> Path:
        """The folder that the paths of photos start from."""
        return self.sheet.base

    @cached_property
    def table(self) -> pd.DataFrame:
        """The label table, as text, indexed by the row numbers of `file`."""
        roles = [name for name in ROLES if name in self.samples and name not in self.levels]
        return self.samples[["image", *self.levels, *roles]].set_axis(self.sheet.cells.index)

    @property
    def columns(self) -> pd.DataFrame:
        return self.sheet.cells

    def with_levels(self, names: Sequence[str]) -> Self:
        """Apply `--levels`, which picks among `levels` and the export's own columns."""
        if not names or list(map(header_key, names)) == [header_key(self.origin)]:
            return self
        ranks = [re.sub("^taxon(.+)name$", r"\1", header_key(name)) for name in names]
        found = [self._level(name, rank) for name, rank in zip(names, ranks, strict=True)]
        if self.origin and all(level is None for level in found) and len(names) >= len(self.levels):
            found = [self.samples[old].rename(new) for old, new in zip(self.levels, names)]  # noqa: B905
        picked = []
        for name, level in zip(names, found, strict=False):
            if level is None:
                known = dict.fromkeys([*self.levels, *self.sheet.cells.columns])
                raise HrnError(f"{self.file}: {unknown('column', name, known)}")
            picked.append(level)
        labels = pd.concat(picked, axis=1)
        # A blank frame stays a class, whichever rank is now at the top.
        top = self.samples[self.levels[0]]
        orphans = top.str.lower().isin(FRAME_TYPES) & (labels == "").all(axis=1)
        labels.isetitem(0, labels.iloc[:, 0].mask(orphans, top))
        rest = self.samples.drop(columns=[*self.levels, *labels], errors="ignore")
        return replace(self, samples=pd.concat([rest, labels], axis=1), levels=list(labels))

    def _level(self, name: str, rank: str) -> pd.Series | None:
        if level := next((level for level in self.levels if header_key(level) == rank), None):
            return self.samples[level]
        for header in filter(self.sheet.has, [name, f"taxon_{rank}_name"]):
            cells = self.sheet[header].set_axis(self.samples.index)
            return cells.mask(self.samples["guess"], "").rename(rank if header != name else name)
        return None


def assemble(
    format: str,
    sheet: Sheet,
    samples: pd.DataFrame,
    levels: Sequence[str],
    *,
    origin: str = "",
    notes: Iterable[str] = (),
) -> Export:
    """Finish an adaptor's `samples`, which have a row per annotation.

    They are indexed like `sheet`, and need only `image` and the `levels`; NaN is a blank. Machine
    guesses lose their labels, the annotations of a sample become one row, and unused columns go.
    `sheet` is used up.
    """
    levels, notes = list(levels), list(notes)
    samples = samples.set_axis(sheet.cells.index.get_indexer(samples.index))
    samples = samples.sort_index(kind="stable")
    for role in filter(sheet.has, ["observation", "group", "split"]):  # added by the user
        samples[role] = sheet[role].array[samples.index]
    if BOX[0] not in samples and sheet.has(*BOX):
        samples[BOX] = np.column_stack([sheet[name].array[samples.index] for name in BOX])
    guess = samples.pop("guess").eq(True) if "guess" in samples else False
    samples = samples.fillna("").assign(guess=guess)
    samples.loc[samples["guess"], levels] = ""

    if lacking := int((samples["image"] == "").sum()):
        notes.append(f"Rows with no photo are left out: {lacking:,}.")
        samples = samples[samples["image"] != ""]
    if samples.empty:
        raise HrnError(f"{sheet.file} is {format} that names no photo. Export it with its photos.")
    samples, mixed = _merge(samples, levels)
    if guesses := int(samples["guess"].sum()):
        notes.append(f"Unchecked guesses are not labels, so their photos have none: {guesses:,}.")
    if mixed:
        notes.append(
            f"A photo with several labels and no boxes gets only what they share: {some(mixed)}."
        )

    used = [name for name in levels if (samples[name] != "").any()] or levels[-1:]
    unused = [name for name in (*levels, *ROLES) if name in samples and name not in used]
    unused = [name for name in unused if (samples[name] == "").all()]
    if "group" in samples and samples["group"].nunique() == 1:
        unused.append("group")  # Nothing could be held out.
    sheet = replace(sheet, cells=_move_rows(sheet.cells, samples.index.to_numpy()))
    samples = samples.drop(columns=unused).reset_index(drop=True)
    return Export(format, samples, used, sheet, origin, tuple(notes))


def _move_rows(cells: pd.DataFrame, positions: np.ndarray) -> pd.DataFrame:
    """`cells.iloc[positions]`, for positions in order. It empties `cells` as it goes, so that a
    wide table is never in memory twice."""
    if np.array_equal(positions, np.arange(len(cells))):
        return cells
    starts = range(0, len(cells), _ROWS_AT_ONCE)
    blocks = [cells.iloc[start : start + _ROWS_AT_ONCE] for start in starts]
    for name in cells.columns.unique():
        del cells[name]
    parts = np.split(positions % _ROWS_AT_ONCE, np.searchsorted(positions, starts[1:]))
    return pd.concat([blocks.pop(0).iloc[part] for part in parts])


def _merge(samples: pd.DataFrame, levels: list[str]) -> tuple[pd.DataFrame, list[str]]:
    """A row per sample, and the photos whose labels had to be cut back to a common ancestor.

    A label that merely stops earlier than another agrees with it.
    """
    keys = ["image", *(name for name in BOX if name in samples)]
    repeated = samples.duplicated(keys, keep=False).to_numpy()
    if not repeated.any():
        return samples, []
    rows = samples[repeated].reset_index(drop=True)
    reached = np.logical_or.accumulate((rows[levels] != "").to_numpy()[:, ::-1], axis=1)[:, ::-1]
    sample = rows.groupby(keys, sort=False).ngroup()
    labels = rows[levels].where(reached).groupby(sample)
    parted = (labels.nunique() > 1).cummax(axis=1)
    kept = ~samples.duplicated(keys).to_numpy()
    merged, changed = samples[kept].copy(), repeated[kept]
    merged.loc[changed, levels] = labels.first().fillna("").mask(parted, "").to_numpy()
    guessed = rows["guess"].groupby(sample).any() & (labels.count() == 0).all(axis=1)
    merged.loc[changed, "guess"] = guessed.to_numpy()
    return merged, merged["image"][changed][parted.any(axis=1).to_numpy()].tolist()


def numbered(paths: Sequence[Sequence[str]]) -> pd.DataFrame:
    """Labels that are paths as a column per level. Bare names, of any level, are one `label`."""
    depth = max(map(len, paths), default=0)
    names = [f"level{at + 1}" for at in range(depth)] if depth > 1 else ["label"]
    rows = [[*path, *[""] * (len(names) - len(path))] for path in paths]
    return pd.DataFrame(rows, columns=names, dtype="str")


def binomials(genus: pd.Series, epithet: pd.Series) -> pd.Series:
    """Species names from genera and epithets. A name that is already whole is kept."""
    whole = (
        (epithet == "") | (genus == "") | (epithet.str.replace(r"\s.*", "", regex=True) == genus)
    )
    return epithet.where(whole, genus + " " + epithet)


def clipped(boxes: np.ndarray) -> np.ndarray:
    """[P, 4] boxes in fractions, cut to the photo. One with nothing left is NaN."""
    start, end = boxes[:, :2].clip(0, 1), (boxes[:, :2] + boxes[:, 2:]).clip(0, 1)
    inside = np.hstack([start, end - start]).round(6)
    return np.where((inside[:, 2:] > 0).all(axis=1, keepdims=True), inside, np.nan)


def box_cells(boxes: np.ndarray, index: pd.Index) -> pd.DataFrame:
    """[P, 4] boxes in fractions as the cells of a label table; NaN is the whole photo."""
    inside = clipped(boxes)
    boxed = ~np.isnan(inside[:, 0])
    cells = np.full(inside.shape, "", dtype=object)
    cells[boxed] = inside[boxed].astype(str)
    return pd.DataFrame(cells, index, BOX, dtype="str")


def is_web_address(cells: pd.Series) -> pd.Series:
    return cells.str.match("https?://", case=False)


def _count_on_disk(paths: Iterable[str], base: Path) -> int:
    names = [path for path in paths if "://" not in path][:_PROBES]
    return sum(Path(path).is_file() for path in locate(names, base) if path)
