"""The report's pictures of a method that attends to training photos and learned vectors."""

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from PIL import Image
from sklearn.manifold import TSNE

from hrn.data.collection import Collection
from hrn.models.method import NO_PHOTO, Attending
from hrn.models.model import Model
from hrn.progress import log
from hrn.reports import plots
from hrn.reports.report import Pictures
from hrn.taxonomy import Taxonomy

_MOST_LEAVES = 200
_PHOTOS_PER_LEAF = 10
_MOST_NAMED = 30
_MAPPED_LEAVES = 10
_LONGEST_NAME = 34
_MARKERS = {"photo": ("o", 14), "anchor": ("s", 60), "proxy": ("*", 190)}


@torch.no_grad()
def attention_pictures(model: Model, method: Attending, collection: Collection) -> Pictures:
    """Attention by leaf, and a map. They use test photos, or else training photos."""
    tree, test = model.tree, collection.split("test")
    held_out = tree.at_leaf(test.nodes).any()
    shown = _sample(test if held_out else collection.split("train"), model.config.seed)
    # Not `embed`, which would wait for processes that write no report.
    features = np.stack([model.encoder.encode(photo).features for photo in shown.photos])
    points = model.head.neck(torch.from_numpy(features).to(model.device))
    vectors, owners, photos = (field.cpu().numpy() for field in method.references())
    weights = torch.cat([method.attention(some).cpu() for some in points.split(256)]).numpy()
    labels, leaves, is_anchor = shown.nodes, np.unique(shown.nodes), photos != NO_PHOTO

    by_leaf, hits = {}, {}
    averaging = (leaves[:, None] == labels) / np.unique(labels, return_counts=True)[1][:, None]
    for kind, mask in (("anchors", is_anchor), ("proxies", ~is_anchor)):
        by_leaf[kind] = averaging @ weights[:, mask] @ (owners[mask, None] == leaves)
        hits[kind] = (owners[mask][weights[:, mask].argmax(axis=1)] == labels).mean()
    finding = (
        f"On {len(shown):,} {'test' if held_out else 'training'} photos, the top anchor has the "
        f"photo's leaf for {hits['anchors']:.0%}, and the top proxy for {hits['proxies']:.0%}."
    )
    log.info(finding)
    groups = {
        "photo": (points.cpu().numpy(), labels),
        "anchor": (vectors[is_anchor], owners[is_anchor]),
        "proxy": (vectors[~is_anchor], owners[~is_anchor]),
    }
    return [
        (
            "Mean attention by leaf, in the tree's order. A diagonal means that photos attend to "
            f"their own leaf, and upright stripes that attention ignores the photo. {finding}",
            _matrices(tree, leaves, by_leaf),
        ),
        (
            "Photos, anchors and proxies of the leaves that take the most of each other's "
            "attention, laid out by t-SNE. Distances between clusters mean little.",
            _map(tree, leaves[_most_mixed(by_leaf["proxies"])], groups, model.config.seed),
        ),
    ]


def _sample(collection: Collection, seed: int) -> Collection:
    """A few photos of each leaf, for a run of related leaves where there are many."""
    table = collection.table[collection.tree.at_leaf(collection.nodes)]
    table = table[table["node"].isin(np.unique(table["node"])[:_MOST_LEAVES])]
    some = table.sample(frac=1, random_state=seed).groupby("node").head(_PHOTOS_PER_LEAF)
    return collection.select(some.index.to_numpy())


def _most_mixed(attention: np.ndarray) -> list[int]:
    """The positions of a few leaves, from the largest entries off the diagonal of [C, C]."""
    between = attention - np.eye(len(attention))
    pairs = np.column_stack(np.unravel_index(np.argsort(-between, axis=None), between.shape))
    return sorted(list(dict.fromkeys(pairs.flatten().tolist()))[:_MAPPED_LEAVES])


def _matrices(tree: Taxonomy, leaves: np.ndarray, by_leaf: dict[str, np.ndarray]) -> Image.Image:
    figure = Figure(figsize=(10, 4.6), dpi=140, layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    for axes, (kind, matrix) in zip((left, right), by_leaf.items(), strict=True):
        cells = axes.imshow(matrix, cmap="Blues", norm=PowerNorm(0.5, 0, 1), interpolation="none")
        axes.set(xlabel=f"leaf of the {kind}", xticks=[])
    named = range(0, len(leaves), len(leaves) // _MOST_NAMED + 1)
    names = [_short_name(tree, leaves[row]) for row in named]
    left.set_yticks(named, names, fontsize=7, parse_math=False)
    left.set_ylabel("leaf of the photo")
    figure.colorbar(cells, ax=[left, right], shrink=0.8, label="share of attention")
    return plots.rendered(left)


def _map(
    tree: Taxonomy, leaves: np.ndarray, groups: dict[str, tuple[np.ndarray, np.ndarray]], seed: int
) -> Image.Image:
    """`groups` hold vectors and their leaves, by kind."""
    kinds = np.concatenate([[kind] * len(owners) for kind, (_, owners) in groups.items()])
    vectors, owners = map(np.concatenate, zip(*groups.values(), strict=True))
    kinds, vectors, owners = (field[np.isin(owners, leaves)] for field in (kinds, vectors, owners))
    layout = TSNE(perplexity=min(30, len(vectors) / 3), metric="cosine", random_state=seed)
    places = layout.fit_transform(vectors)
    figure = Figure(figsize=(10, 5), dpi=140, layout="constrained")
    axes = figure.add_subplot(xticks=[], yticks=[])
    colours, handles = colormaps["tab10"](np.arange(len(leaves))), []
    for kind, (marker, size) in _MARKERS.items():
        own, edge = kinds == kind, "none" if kind == "photo" else "black"
        painted = colours[np.searchsorted(leaves, owners[own])]
        across, up = places[own].T
        axes.scatter(across, up, size, painted, marker=marker, edgecolors=edge, linewidths=0.6)
        handles.append(axes.scatter([], [], size, plots.GREY, marker=marker, edgecolors=edge))
    handles += [axes.scatter([], [], color=colour) for colour in colours]
    names = [*_MARKERS, *(_short_name(tree, leaf) for leaf in leaves)]
    legend = figure.legend(handles, names, loc="outside right center", frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return plots.rendered(axes)


def _short_name(tree: Taxonomy, leaf: int) -> str:
    name = tree.name(leaf)
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 1]}…"
