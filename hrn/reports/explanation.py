"""One photo's probabilities per level, with a heat map for each."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image

from hrn.devices import as_pixels
from hrn.files import user_path
from hrn.images.photo import Photo
from hrn.images.preprocessing import View
from hrn.metrics.paths import best_paths
from hrn.models.model import Model
from hrn.reports.attended import THUMBNAIL_SIDE, attended_photos
from hrn.reports.figure import PANEL_SIDE, Panel, overlay, save_figure, side_by_side, stacked
from hrn.reports.heat_maps import heat_maps
from hrn.runs import Run
from hrn.taxonomy import ROOT


@dataclass(frozen=True, eq=False)
class Explanation:
    table: pd.DataFrame
    """A row per map: `level`, `node` (its name), `probability` and `path`."""
    maps: np.ndarray
    """[K, S, S] in 0 to 1. Each is stretched over the whole upright photo."""
    figure: Image.Image
    attended: pd.DataFrame | None = None
    """The training photos that weighed most, as `attended_photos` gives them."""

    def save(self, out: str | Path) -> None:
        save_figure(self.figure, user_path(out))


def explain(
    model: Model, photo: Photo, node: str | None = None, run: Run | None = None
) -> Explanation:
    """Explain the predicted path or, level by level, the path down to `node`."""
    tree, size = model.tree, model.encoder.backbones[0].view.size
    asked = None if node is None else tree.find(node)
    picture = photo.open(PANEL_SIDE)
    features = torch.tensor(model.encoder.encode(photo).features, device=model.device)[None]
    probabilities = next(model.blocks(features))
    path = best_paths(tree, probabilities).nodes[0] if asked is None else tree.ancestors[asked]
    nodes = path[path != ROOT].tolist()
    # The paper's view cuts the edges off, and a map must cover the whole photo.
    whole = as_pixels([View(size, size)(photo)], model.device)
    maps = heat_maps(model, whole.float(), features, nodes)
    table = pd.DataFrame(
        {
            "level": tree.levels[: len(nodes)],
            "node": list(map(tree.name, nodes)),
            "probability": probabilities[0, nodes].astype(float),
            "path": list(map(tree.full_name, nodes)),
        }
    )
    panels = [Panel(picture, "photo", Path(photo.name).name)]
    for (level, name, probability, _), heat in zip(table.to_numpy(), maps, strict=True):
        panels.append(Panel(overlay(picture, heat), level, name, probability))
    rows, attended = [side_by_side(panels)], attended_photos(model, features, run)
    if attended is not None and attended["thumbnail"].notna().any():
        anchors = attended[["thumbnail", "node", "weight"]].to_numpy()
        panels = [Panel(small, "attended to", name, weight) for small, name, weight in anchors]
        rows.append(side_by_side(panels, side=THUMBNAIL_SIDE))
    return Explanation(table, maps, stacked(rows), attended)
