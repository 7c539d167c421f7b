"""The labeller's model, which is fitted anew after every answer.

It is the nearest class mean after whitening, with a few rounds of self-training. A class is a
labelled node with no label below it, so a family stands for itself until it is split.
"""

from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import brentq
from scipy.special import expit
from scipy.stats import binomtest
from torch import Tensor
from torch.nn import functional as F

from hrn.fitting.whitening import PCA, Whitening
from hrn.labelling.predictions import (
    CANDIDATES,
    LEAST_SPOT_CHECKS,
    Accuracy,
    Predictions,
    Embedding,
)
from hrn.labelling.journal import CHECKED, State
from hrn.taxonomy import ROOT, Taxonomy

WIDTH = 192
POOL = 8192
NEIGHBOURS = 40
ROUNDS = 2
SHRINKAGE = 0.3
SHARPNESS = 25.0
PSEUDO_LABEL_WEIGHT = 0.2
CONFIDENCE = np.array([-4.0, 0.5, 4.0, 0.5])
"""The log-odds that a proposal is right, as weights on the terms of `_evidence`."""
LEAST_GAIN = 0.02
"""Labels have stopped helping when doubling them was worth less accuracy than this."""

_ROWS_AT_ONCE = 1024
_MOST_FOR_COVERAGE = 4096
_MOST_FOR_GAIN = 1000
_EXCLUDED = -1e4


def build_embedding(features: np.ndarray, rows: np.ndarray) -> Embedding:
    """From the `features` [P, F] of the photos at `rows`, which come in random order."""
    points = torch.zeros(len(features), min(WIDTH, features.shape[1]))
    points[rows] = F.normalize(PCA.of(torch.from_numpy(features[rows])).points[:, -WIDTH:])
    pool = points[rows[:POOL]]
    nearest = [(part @ pool.T).topk(min(NEIGHBOURS, len(pool))) for part in pool.split(1024)]
    similarities, neighbours = (torch.cat(parts).numpy() for parts in zip(*nearest, strict=True))
    usual = max(0.1, float(np.median(similarities[:, :5][:, -1])))
    ready = np.isin(np.arange(len(features)), rows)
    return Embedding(points.numpy(), ready, rows[:POOL], neighbours, similarities, usual)


class _Classes(NamedTuple):
    """The C classes that some labels make, and which of them each photo may belong to."""

    nodes: np.ndarray
    """[C] ascending."""
    columns: Tensor
    """[P] the class that each photo is labelled with, or -1."""
    kinds: Tensor
    """[P] each photo's row of `allowed`."""
    allowed: Tensor
    """[K, C] bool: the classes at or under each distinct label."""

    @classmethod
    def of(cls, tree: Taxonomy, labels: np.ndarray, taught: np.ndarray) -> "_Classes":
        """Only the labels of the photos at `taught` make classes."""
        used = np.unique(labels[taught])
        nodes = np.setdiff1d(used, tree.ancestors[tree.parent[used]])
        columns = np.full(len(tree) + 1, -1)
        columns[nodes] = np.arange(len(nodes))
        distinct, kinds = np.unique(labels, return_inverse=True)
        allowed = tree.contains(distinct[:, None], nodes)
        return cls(nodes, *map(torch.from_numpy, (columns[labels], kinds, allowed)))


class _Model(NamedTuple):
    classes: _Classes
    whitener: Tensor
    """[D, D]"""
    sums: Tensor
    """[C, D] each class's whitened points, weighted and summed."""
    centres: Tensor
    """[C, D] the direction of each class's labelled points, before whitening."""
    label_counts: Tensor
    """[C]"""

    def logits(self, points: Tensor, own: Tensor | None = None) -> Tensor:
        """[B, C]. A photo that was summed into class `own` [B] is taken out of it first."""
        whitened = points @ self.whitener
        directions = SHARPNESS * F.normalize(whitened)
        logits = directions @ F.normalize(self.sums).T
        if own is not None:
            (rows,) = torch.nonzero(own >= 0, as_tuple=True)
            others = F.normalize(self.sums[own[rows]] - whitened[rows])
            logits[rows, own[rows]] = (directions[rows] * others).sum(dim=1)
        return logits


