"""A picture of one episode's edges, layer by layer."""

import matplotlib
import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.nn import functional as F

from hrn.data.collection import Collection
from hrn.fitting.loop import Source
from hrn.graphs.fewshot.classifiers import diagonal
from hrn.graphs.fewshot.episodes import Episodes
from hrn.graphs.fewshot.learner import Learner, encode
from hrn.reports.figure import Panel, side_by_side, stacked
from hrn.reports.plots import BLUE, GREY, ORANGE

_CELL = 64
_SIDE = 560
_COLUMNS = 3


@torch.no_grad()
def edge_picture(
    learner: Learner, source: Source, episode: Episodes, collection: Collection
) -> Image.Image:
    """The classes, then the first graph of `episode`, whose nodes are sorted by class."""
    points, encoded = encode(learner, source, episode)
    points = points[encoded.rows]
    edges = learner.classifier(learner.task(points, encoded)).edges
    count = edges[0].shape[1] if edges else points.shape[1]
    unit, classes = F.normalize(points[0, :count], dim=1), episode.classes[0, :count]
    shown, order = collection.select(episode.rows[0, :count].numpy()), classes.argsort(stable=True)
    pictures = [ImageOps.fit(photo.open(_SIDE), (_SIDE // 2,) * 2) for photo in shown.photos]
    frames = [BLUE if known else GREY for known in episode.labels[0].any(dim=1)]
    frames += [ORANGE] * (count - len(frames))
    icons = [_framed(pictures[node], frames[node]) for node in order]

    def panel(ties: Tensor, caption: str, title: str) -> Panel:
        return Panel(_matrix(ties.cpu().float()[order][:, order], icons), caption, title)

    key = "Frames: blue is a support, grey a hidden label, orange a query"
    panels = [panel(unit @ unit.T, key, "Cosines before the graph")]
    for layer, ties in enumerate(edges, 1):
        panels.append(panel(ties[0], "A row's edges; darker is stronger", f"Layer {layer}"))
    panels.append(panel(classes[:, None] == classes, "Dark where the class is the same", "Truth"))
    firsts = np.unique(classes.numpy(), return_index=True)[1]
    names = [
        Panel(pictures[node], f"class {number}", shown.tree.name(shown.nodes[node]))
        for number, node in enumerate(firsts, 1)
    ]
    return stacked([side_by_side(names, 6, _SIDE // 2), side_by_side(panels, _COLUMNS, _SIDE)])


def _framed(picture: Image.Image, colour: str) -> Image.Image:
    border = _CELL // 10
    return ImageOps.expand(picture.resize((_CELL - 2 * border,) * 2), border, colour)


def _matrix(ties: Tensor, icons: list[Image.Image]) -> Image.Image:
    """`ties` [n, n] without the diagonal, scaled to the strongest, with a photo for each node."""
    ties = ties.masked_fill(diagonal(ties), 0).clamp(min=0)
    colours = matplotlib.colormaps["Blues"]((ties / ties.max().clamp(min=1e-9)).numpy(), bytes=True)
    side = len(icons) * _CELL
    sheet = Image.new("RGB", (side + _CELL,) * 2, "white")
    sheet.paste(
        Image.fromarray(colours).resize((side,) * 2, Image.Resampling.NEAREST), (_CELL,) * 2
    )
    for place, icon in enumerate(icons, 1):
        sheet.paste(icon, (place * _CELL, 0))
        sheet.paste(icon, (0, place * _CELL))
    return sheet
