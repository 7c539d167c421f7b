"""The labeller's model, which is fitted anew after every answer.

It is the nearest class mean after whitening, with a few rounds of self-training. A class is a
labelled node with no label below it, so a family stands for itself until it is split, or a leaf
whose name alone describes some photos.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from scipy.optimize import brentq
from scipy.special import expit
from torch import Tensor
from torch.nn import functional as F

from hrn.devices import as_pixels
from hrn.encoders.encoder import Encoder
from hrn.encoders.names import TextTower
from hrn.fitting.whitening import PCA, Whitening
from hrn.images.photo import Photo
from hrn.images.preprocessing import View
from hrn.labelling.journal import CHECKED, State
from hrn.labelling.predictions import (
    CANDIDATES,
    LEAST_DOUBT,
    LEAST_SPOT_CHECKS,
    Accuracy,
    Embedding,
    Evaluation,
    Predictions,
)
from hrn.labelling.zero_shot import Names, unseen_share
from hrn.metrics.intervals import rates
from hrn.taxonomy import ROOT, Taxonomy

WIDTH = 192
POWER = 0.15
"""Each principal axis is divided by its variance to this power. At 0.5 that would whiten them."""
POOL = 8192
NEIGHBOURS = 40
ROUNDS = 2
SHRINKAGE = 0.3
TEMPERATURE = 0.04
PSEUDO_LABEL_WEIGHT = 0.2
NAME_WEIGHT = 0.5
KNOWN = np.array([-0.4, 0.2, 4.7, -1.9, 1.0, -2.8, 2.1, 0.9, -0.5])
"""Weights on `_evidence`, for the log-odds that a photo's class is among the model's."""
RIGHT = np.array([-3.5, 1.9, 1.6, -0.8, 0.4, 0.9, 0.8, -0.5, 0.0])
"""The same for the first candidate being right, given that. Both are logistic regressions on
training photos of CUB-50, Cars-98 and Plankton. The spot checks correct their bias."""
LEAST_GAIN = 0.02
"""Labels have stopped helping when doubling them was worth less accuracy than this."""

_ROWS_AT_ONCE = 512
_MOST_FOR_COVERAGE = 2048
_MOST_FOR_GAIN = 1000


def build_embedding(
    features: np.ndarray, rows: np.ndarray, widths: Sequence[int] | None, tower: TextTower | None
) -> Embedding:
    """From the `features` [P, F] of the photos at `rows`, which come in random order.

    The features are those of backbones of these `widths`, which are made to weigh alike.
    """
    sample = torch.from_numpy(features[rows[:POOL]]).float()
    centre = sample.mean(dim=0)
    parts = (sample - centre).split(widths or len(centre), dim=1)
    scales = torch.cat([torch.ones(part.shape[1]) / (part.norm() + 1e-6) for part in parts])
    _, axes, projected = PCA.of(sample * scales)
    spread = projected[:, -WIDTH:].square().mean(dim=0).clamp(min=1e-4) ** POWER
    axes = scales[:, None] * axes[:, -WIDTH:] / spread
    points = torch.zeros(len(features), axes.shape[1])
    for part in _chunks(rows):
        points[part] = F.normalize((torch.from_numpy(features[part]) - centre) @ axes)
    pool = points[rows[:POOL]]
    to_texts = None
    if tower is not None:
        # As a linear function of the points, a name's similarity costs what a class mean's does.
        inputs = F.pad(pool, (0, 1), value=1)
        gram = inputs.T @ inputs + 1e-3 * torch.eye(inputs.shape[1])
        to_texts = torch.linalg.solve(gram, inputs.T @ tower.photos(sample).float()).numpy()
    nearest = [(part @ pool.T).topk(min(NEIGHBOURS, len(pool))) for part in pool.split(1024)]
    similarities, neighbours = (torch.cat(parts) for parts in zip(*nearest, strict=True))
    density = torch.zeros(len(features))
    density[rows[:POOL]] = similarities[:, :10].mean(dim=1)
    for part in _chunks(rows[POOL:]):
        density[part] = density[rows[:POOL]][(points[part] @ pool.T).numpy().argmax(axis=1)]
    return Embedding(
        centre=centre.numpy(),
        axes=axes.numpy(),
        to_texts=to_texts,
        points=points.numpy(),
        ready=np.isin(np.arange(len(features)), rows),
        density=density.numpy(),
        pool=rows[:POOL],
        neighbours=neighbours.numpy(),
        similarities=similarities.numpy(),
    )


class PrototypeClassifier(NamedTuple):
    """C classes in an embedding of D dimensions."""

    nodes: np.ndarray
    """[C] ascending."""
    whitener: Tensor
    """[D, D]"""
    sums: Tensor
    """[C, D] each class's whitened points, weighted and summed."""
    centres: Tensor
    """[C, D] the direction of each class's labelled or named points, before whitening."""
    label_counts: np.ndarray
    """[C]"""
    names: Names | None
    """With a row for each class."""


