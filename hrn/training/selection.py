"""What `auto` chooses on held-out training photos: views, backbones, and whether to fine-tune."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional as F

from hrn import progress
from hrn.config import AUTO, Config
from hrn.data.collection import Collection
from hrn.encoders.backbone import Backbone
from hrn.encoders.embedding import embed
from hrn.encoders.encoder import Encoder, Views
from hrn.encoders.pretrained import spelled_out
from hrn.fitting.fit import Labelled
from hrn.fitting.head import HeadFitter
from hrn.fitting.self_training import fit_whitening, leaf_columns
from hrn.fitting.whitening import Whitening
from hrn.images.photo import Photo

TIE = 0.05
"""An option ties with the best if its loss is larger by less than this share."""
FEWEST_TO_COMPARE = 40
"""Held-out leaf labels."""

_SMALLER = 0.75
_SAMPLE = (160, 400)
"""The sample is a quarter of the training photos, within these bounds."""
_PER_LEAF = 8
_FOLDS = 5
_FEW_LEAVES = 0.1
_AXES = 256
_NEGLIGIBLE_LOSS = 0.005
_PHOTOS_FOR_SCALES = 64
_SCALES = 2 ** torch.arange(1, 7, 0.25)


class Comparison(NamedTuple):
    """How one option did on photos that were held out in turn."""

    question: str
    option: str
    photos: int
    accuracy: float
    loss: float
    """The mean cross-entropy, at the best temperature."""
    chosen: bool = False


class Selection(NamedTuple):
    config: Config
    """With nothing left to choose."""
    encoder: Encoder[Backbone]
    comparisons: list[Comparison]


def select(train: Collection, config: Config, encoder: Encoder[Backbone]) -> Selection:
    """Narrow `pretrained_encoder`'s `encoder` to what pays on `train`. Named backbones stay."""
    if config.backbone != AUTO:
        return Selection(config, balanced(encoder, train.photos), [])
    asked, config = config, spelled_out(config, encoder.backbones[0].device)
    kinds = [backbone.spec.architecture for backbone in encoder.backbones]
    names, comparisons = dict(zip(kinds, config.backbone.split("+"), strict=True)), []
    if len(sample := _sample(train, config.seed)) >= FEWEST_TO_COMPARE:
        judge, tree = _Judge(sample), train.tree
        encoder = replace(encoder, views=_select_views(judge, encoder, asked))
        unseen = np.setdiff1d(tree.leaves, train.nodes)
        coarse = np.unique(train.nodes[~tree.at_leaf(train.nodes)])
        wanted = int(tree.contains(coarse[:, None], unseen).any(axis=0).sum())
        needs_names = config.self_training and wanted > _FEW_LEAVES * len(tree.leaves)
        encoder = _select_backbones(judge, encoder, asked, needs_names)
        comparisons = judge.comparisons
    else:
        progress.log.info("There are too few leaf labels to compare encoders, so all are used.")
    config = replace(
        config,
        backbone="+".join(names[one.spec.architecture] for one in encoder.backbones),
        image_size=encoder.backbones[0].view.size,
        letterbox=encoder.views.letterbox,
        averaging=encoder.views.averaging,
        second_look=encoder.views.second_look,
    )
    return Selection(config, balanced(encoder, train.photos), comparisons)


