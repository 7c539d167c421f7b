"""A row of `predict`'s table, in a camera trap's terms."""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd

import hrn
from hrn.data.exports.export import BOX, FRAME_TYPES, clipped
from hrn.errors import HrnError
from hrn.taxonomy import ROOT, Taxonomy, is_stand_in, name_key

CLASSIFIER = f"hrn {hrn.__version__}"


class Answer(NamedTuple):
    image: str
    box: list[float] | None
    path: tuple[str, ...]
    """The named nodes from the top down to the answer; empty where the model is unsure."""
    level: str
    confidence: float | None
    error: str

    @property
    def type(self) -> str:
        """`animal`, `blank`, `human` or `vehicle`."""
        return next(filter(None, map(FRAME_TYPES.get, map(name_key, self.path))), "animal")


def read_answers(tables: Iterable[pd.DataFrame], tree: Taxonomy) -> Iterator[Answer]:
    """The rows of `predict`'s tables, which must have one for each photo or box."""

    @cache
    def lineage(label: str, level: str, *names: str) -> tuple[tuple[str, ...], str]:
        node = tree.index(names[: tree.levels.index(level) + 1]) if label else ROOT
        path = (label,) if node is None else () if node == ROOT else tree.paths[node]
        named = [at for at, name in enumerate(path) if not is_stand_in(name)]
        if named and named[-1] < len(path) - 1:
            level = tree.levels[named[-1]]
        return tuple(path[at] for at in named), level

    for table in tables:
        if "image" not in table:
            raise HrnError("This format has an answer per photo. Leave out --per observation.")
        cells = table.reindex(columns=BOX).apply(pd.to_numeric, errors="coerce")
        boxes = clipped(cells.to_numpy(float)).tolist()
        rows = table[["image", "error", "confidence", "label", "level", *tree.levels]].to_numpy()
        detected = table.get("box_category", [""] * len(table))
        for box, seen, (image, error, confidence, *names) in zip(
            boxes, detected, rows, strict=True
        ):
            path, level = lineage(*names)
            if FRAME_TYPES.get(str(seen).lower()) in ("human", "vehicle"):
                path, level, confidence = (seen,), "", None  # The detector knows these better.
            sure = None if pd.isna(confidence) else round(float(confidence), 4)
            yield Answer(str(image), None if np.isnan(box[0]) else box, path, level, sure, error)
