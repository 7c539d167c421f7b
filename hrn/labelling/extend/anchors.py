"""Carrying the photos that a method attends to, and their thumbnails, into an extended model.

The extended model numbers its photos anew: first the old anchors, then the new leaf's photos.
"""

import pandas as pd
import torch

from hrn.data.collection import Collection
from hrn.inference.classifier import Classifier
from hrn.models.method import NO_PHOTO, Attending, References
from hrn.models.model import Model
from hrn.reports.attended import read_thumbnails, save_thumbnails
from hrn.runs import Run


def anchors_of(model: Model) -> References:
    """The training photos that `model` attends to, on the CPU. Most methods have none."""
    method = model.head.method
    if not isinstance(method, Attending):
        nothing = torch.zeros(0, dtype=torch.int64)
        return References(torch.zeros(0, method.width), nothing, nothing)
    references = method.references()
    return References(*(field[references.photos != NO_PHOTO].cpu() for field in references))


def carry_thumbnails(old: Classifier, model: Model, learned: Collection, run: Run) -> None:
    """Write `model`'s thumbnails, from those of the `old` run and the newly `learned` photos."""
    anchors = anchors_of(old.model)
    if not len(anchors.photos):
        return
    if not (found := read_thumbnails(old.run, anchors, anchors.photos.tolist())):
        return
    for name, picture in zip(*found, strict=True):
        picture.filename = name  # type: ignore[attr-defined]
    sources = pd.Series([*found[1], *learned.table["source"]], dtype=object)
    table = pd.DataFrame({"source": sources, "degraded": False})
    save_thumbnails(model, Collection(model.tree, table, learned.name), run)