def _fit(tree: Taxonomy, labels: np.ndarray, embedding: Embedding, pool: np.ndarray) -> _Model:
    """From `labels` [P], which are `ROOT` where they may not be used, and the photos of `pool`."""
    taught = np.flatnonzero(labels != ROOT)
    classes, rows = _Classes.of(tree, labels, taught), np.union1d(taught, pool)
    points, columns = torch.from_numpy(embedding.points[rows]), classes.columns[rows]
    weights, count = (columns >= 0).float(), len(classes.nodes)
    (free,) = torch.nonzero(columns < 0, as_tuple=True)
    for round_number in range(ROUNDS + 1):
        whitening = Whitening.fit(points, columns.clamp(min=0), weights, count, SHRINKAGE)
        if round_number == 0:
            centres, label_counts = F.normalize(whitening.means), whitening.counts
        sums = whitening.counts[:, None] * whitening.means @ whitening.whitener
        model = _Model(classes, whitening.whitener, sums, centres, label_counts)
        if round_number == ROUNDS or not len(free):
            break
        for part in free.split(_ROWS_AT_ONCE):
            allowed = classes.allowed[classes.kinds[rows[part.numpy()]]]
            best = model.logits(points[part]).where(allowed, _EXCLUDED).topk(min(2, count))
            columns[part] = best.indices[:, 0]
            evidence = _evidence(model, embedding, points[part], *best)
            weights[part] = (
                PSEUDO_LABEL_WEIGHT * torch.from_numpy(expit(evidence @ CONFIDENCE)).float()
            )
    return model


def _evidence(
    model: _Model, embedding: Embedding, points: Tensor, logits: Tensor, columns: Tensor
) -> np.ndarray:
    """[B, 4] what speaks for the first of each photo's best `columns` [B, K], given their `logits`.

    A constant, its lead, the likeness to that class's labelled photos, and their number. A softmax
    alone would be sure of photos whose class has no label yet.
    """
    lead = logits[:, 0] - logits[:, 1] if logits.shape[1] > 1 else torch.full([len(logits)], 99.0)
    familiarity = (points * model.centres[columns[:, 0]]).sum(dim=1) / embedding.usual
    support = model.label_counts[columns[:, 0]].clamp(1, 20).log()
    terms = [torch.ones(len(lead)), lead.clamp(max=8), familiarity.clamp(max=1.1), support]
    return torch.stack(terms, dim=1).numpy()


