"""`hrn compare`: where several models look in a photo, with a row each and a map per level."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from hrn.errors import HrnError
from hrn.files import user_path
from hrn.images.photo import Source
from hrn.inference.classifier import load
from hrn.progress import track
from hrn.reports.figure import (
    require_figure_file,
    save_figure,
    side_by_side,
    stacked,
)
from hrn.runs import find_model

_SIDE = 300
"""Small enough for five methods to fit on a page."""


def compare(
    photo: Source,
    models: Sequence[str | Path],
    out: str | Path,
    node: str | None = None,
    device: str | None = None,
) -> pd.DataFrame:
    """Draw the figure as `out`, and return a row per map: `run`, `method` and `explain`'s columns.

    Each model explains its own answer or, for maps of the same thing, the path down to `node`.
    """
    require_figure_file(path := user_path(out))
    if not (files := [find_model(model) for model in models]):
        raise HrnError("No run was given. Name the runs to compare.")
    rows, tables = [], []
    for model, file in track(zip(models, files, strict=True), "Explaining", len(files)):
        classifier = load(file, device)
        explanation, method = classifier.explain(photo, node), classifier.config.method
        first, *panels = explanation.panels
        panels.insert(0, first._replace(caption=Path(model).name, title=method))
        rows.append(side_by_side(panels, len(panels), _SIDE))
        tables.append(explanation.table.assign(run=str(model), method=method))
    save_figure(stacked(rows), path)
    return pd.concat(tables, ignore_index=True)