def balanced(encoder: Encoder[Backbone], photos: list[Photo]) -> Encoder[Backbone]:
    """`encoder` with the scales at which each backbone's features spread equally on `photos`."""
    if len(encoder.backbones) == 1:
        return replace(encoder, scales=())
    with progress.listening(None):
        some = photos[:: len(photos) // _PHOTOS_FOR_SCALES + 1]
        features = embed(replace(encoder, scales=()), some).float()
    parts = (features - features.mean(dim=0)).split([b.width for b in encoder.backbones], dim=1)
    spreads = [float(part.norm()) + 1e-6 for part in parts]
    return replace(encoder, scales=[round(spreads[0] / spread, 3) for spread in spreads])


def _select_views(judge: "_Judge", encoder: Encoder[Backbone], asked: Config) -> Views:
    """Each of the three settings that the user left open, in turn, for the smaller DINOv2."""
    options: dict[str, dict[str, Any]] = {
        # First in a tie, as only it copes with a small subject in a later photo.
        "second_look": {"a second look": True, "one look": False},
        "letterbox": {"stretched": False, "letterboxed": True},
        "averaging": {"one view": "none", "mirror images": "flips", "quarter turns": "turns"},
    }
    views, small = encoder.views, [_smaller(encoder.backbones[0])]
    for setting, values in options.items():
        if getattr(asked, setting) is None:
            candidates = {
                name: Encoder(small, replace(views, **{setting: value}))
                for name, value in values.items()
            }
            views = judge.best(setting.replace("_", " "), candidates).views
    return views


def _select_backbones(
    judge: "_Judge", encoder: Encoder[Backbone], asked: Config, needs_names: bool
) -> Encoder[Backbone]:
    """`needs_names` if many leaves can be known only by their names, which SigLIP 2 reads."""
    (dino, *siglip), views = encoder.backbones, encoder.views
    candidates = {
        f"DINOv2 at {one.view.size} px": Encoder([one], views)
        for one in (_smaller(dino), dino)
        if not (siglip and needs_names)
    }
    if siglip:
        if dino.device.type != "cuda":  # it costs three looks of DINOv2, so it gets only one
            views = replace(views, averaging=asked.averaging or "none")
        if not (asked.second_look or judge.won_clearly("second look")):  # it finds no subject
            candidates["SigLIP 2"] = Encoder(siglip, replace(views, second_look=False))
        candidates["both"] = balanced(replace(encoder, views=views), judge.photos)
    return judge.best("backbone", candidates)


def _smaller(vit: Backbone) -> Backbone:
    patch = vit.model.patch_embed.patch_size[0]
    return vit.resized(max(2, round(_SMALLER * vit.view.size / patch)) * patch)


class _Judge:
    """Compares encoders on one sample, with the same folds, and keeps the record."""

    def __init__(self, sample: Collection) -> None:
        self.photos = sample.photos
        self.comparisons: list[Comparison] = []
        labels = np.unique(sample.nodes, return_inverse=True)[1]
        self._labels_and_folds = torch.tensor(labels), torch.tensor(sample.table["fold"].tolist())

    def best(self, question: str, options: dict[str, Encoder[Backbone]]) -> Encoder[Backbone]:
        """The first of `options`, which come cheapest first, that ties with the best."""
        scores = {
            name: cross_validate(embed(one, self.photos, f"Trying {name}"), *self._labels_and_folds)
            for name, one in options.items()
        }
        self.comparisons += (comparisons := _verdict(question, scores))
        return next(options[one.option] for one in comparisons if one.chosen)

    def won_clearly(self, question: str) -> bool:
        """Whether the first option of `question` beat the others by more than a tie."""
        losses = [one.loss for one in self.comparisons if one.question == question]
        return len(losses) > 1 and not _ties(min(losses[1:]), losses[0])


def cross_validate(features: Tensor, labels: Tensor, folds: Tensor) -> tuple[Tensor, Tensor]:
    """Out-of-fold cosines [P, C] to the whitened class means, which a head starts from; `labels`.

    `features` are [P, F]; `labels` and `folds` [P] count from 0.
    """
    unit = F.normalize(features.float() - features.float().mean(dim=0), dim=1)
    variances, vectors = torch.linalg.eigh(unit @ unit.T)  # P is less than F
    points = (vectors * variances.clamp(min=0).sqrt())[:, -_AXES:]
    classes = int(labels.max()) + 1
    cosines = torch.empty(len(labels), classes)
    for fold in folds.unique():
        held = folds == fold
        whitening = Whitening.fit(points, labels, (~held).float(), classes, Config().shrinkage)
        cosines[held] = whitening.cosines(points[held])
    return cosines, labels


def compare_on_held_out(
    question: str, options: dict[str, tuple[HeadFitter, Labelled | None]], rows: Tensor
) -> list[Comparison]:
    """Each option learns from the photos at `rows`, and is scored on its other leaf labels."""
    scores = {}
    for name, (photos, validation) in options.items():
        held = ~torch.isin(torch.arange(len(photos.labels)), rows)
        features, labels = photos.features[held], photos.labels[held]
        if validation:
            features = torch.cat([features, validation.features])
            labels = torch.cat([labels, validation.labels])
        tree, pca, targets = photos.tree, photos.pca, photos.pseudo_labels(rows)
        whitening = fit_whitening(tree, pca.points, targets, photos.config.shrinkage)
        at_leaf = torch.from_numpy(tree.at_leaf(labels.numpy()))
        columns = leaf_columns(tree, labels[at_leaf])
        scores[name] = whitening.cosines(pca.project(features[at_leaf])), columns
    return _verdict(question, scores)


def _verdict(question: str, scores: dict[str, tuple[Tensor, Tensor]]) -> list[Comparison]:
    """From each option's cosines [P, C] and true columns [P]. The first that ties is chosen."""
    comparisons = []
    for name, (cosines, truth) in scores.items():
        own = [(scale * cosines).softmax(dim=1).gather(1, truth[:, None]) for scale in _SCALES]
        # Smoothing keeps one wrong label from outweighing a hundred right ones.
        loss = min(float(-(0.99 * p + 0.01 / cosines.shape[1]).log().mean()) for p in own)
        accuracy = float((cosines.argmax(dim=1) == truth).float().mean())
        comparisons.append(Comparison(question, name, len(truth), accuracy, loss))
    best = min(one.loss for one in comparisons)
    chosen = next(one for one in comparisons if _ties(one.loss, best))
    figures = ", ".join(f"{t.option} {t.accuracy:.1%} (loss {t.loss:.2f})" for t in comparisons)
    progress.log.info(f"Chose {chosen.option}. On {chosen.photos} held-out photos: {figures}.")
    return [one._replace(chosen=one is chosen) for one in comparisons]


def _ties(loss: float, best: float) -> bool:
    return loss <= best * (1 + TIE) + _NEGLIGIBLE_LOSS


def _sample(train: Collection, seed: int) -> Collection:
    """Leaf-labelled photos, each with a `fold`. They cover whole families, where errors are."""
    tree, rng = train.tree, np.random.default_rng(seed)
    rows = rng.permutation(np.flatnonzero(tree.at_leaf(train.nodes)))
    photos = pd.DataFrame({"node": train.nodes, "group": train.table["group"]}).iloc[rows]
    photos = photos[photos.groupby("node")["group"].transform("nunique") > 1]
    leaves = photos["node"].unique()
    by_family = rng.permutation(len(tree) + 1)[tree.parent[leaves]].argsort(kind="stable")
    size = int(np.clip(len(train) // 4, *_SAMPLE))
    given = photos["node"].value_counts()[leaves[by_family]].clip(upper=_PER_LEAF)
    photos = photos[photos["node"].isin(given.index[given.cumsum() - given < size])]
    # A leaf's groups are dealt to the folds, and each gives one photo before any gives two.
    groups = photos.drop_duplicates("group").sort_values("node", kind="stable")["group"]
    folds = photos["group"].map(pd.Series(np.arange(len(groups)) % _FOLDS, groups))
    photos = photos.assign(fold=folds, frame=photos.groupby(["node", "group"]).cumcount())
    photos = photos.sort_values("frame", kind="stable")
    photos = photos.iloc[photos.groupby("node").cumcount().argsort(kind="stable")[:size]]
    sample = train.select(photos.index.to_numpy())
    return replace(sample, table=sample.table.assign(fold=photos["fold"].to_numpy()))
