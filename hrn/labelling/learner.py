"""The labeller's model, which is fitted anew after every answer.

It is the nearest class mean after whitening, with a few rounds of self-training. A class is a
labelled node with no label below it, so a family stands for itself until it is split.
"""

from collections.abc import Iterator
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
from hrn.metrics.intervals import rates
from hrn.taxonomy import ROOT, Taxonomy, positions_by_value

WIDTH = 192
POOL = 8192
NEIGHBOURS = 40
ROUNDS = 2
SHRINKAGE = 0.3
TEMPERATURE = 0.04
PSEUDO_LABEL_WEIGHT = 0.2
KNOWN = np.array([-4.0, 0.1, 4.0, 0.5, 0, 0])
"""Weights on `_evidence`, for the log-odds that a photo's class has a label."""
RIGHT = np.array([-2.0, 0.5, 2.0, 0.5, 0, 0])
"""The same for the first candidate being right, given that the class has a label."""
LEAST_GAIN = 0.02
"""Labels have stopped helping when doubling them was worth less accuracy than this."""
POWER = 0

_ROWS_AT_ONCE = 512
_MOST_FOR_COVERAGE = 2048
_MOST_FOR_GAIN = 1000


def build_embedding(features: np.ndarray, rows: np.ndarray) -> Embedding:
    """From the `features` [P, F] of the photos at `rows`, which come in random order."""
    _, axes, projected = PCA.of(torch.from_numpy(features[rows]))
    scale = projected[:, -WIDTH:].square().mean(dim=0).clamp(min=1e-4) ** -POWER
    points = torch.zeros(len(features), len(scale))
    points[rows] = F.normalize(projected[:, -WIDTH:] * scale)
    pool = points[rows[:POOL]]
    nearest = [(part @ pool.T).topk(min(NEIGHBOURS, len(pool))) for part in pool.split(1024)]
    similarities, neighbours = (torch.cat(parts) for parts in zip(*nearest, strict=True))
    density = torch.zeros(len(features))
    density[rows[:POOL]] = similarities[:, :10].mean(dim=1)
    for part in _chunks(rows[POOL:]):
        density[part] = density[rows[:POOL]][(points[part] @ pool.T).numpy().argmax(axis=1)]
    return Embedding(
        axes=(axes[:, -WIDTH:] * scale).numpy(),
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
    """[C, D] the direction of each class's labelled points, before whitening."""
    label_counts: np.ndarray
    """[C]"""


class Ranking(NamedTuple):
    """The best classes of B photos, as columns of a `PrototypeClassifier`."""

    columns: np.ndarray
    """[B, CANDIDATES], and -1 where there are no more."""
    logits: np.ndarray
    """[B, CANDIDATES], and -inf there."""


def fit(
    tree: Taxonomy, labels: np.ndarray, embedding: Embedding, pool: np.ndarray
) -> PrototypeClassifier:
    """From `labels` [P], which are `ROOT` where they may not be used, and the photos of `pool`."""
    used = np.unique(labels[labels != ROOT])
    nodes = np.setdiff1d(used, tree.ancestors[tree.parent[used]])
    rows = np.union1d(np.flatnonzero(np.isin(labels, nodes)), pool)
    given = np.isin(labels[rows], nodes)
    points, free = torch.from_numpy(embedding.points[rows]), rows[~given]
    columns = torch.from_numpy(np.searchsorted(nodes, labels[rows]).clip(max=len(nodes) - 1))
    weights = torch.from_numpy(given).float()
    for round_number in range(ROUNDS + 1):
        whitening = Whitening.fit(points, columns, weights, len(nodes), SHRINKAGE)
        if round_number == 0:
            centres, label_counts = F.normalize(whitening.means), whitening.counts.numpy()
        sums = whitening.counts[:, None] * whitening.means @ whitening.whitener
        model = PrototypeClassifier(nodes, whitening.whitener, sums, centres, label_counts)
        if round_number == ROUNDS or not len(free):
            break
        best, _ = _rank(model, tree, embedding.points[free], labels[free])
        confidence = _confidence(_evidence(model, embedding, free, best))
        columns[~given] = torch.from_numpy(best.columns[:, 0].clip(0))
        weights[~given] = torch.from_numpy(PSEUDO_LABEL_WEIGHT * confidence).float()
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
    whitened = torch.from_numpy(points) @ model.whitener
    directions, prototypes = F.normalize(whitened) / TEMPERATURE, F.normalize(model.sums)
    shape, taught = (len(labels), CANDIDATES), np.broadcast_to(taught, len(labels))
    inside, outside = (Ranking(np.full(shape, -1), np.full(shape, -np.inf)) for _ in range(2))

    def keep(
        ranking: Ranking, rows: np.ndarray, logits: Tensor, among: np.ndarray, count: int
    ) -> None:
        best = logits.topk(count := min(CANDIDATES, count))
        ranking.logits[rows, :count] = best.values.numpy()
        ranking.columns[rows, :count] = among[best.indices.numpy()]

    every = np.arange(len(model.nodes))
    for label, group in positions_by_value(labels, np.ones(len(labels), bool)).items():
        under = np.flatnonzero(tree.contains(np.array(label), model.nodes))
        for rows in _chunks(group):
            logits = directions[rows] @ prototypes.T
            keep(inside, rows, logits if label == ROOT else logits[:, under], under, len(under))
            if label != ROOT:
                logits[:, under] = -torch.inf
                keep(outside, rows, logits, every, len(every) - len(under))
    own = np.flatnonzero(taught & np.isin(labels, model.nodes))
    others = F.normalize(model.sums[inside.columns[own, 0]] - whitened[own])
    inside.logits[own, 0] = (directions[own] * others).sum(dim=1).numpy()
    return inside, outside


def _evidence(
    model: PrototypeClassifier, embedding: Embedding, rows: np.ndarray, ranking: Ranking
) -> np.ndarray:
    """[B, 6] what speaks for the first class in the `ranking` of the photos at `rows`.

    A softmax alone would be sure of photos whose class has no label yet. Those lie much nearer
    to their unlabelled neighbours than to the labelled photos of any class.
    """
    best = ranking.columns[:, 0]
    margin = np.nan_to_num(ranking.logits[:, 0].clip(-1e4) - ranking.logits[:, 1]).clip(max=10)
    similarity = np.einsum("bd,bd->b", embedding.points[rows], model.centres.numpy()[best])
    distance = np.log((1.01 - similarity) / (1.01 - embedding.density[rows]))
    support = np.log(model.label_counts[best].clip(1, 20))
    # Good and Turing's estimate of how much of the collection no label covers.
    unseen = ((model.label_counts == 1).sum() + 1) / (model.label_counts.sum() + 1)
    terms = np.broadcast_arrays(1, margin, similarity, distance, support, unseen)
    return np.stack(terms, axis=1)


def _confidence(evidence: np.ndarray, bias: float = 0) -> np.ndarray:
    return expit(evidence @ KNOWN + bias) * expit(evidence @ RIGHT + bias)


def _chunks(rows: np.ndarray) -> Iterator[np.ndarray]:
    return (rows[start : start + _ROWS_AT_ONCE] for start in range(0, len(rows), _ROWS_AT_ONCE))


def predict(
    state: State, embedding: Embedding, checks: np.ndarray, apart: np.ndarray
) -> Predictions:
    """Fit to all labels but those of the photos `apart` [P], and calibrate on those at `checks`."""
    tree, blank = state.tree, Predictions.blank(state, embedding)
    result = blank._replace(coverage=_coverage(state, embedding, apart))
    labels = np.where(embedding.ready & ~apart, state.labels, ROOT)
    if (labels == ROOT).all():
        return result
    model = fit(tree, labels, embedding, embedding.pool[~apart[embedding.pool]])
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
    rest = (left * shares / shares.sum(axis=1, keepdims=True).clip(1)).clip(max=first[:, None])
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
        models[count] = fit(tree, fewer, embedding, pool)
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