class Ranking(NamedTuple):
    """The best classes of B photos, as columns of a `PrototypeClassifier`."""

    columns: np.ndarray
    """[B, CANDIDATES], and -1 where there are no more."""
    logits: np.ndarray
    """[B, CANDIDATES], and -inf there."""


def fit(
    tree: Taxonomy, labels: np.ndarray, embedding: Embedding, pool: np.ndarray, names: Names | None
) -> PrototypeClassifier | None:
    """From `labels` [P], which are `ROOT` where they may not be used, and the photos of `pool`."""
    targets, weights = labels.copy(), (labels != ROOT).astype(np.float32)
    if names:
        named = pool[~tree.at_leaf(labels[pool])]
        leaves, confidence = names.seeds(tree, labels, embedding, named)
        seeded = confidence > 0
        targets[named[seeded]] = leaves[seeded]
        weights[named[seeded]] = PSEUDO_LABEL_WEIGHT * confidence[seeded]
    used = np.unique(targets[targets != ROOT])
    if not len(nodes := np.setdiff1d(used, tree.ancestors[tree.parent[used]])):
        return None
    if names:
        under = torch.from_numpy(tree.contains(nodes[:, None], tree.leaves)).float()
        names = names._replace(weights=F.normalize(under, p=1) @ names.weights)
    rows = np.union1d(np.flatnonzero(np.isin(labels, nodes)), pool)
    given = np.isin(labels[rows], nodes)
    points, free = torch.from_numpy(embedding.points[rows]), rows[~given]
    columns = np.searchsorted(nodes, targets[rows]).clip(max=len(nodes) - 1)
    counts = np.bincount(columns[given], minlength=len(nodes))
    weights = (weights * np.isin(targets, nodes))[rows]
    for round_number in range(ROUNDS + 1):
        whitening = Whitening.fit(
            points, torch.from_numpy(columns), torch.from_numpy(weights), len(nodes), SHRINKAGE
        )
        if round_number == 0:
            centres = F.normalize(whitening.means)
        sums = whitening.counts[:, None] * whitening.means @ whitening.whitener
        model = PrototypeClassifier(nodes, whitening.whitener, sums, centres, counts, names)
        if round_number == ROUNDS or not len(free):
            break
        best, _ = _rank(model, tree, embedding.points[free], labels[free])
        columns[~given] = best.columns[:, 0].clip(0)
        weights[~given] = PSEUDO_LABEL_WEIGHT * _confidence(_evidence(model, embedding, free, best))
    return model