def predict(
    state: State, embedding: Embedding, checks: np.ndarray, apart: np.ndarray
) -> Predictions:
    """Fit to all labels but those of the photos `apart` [P], and measure on those at `checks`."""
    tree, predictions = state.tree, Predictions.blank(state, embedding)
    predictions = predictions._replace(coverage=_coverage(state, embedding, apart))
    labels = np.where(embedding.ready & ~apart, state.labels, ROOT)
    if (labels == ROOT).all():
        return predictions
    pool = embedding.pool[~apart[embedding.pool]]
    model = _fit(tree, labels, embedding, pool)
    evidence = _judge(model, predictions, labels)

    # Where the tree's classes are finer than a spot check's answer, it cannot tell right from wrong.
    finer = np.isin(state.labels[checks], tree.ancestors[tree.parent[model.classes.nodes]])
    checks = checks[embedding.ready[checks] & (state.labels[checks] != ROOT) & ~finer]
    truth = state.labels[checks]
    guesses, terms = _best(model, embedding, checks)
    bias = _bias(terms @ CONFIDENCE, guesses == truth)
    _temper(predictions, expit(evidence @ CONFIDENCE + bias))
    if len(checks) < LEAST_SPOT_CHECKS:
        return predictions

    curve, earlier = [_accuracy(labels, guesses == truth)], []
    taught = np.flatnonzero(labels != ROOT)
    taught = taught[np.lexsort((pd_luck(taught), state.changed[taught]))]
    for count in (len(taught) // part for part in (2, 4, 8) if len(taught) >= 2 * part):
        fewer = np.full(len(labels), ROOT)
        fewer[taught[:count]] = labels[taught[:count]]
        earlier.append(_fit(tree, fewer, embedding, pool[:_MOST_FOR_GAIN]))
        curve.insert(0, _accuracy(fewer, _best(earlier[-1], embedding, checks)[0] == truth))
    plateau = bool(earlier) and _gain(model, earlier[0], embedding, pool, bias) < LEAST_GAIN
    return predictions._replace(curve=curve, plateau=plateau)


def pd_luck(rows: np.ndarray) -> np.ndarray:
    return np.random.default_rng(0).random(len(rows))


def _judge(model: _Model, predictions: Predictions, taught: np.ndarray) -> np.ndarray:
    """Fill in the predictions about each photo, and return the [P, 4] evidence for its first candidate.

    `taught` [P] are the labels that the model has learned from.
    """
    state, embedding = predictions.state, predictions.embedding
    classes = _Classes.of(state.tree, state.labels, np.flatnonzero(taught != ROOT))
    own = model.classes.columns
    evidence = np.zeros((len(taught), len(CONFIDENCE)), np.float32)
    for rows in torch.from_numpy(np.flatnonzero(embedding.ready & (state.labels == ROOT))).split(
        _ROWS_AT_ONCE
    ):
        points, rows = torch.from_numpy(embedding.points)[rows], rows.numpy()
        best = model.logits(points).topk(min(CANDIDATES, len(classes.nodes)))
        _record(predictions, rows, classes.nodes, *best)
        evidence[rows] = _evidence(model, embedding, points, *best)
    for rows in torch.from_numpy(np.flatnonzero(embedding.ready & (state.labels != ROOT))).split(
        _ROWS_AT_ONCE
    ):
        points, rows = torch.from_numpy(embedding.points)[rows], rows.numpy()
        logits, inside = model.logits(points, own[rows]), classes.allowed[classes.kinds[rows]]
        # A class's only photo leaves nothing to compare it with.
        alone = (own[rows] >= 0) & (model.label_counts[own[rows]] < 2)
        within = logits.where(inside, _EXCLUDED).amax(dim=1)
        doubt = logits.where(~inside, _EXCLUDED).amax(dim=1) - within
        predictions.doubt[rows] = doubt.where(inside.any(dim=1) & ~alone, -torch.inf).numpy()
        deepen = torch.from_numpy(state.is_open[rows])[:, None]
        wanted = (inside == deepen) & (torch.arange(inside.shape[1]) != classes.columns[rows, None])
        best = logits.where(wanted, _EXCLUDED).topk(min(CANDIDATES, len(classes.nodes)))
        _record(predictions, rows, classes.nodes, *best)
        evidence[rows] = _evidence(model, embedding, points, *best)
    predictions.doubt[state.sources == CHECKED] = -np.inf
    predictions.familiarity[:] = evidence[:, 2]
    return evidence


def _record(
    predictions: Predictions, rows: np.ndarray, nodes: np.ndarray, logits: Tensor, columns: Tensor
) -> None:
    """Keep the best `columns` [B, K], with their `logits` in place of probabilities until `_temper`."""
    possible = logits.numpy() > _EXCLUDED
    predictions.candidates[rows, : columns.shape[1]] = np.where(
        possible, nodes[columns.numpy()], ROOT
    )
    predictions.probabilities[rows, : columns.shape[1]] = (logits / 2).softmax(
        dim=1
    ).numpy() * possible


def _temper(predictions: Predictions, confidence: np.ndarray) -> None:
    """Scale each photo's probabilities so that the first is its `confidence` [P] or its label's doubt."""
    first = np.where(
        predictions.state.is_open,
        confidence,
        predictions.probabilities[:, 0] * expit(predictions.doubt / 2),
    )
    probabilities = predictions.probabilities
    scale = np.minimum(
        first / probabilities[:, 0].clip(1e-6), (1 - first) / (1 - probabilities[:, 0]).clip(1e-6)
    )
    probabilities[:, 1:] *= scale[:, None]
    probabilities[:, 0] = first * (predictions.candidates[:, 0] != ROOT)


def _best(model: _Model, embedding: Embedding, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The likeliest class of each photo at `rows`, whatever its label, and the evidence for it."""
    points = torch.from_numpy(embedding.points[rows])
    best = model.logits(points).topk(min(2, len(model.classes.nodes)))
    return model.classes.nodes[best.indices[:, 0].numpy()], _evidence(
        model, embedding, points, *best
    )


def _bias(log_odds: np.ndarray, right: np.ndarray) -> float:
    """The shift of `log_odds` that best fits the spot checks, under a standard normal prior."""
    bound = len(right) + 1
    return brentq(lambda bias: (right - expit(log_odds + bias)).sum() - bias, -bound, bound)


def _accuracy(labels: np.ndarray, right: np.ndarray) -> Accuracy:
    test = binomtest(int(right.sum()), len(right))
    low, high = map(float, test.proportion_ci(method="wilson"))
    return Accuracy(int((labels != ROOT).sum()), len(right), float(right.mean()), low, high)


def _gain(
    now: _Model, before: _Model, embedding: Embedding, pool: np.ndarray, bias: float
) -> float:
    """The accuracy that `now` expects to have gained on `before`.

    Spot checks are too few to show a gain of a point or two, but changed proposals are not.
    """
    rows = pool[:_MOST_FOR_GAIN]
    guesses, evidence = _best(now, embedding, rows)
    changed = guesses != _best(before, embedding, rows)[0]
    return float((changed * expit(evidence @ CONFIDENCE + bias)).mean())


def _coverage(state: State, embedding: Embedding, apart: np.ndarray) -> np.ndarray:
    answered = np.flatnonzero(~state.is_open & embedding.ready & ~apart)
    newest = answered[np.argsort(-state.changed[answered], kind="stable")[:_MOST_FOR_COVERAGE]]
    points, coverage = torch.from_numpy(embedding.points), torch.full([len(embedding.pool)], -1.0)
    pool = points[embedding.pool]
    for rows in torch.from_numpy(newest).split(_ROWS_AT_ONCE) if len(newest) else ():
        coverage = coverage.maximum((pool @ points[rows].T).amax(dim=1))
    return np.where(state.is_open[embedding.pool], coverage.numpy(), 1)
