"""One photo's answer: where it stopped and why, with a heat map for each level."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image

from hrn.data.samples import list_samples
from hrn.files import user_path
from hrn.images.finding import one_photo
from hrn.images.photo import Box, Photo, Source
from hrn.inference.decisions import DEFAULT_ACCURACY, answers, thresholds_for
from hrn.metrics.paths import best_paths
from hrn.models.model import Model
from hrn.progress import log
from hrn.reports import figure
from hrn.reports.attended import THUMBNAIL_SIDE, attended_photos
from hrn.reports.figure import Panel
from hrn.reports.heat_maps import cropped, heat_maps
from hrn.runs import Run
from hrn.taxonomy import ROOT, Taxonomy


@dataclass(frozen=True, eq=False)
class Explanation:
    table: pd.DataFrame
    """A row per map: `level`, `node` (its name), `probability`, `path`, and `guess`, which is
    true for a node that the answer does not reach."""
    answer: str
    """The path that `predict` answers with; empty for no answer."""
    reason: str
    """Where the answer stopped and why, in a sentence or two."""
    box: Box | None
    """The part of the photo that was classified, if a given box or the second look cropped it."""
    maps: np.ndarray
    """[K, S, S] in 0 to 1. Each is stretched over the whole upright photo, and 0 outside `box`."""
    panels: list[Panel]
    """The photo, its crop if it has one, and then the maps."""
    attended: pd.DataFrame | None
    """The training photos that weighed most, as `attended_photos` gives them."""

    @property
    def figure(self) -> Image.Image:
        rows = [figure.side_by_side(self.panels)]
        if self.attended is not None and self.attended["thumbnail"].notna().any():
            anchors = self.attended[["thumbnail", "node", "weight"]].to_numpy()
            panels = [Panel(small, "attended to", name, weight) for small, name, weight in anchors]
            rows.append(figure.side_by_side(panels, side=THUMBNAIL_SIDE))
        return figure.stacked([figure.paragraph(self.reason, rows[0].width), *rows])

    def save(self, out: str | Path) -> None:
        figure.save_figure(self.figure, user_path(out))


def explain(
    model: Model,
    photo: Photo,
    node: str | None = None,
    run: Run | None = None,
    accuracy: float = DEFAULT_ACCURACY,
) -> Explanation:
    """Explain the answer at `accuracy`. The maps are of the likeliest path, or that to `node`."""
    tree, thresholds = model.tree, thresholds_for(model.calibration.held_out(), accuracy)
    asked = None if node is None else tree.find(node)
    vector, subject = model.encoder.encode(photo)
    features = torch.tensor(vector, device=model.device)[None]
    probabilities = next(model.blocks(features))
    paths = best_paths(tree, probabilities)
    answer = int(answers(paths, thresholds)[0])
    path = paths.nodes[0] if asked is None else tree.ancestors[asked]
    nodes = path[path != ROOT].tolist()
    table = pd.DataFrame(
        {
            "level": tree.levels[: len(nodes)],
            "node": list(map(tree.name, nodes)),
            "probability": probabilities[0, nodes].astype(float),
            "path": list(map(tree.full_name, nodes)),
            "guess": ~np.isin(nodes, tree.ancestors[answer]),
        }
    )
    maps = heat_maps(model, subject, features, nodes)
    panels = _photo_panels(photo, subject)
    crop = panels[-1].picture
    for (level, name, probability, _, guess), heat in zip(table.to_numpy(), maps, strict=True):
        panels.append(Panel(figure.overlay(crop, heat, guess), level, name, probability, guess))
    if subject.box:
        x, y, width, height = subject.box
        maps = cropped(maps, (-x / width, -y / height, 1 / width, 1 / height), maps.shape[1])
    needed = thresholds.top if answer == ROOT else thresholds.deeper
    reason = why_it_stopped(tree, probabilities[0], paths.nodes[0], answer, needed, accuracy)
    attended = attended_photos(model, features, run)
    return Explanation(table, tree.full_name(answer), reason, subject.box, maps, panels, attended)


def why_it_stopped(
    tree: Taxonomy,
    probabilities: np.ndarray,
    path: np.ndarray,
    answer: int,
    needed: float,
    accuracy: float,
) -> str:
    """Why the node after `answer` on `path` [L] has less of `probabilities` [N] than is `needed`.

    Its probability is lost to other known nodes of its level, or to none: the novelty gate and
    the unlisted leaves take that part.
    """
    if answer != ROOT and tree.is_leaf[answer]:
        return f"The answer is {tree.name(answer)}, at {probabilities[answer]:.2f}."
    level = int(tree.depth(np.array(answer)))
    best, kind = path[level], tree.levels[level]
    # A leaf that ends its branch early competes at the levels below it too.
    rivals = np.flatnonzero((tree.level == level) | (tree.is_leaf & (tree.level < level)))
    rivals = rivals[rivals != best]
    unknown = 1 - probabilities[best] - probabilities[rivals].sum()
    if probabilities[rivals].sum() > max(unknown, 1e-3):
        rival = rivals[probabilities[rivals].argmax()]
        cause = f"It could also be {tree.name(rival)} ({probabilities[rival]:.2f})."
    else:
        cause = f"The photo may show no {kind} that the model knows ({max(unknown, 0):.2f})."
    stop = "There is no answer." if answer == ROOT else f"The answer stops at {tree.name(answer)}."
    digits = 2 if needed - probabilities[best] > 0.01 else 4
    return (
        f"{stop} The likeliest {kind}, {tree.name(best)}, has {probabilities[best]:.{digits}f}, "
        f"and needs {needed:.{digits}f} for answers that are {100 * accuracy:g}% right. {cause}"
    )


def one_sample(photo: Source, boxes: str | Path | None = None) -> Photo:
    """The photo, or the largest of its boxes in MegaDetector's file `boxes`."""
    whole = one_photo(photo)
    found = [sample.photo.box for sample in list_samples(whole.source, boxes)] if boxes else []
    if len(found) > 1:
        log.info(f"{whole.name} has {len(found)} boxes. The largest is explained.")
    largest = max(filter(None, found), key=lambda box: box[2] * box[3], default=None)
    return replace(whole, box=largest)


def _photo_panels(photo: Photo, subject: Photo) -> list[Panel]:
    whole, name = replace(photo, box=None).open(figure.PANEL_SIDE), Path(photo.name).name
    if not subject.box:
        return [Panel(whole, "photo", name)]
    title = "the given box" if subject.box == photo.box else "the second look"
    crop = Panel(subject.open(figure.PANEL_SIDE), "cropped to", title)
    return [Panel(figure.outlined(whole, subject.box), "photo", name), crop]