def _rank(
    model: PrototypeClassifier,
    tree: Taxonomy,
    points: np.ndarray,
    labels: np.ndarray,
    taught: np.ndarray | bool = False,
) -> tuple[Ranking, Ranking]:
    """The best classes at or under each of `labels` [B], and the best outside.

    The `taught` [B] points were summed into their label's class, and are taken out of it first.
    """
    plain = torch.from_numpy(points)
    whitened = plain @ model.whitener
    directions, prototypes = F.normalize(whitened) / TEMPERATURE, F.normalize(model.sums)
    shape, taught = (len(labels), CANDIDATES), np.broadcast_to(taught, len(labels))
    inside, outside = (Ranking(np.full(shape, -1), np.full(shape, -np.inf)) for _ in range(2))

    def keep(ranking: Ranking, rows: np.ndarray, logits: Tensor) -> None:
        values, columns = logits.topk(count := min(CANDIDATES, len(model.nodes)))
        ranking.logits[rows, :count] = values.numpy()
        ranking.columns[rows, :count] = columns.where(values > -np.inf, -1).numpy()

    is_class, column = np.isin(labels, model.nodes), np.searchsorted(model.nodes, labels)
    for rows in _chunks(np.arange(len(labels))):
        logits = directions[rows] @ prototypes.T
        own = np.flatnonzero((taught & is_class)[rows])
        others = F.normalize(model.sums[column[rows[own]]] - whitened[rows[own]])
        logits[own.tolist(), column[rows[own]]] = (directions[rows[own]] * others).sum(dim=1)
        if model.names:
            logits += NAME_WEIGHT * model.names.accuracy * model.names.logits(plain[rows])
        labelled = labels[rows] != ROOT
        distinct, inverse = np.unique(labels[rows[labelled]], return_inverse=True)
        under = torch.from_numpy(tree.contains(distinct[:, None], model.nodes)[inverse])
        keep(outside, rows[labelled], logits[labelled].masked_fill(under, -np.inf))
        logits[labelled] = logits[labelled].where(under, -np.inf)
        keep(inside, rows, logits)
    return inside, outside


def _evidence(
    model: PrototypeClassifier, embedding: Embedding, rows: np.ndarray, ranking: Ranking
) -> np.ndarray:
    """[B, 9] what speaks for the first class in the `ranking` of the photos at `rows`.

    A softmax alone would be sure of photos whose class has no label yet. Those lie much nearer
    to their unlabelled neighbours than to the labelled photos of any class.
    """
    best, counts = ranking.columns[:, 0], model.label_counts
    margin = np.log1p((ranking.logits[:, 0].clip(-1e4) - ranking.logits[:, 1]).clip(0, 20))
    similarity = np.einsum("bd,bd->b", embedding.points[rows], model.centres.numpy()[best])
    distance = np.log((1.01 - similarity) / (1.01 - embedding.density[rows]))
    support = np.log(counts[best].clip(1, 20))
    unseen = unseen_share(counts)
    trust, unlabelled = model.names.accuracy if model.names else 0, counts[best] == 0
    terms = 1, margin, similarity, distance, support, unseen, trust, unlabelled, trust * unlabelled
    return np.stack(np.broadcast_arrays(*terms), axis=1)


def _confidence(evidence: np.ndarray, bias: float = 0) -> np.ndarray:
    return expit(evidence @ KNOWN + bias) * expit(evidence @ RIGHT + bias)


def _chunks(rows: np.ndarray) -> Iterator[np.ndarray]:
    return (rows[start : start + _ROWS_AT_ONCE] for start in range(0, len(rows), _ROWS_AT_ONCE))


