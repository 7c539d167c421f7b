"""The one table that every reader yields."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from hrn.images.photo import Box, Photo, box_text
from hrn.taxonomy import Taxonomy

BOX_COLUMNS = ["box_x", "box_y", "box_width", "box_height"]


@dataclass(frozen=True, eq=False)
class Collection:
    """Labelled samples and their tree. A sample is a photo, or a box in one."""

    tree: Taxonomy
    table: pd.DataFrame
    """A row per sample, indexed from 0:

    - `id`: unique text, made of `image` and the box
    - `image`: the photo as the user named it, for tables and messages
    - `source`: what `Photo` opens: an absolute path, bytes, a PIL image or an array
    - `box_x`, `box_y`, `box_width`, `box_height`: the box, or NaN for the whole photo
    - `node`: the label, at any level, or `ROOT` for none
    - `split`: `train`, `val` or `test`; `test` is the split that is scored
    - `observation`: an integer shared by samples of one subject, which are no separate evidence
    - `group`: an integer shared by samples that stay on one side of any split; never finer
    - `grouped`: whether the input names the sample's observation or group
    - `key`, `conflict`: what `splits.draw` goes by
    - `degraded`: whether the photo is read at a quarter of its resolution
    - `row`: the sample's position in `input_table`; the boxes of one frame may share a row
    """
    name: str
    """What figures call these photos, such as `cub`, or `cub-50` for a part of it."""
    complete: bool = False
    """Whether the tree lists every leaf that a photo can show, as the benchmarks' trees do."""
    banner: int = 0
    """Pixels to cut from the bottom of every photo."""
    input_table: pd.DataFrame | None = None
    """The user's table as read, every column as text, or the table that a folder amounts to."""
    drawn: tuple[float, int] | None = None
    """The test fraction and the seed, if the split was drawn and not named."""

    def __len__(self) -> int:
        return len(self.table)

    @property
    def nodes(self) -> np.ndarray:
        """[P] int64, the labels."""
        return self.table["node"].to_numpy(np.int64, copy=True)

    @property
    def photos(self) -> list[Photo]:
        boxes = as_boxes(self.table.reindex(columns=BOX_COLUMNS).to_numpy(float))
        rows = zip(self.table["source"], self.table["degraded"], boxes, strict=True)
        return [Photo(source, self.banner, degraded, box=box) for source, degraded, box in rows]

    def select(self, rows: np.ndarray | pd.Series) -> Self:
        """The photos picked by a mask or by positions."""
        return replace(self, table=self.table.iloc[np.asarray(rows)].reset_index(drop=True))

    def split(self, *names: str) -> Self:
        return self.select(self.table["split"].isin(names))


def as_boxes(boxes: np.ndarray) -> list[Box | None]:
    """The rows of a [P, 4] array as `Photo` takes them; None for a row of NaN."""
    return [(x, y, width, height) if width > 0 else None for x, y, width, height in boxes.tolist()]


def sample_id(name: str, box: Box | None, seen: Counter[str]) -> str:
    """`a.jpg`, or `a.jpg#0.1,0.2,0.3,0.4` for a box. One that `seen` has counted gains `#2`."""
    plain = f"{name}#{box_text(box)}" if box else name
    seen[plain] += 1
    return plain if seen[plain] == 1 else sample_id(f"{plain}#{seen[plain]}", None, seen)
