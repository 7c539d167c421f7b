"""The one table that every reader yields."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from hrn.images.photo import Photo
from hrn.taxonomy import Taxonomy


@dataclass(frozen=True, eq=False)
class Collection:
    """Labelled photos and their tree."""

    tree: Taxonomy
    table: pd.DataFrame
    """A row per photo, indexed from 0:

    - `image`: the photo as the user named it, for tables and messages
    - `source`: what `Photo` opens: an absolute path, a PIL image or an array
    - `node`: the label, at any level, or `ROOT` for none
    - `split`: `train`, `val` or `test`; `test` is the split that is scored
    - `group`: an integer shared by photos that must stay on one side of any split
    - `degraded`: whether the photo is read at a quarter of its resolution
    - `row`: the photo's position in `input_table`
    """
    name: str
    """What figures call these photos, such as `cub`, or `cub-50` for a part of it."""
    complete: bool = False
    """Whether the tree lists every leaf that a photo can show, as the benchmarks' trees do."""
    banner: int = 0
    """Pixels to cut from the bottom of every photo."""
    input_table: pd.DataFrame | None = None
    """The user's table as read, every column as text, or the table that a folder amounts to."""

    def __len__(self) -> int:
        return len(self.table)

    @property
    def nodes(self) -> np.ndarray:
        """[P] int64, the labels."""
        return self.table["node"].to_numpy(np.int64, copy=True)

    @property
    def photos(self) -> list[Photo]:
        rows = zip(self.table["source"], self.table["degraded"], strict=True)
        return [Photo(source, self.banner, degraded) for source, degraded in rows]

    def select(self, rows: np.ndarray | pd.Series) -> Self:
        """The photos picked by a mask or by positions."""
        return replace(self, table=self.table.iloc[np.asarray(rows)].reset_index(drop=True))

    def split(self, *names: str) -> Self:
        return self.select(self.table["split"].isin(names))