def predict(
    state: State,
    embedding: Embedding,
    texts: np.ndarray | None,
    checks: np.ndarray,
    apart: np.ndarray,
) -> Predictions:
    """Fit to all labels but those of the photos `apart` [P], and calibrate on those at `checks`."""
    tree, blank = state.tree, Predictions.blank(state, embedding)
    result = blank._replace(texts=texts, coverage=_coverage(state, embedding, apart))
    labels = np.where(embedding.ready & ~apart, state.labels, ROOT)
    names = Names.fit(tree, texts, labels, embedding)
    model = fit(tree, labels, embedding, embedding.pool[~apart[embedding.pool]], names)
    if model is None:
        return result
    rows = np.flatnonzero(embedding.ready)
    inside, outside = _rank(model, tree, embedding.points[rows], state.labels[rows], ~apart[rows])

    # A class's only photo leaves nothing to compare it with.
    alone = np.isin(labels[rows], model.nodes[model.label_counts == 1])
    judged = (inside.columns[:, 0] >= 0) & ~alone & (state.sources[rows] != CHECKED)
    result.doubt[rows[judged]] = outside.logits[judged, 0] - inside.logits[judged, 0]
    deepen = (state.is_open & (result.doubt <= LEAST_DOUBT))[rows, None]
    # A coarse label that is a class itself is no proposal for its own photos.
    inside.columns[np.isin(state.labels[rows], model.nodes)] = -1
    best = Ranking(*(np.where(deepen, *pair) for pair in zip(inside, outside, strict=True)))

    checks = _scorable(model, state, embedding, checks)
    guesses, evidence = _guess(model, tree, embedding, checks)
    bias = _bias(evidence, guesses == state.labels[checks])
    evidence = _evidence(model, embedding, rows, best)
    found = best.columns >= 0
    first = _confidence(evidence, bias) * np.where(deepen[:, 0], 1, expit(result.doubt[rows] / 2))
    known = expit(evidence @ KNOWN + bias)
    # The other candidates share what is left for known classes, and none outdoes the first.
    shares = np.exp((best.logits[:, 1:] - best.logits[:, 1:2].clip(-1e4)) / 2)
    left = np.where(deepen[:, 0], known - first, 0)[:, None]
    rest = left * shares / shares.sum(axis=1, keepdims=True).clip(1)
    rest = rest.clip(max=first[:, None])
    result.candidates[rows] = np.where(found, model.nodes[best.columns], ROOT)
    result.probabilities[rows] = np.column_stack([first, rest]) * found
    result.novelty[rows] = (1 - known) * found[:, 0]
    return result._replace(model=model, bias=bias)


def _scorable(
    model: PrototypeClassifier, state: State, embedding: Embedding, checks: np.ndarray
) -> np.ndarray:
    """The `checks` that tell right from wrong, which an answer coarser than the classes cannot."""
    tree = state.tree
    coarser = np.isin(state.labels[checks], tree.ancestors[tree.parent[model.nodes]])
    return checks[embedding.ready[checks] & (state.labels[checks] != ROOT) & ~coarser]


def _guess(
    model: PrototypeClassifier, tree: Taxonomy, embedding: Embedding, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The likeliest class of each photo at `rows`, whatever its label, and the evidence for it."""
    best, _ = _rank(model, tree, embedding.points[rows], np.full(len(rows), ROOT))
    return model.nodes[best.columns[:, 0]], _evidence(model, embedding, rows, best)


def classify(predictions: Predictions, features: np.ndarray) -> np.ndarray:
    """[B] the likeliest class of photos from outside the collection, by their `features` [B, F]."""
    embedding, model, unlabelled = predictions.embedding, predictions.model, [ROOT] * len(features)
    points = F.normalize(torch.from_numpy((features - embedding.centre) @ embedding.axes)).numpy()
    best, _ = _rank(model, predictions.state.tree, points, np.array(unlabelled))
    return model.nodes[best.columns[:, 0]]


def _bias(evidence: np.ndarray, right: np.ndarray) -> float:
    """The shift of the log-odds that fits the spot checks, under a standard normal prior."""
    bound = len(right) + 1
    return brentq(lambda bias: (right - _confidence(evidence, bias)).sum() - bias, -bound, bound)


def _coverage(state: State, embedding: Embedding, apart: np.ndarray) -> np.ndarray:
    answered = np.flatnonzero(~state.is_open & embedding.ready & ~apart)
    newest = answered[np.argsort(-state.changed[answered], kind="stable")[:_MOST_FOR_COVERAGE]]
    waiting, coverage = state.is_open[embedding.pool], np.ones(len(embedding.pool), np.float32)
    cosines = embedding.points[embedding.pool[waiting]] @ embedding.points[newest].T
    coverage[waiting] = cosines.max(axis=1, initial=-1)
    return coverage


def heat_map(predictions: Predictions, encoder: Encoder, photo: Photo, row: int) -> Image.Image:
    """The `photo` at `row`, with the evidence for its label or its best candidate drawn on it.

    Before there is either, the map shows what sets it apart from the average photo. Of several
    backbones, the first is mapped.
    """
    from hrn.reports.figure import PANEL_SIDE, overlay
    from hrn.reports.heat_maps import activation_maps, cropped

    embedding, model, state = predictions.embedding, predictions.model, predictions.state
    node = predictions.candidates[row, 0] if state.is_open[row] else state.labels[row]
    direction = torch.from_numpy(embedding.points[row])
    if model is not None and node in model.nodes:
        direction = model.whitener @ F.normalize(model.sums)[model.nodes.searchsorted(node)]
    backbone, subject = encoder.backbones[0], encoder.encode(photo).subject
    weights = torch.from_numpy(embedding.axes[: backbone.width]) @ direction[:, None]
    pixels = as_pixels([View(backbone.view.size, backbone.view.size)(subject)], backbone.device)
    maps = activation_maps(backbone, pixels, lambda pooled: pooled.cpu() @ weights, 1)
    # A second look has cropped the subject out of the photo, which may be a box itself.
    outer, inner = (np.array(one.box or (0, 0, 1, 1)) for one in (photo, subject))
    box = np.append(outer[:2] - inner[:2], outer[2:]) / np.tile(inner[2:], 2)
    return overlay(photo.open(PANEL_SIDE), cropped(maps, tuple(box), PANEL_SIDE)[0])


def evaluate(predictions: Predictions, checks: np.ndarray, apart: np.ndarray) -> Evaluation:
    """Score the fit behind `predictions` on `checks`, and fits to its first 1/8, 1/4 and 1/2."""
    state, embedding, model = predictions.state, predictions.embedding, predictions.model
    if (
        model is None
        or len(checks := _scorable(model, state, embedding, checks)) < LEAST_SPOT_CHECKS
    ):
        return Evaluation([], False)
    tree, pool = state.tree, embedding.pool[~apart[embedding.pool]]
    taught = np.flatnonzero(embedding.ready & ~apart & (state.labels != ROOT))
    taught = np.random.default_rng(0).permutation(taught)
    taught = taught[np.argsort(state.changed[taught], kind="stable")]
    models = {len(taught): model}
    for count in (len(taught) // part for part in (2, 4, 8) if len(taught) >= 2 * part):
        fewer = np.full(len(state.labels), ROOT)
        fewer[taught[:count]] = state.labels[taught[:count]]
        names = Names.fit(tree, predictions.texts, fewer, embedding)
        models[count] = fit(tree, fewer, embedding, pool, names) or model
    curve = []
    for count in sorted(models):
        right = _guess(models[count], tree, embedding, checks)[0] == state.labels[checks]
        _, *figures = rates(np.zeros(len(checks), int), right, checks, 1).iloc[0].tolist()
        curve.append(Accuracy(count, len(checks), *figures))
    # Spot checks are too few to show a gain of a point or two, but changed proposals are not.
    rows = pool[:_MOST_FOR_GAIN]
    guesses, evidence = _guess(model, tree, embedding, rows)
    before = models.get(len(taught) // 2)
    changed = before is None or guesses != _guess(before, tree, embedding, rows)[0]
    gain = (changed * _confidence(evidence, predictions.bias)).mean()
    return Evaluation(curve, bool(gain < LEAST_GAIN))
