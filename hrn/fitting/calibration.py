"""Fitting the calibration on photos that a head has not learned from."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.func import functional_call
from torch.nn import functional as F

from hrn.metrics.paths import Paths, best_paths
from hrn.models.calibration import NO_LIMIT, NOVELTY, OPEN_GATE, Calibration, similarity
from hrn.models.head import Head
from hrn.models.losses import IMPOSSIBLE
from hrn.models.tree_index import TreeIndex
from hrn.taxonomy import ROOT, Taxonomy

_RARER_PER_LEVEL = 5
"""An unknown family is this much rarer than an unknown species, and so on up."""
_FEWEST_FOR_GATES = 20
_LIMIT_MARGIN = 0.006
LIMITS = {"top": (0.02, 0.005), "mid": (0.02, 0.1), "last": (0.2, 0.18)}
"""By level: the share of an unknown node's photos that may pass its limit, and the largest share
of known photos that the limit may stop to achieve that."""


class HeldOutOutputs(NamedTuple):
    """What a head made of held-out photos, on the CPU."""

    evidence: Tensor
    """[T, N]"""
    similarity: Tensor
    """[T, C]"""
    labels: Tensor
    """[T] nodes at any level."""
    observations: Tensor
    """[T] equal for photos of one subject."""


@torch.no_grad()
def held_out_outputs(
    head: Head, prototypes: Tensor, features: Tensor, labels: Tensor, observations: np.ndarray
) -> HeldOutOutputs:
    evidence = head.method.evidence(head(features))
    cosines = similarity(head.neck(features), prototypes)
    return HeldOutOutputs(evidence.cpu(), cosines.cpu(), labels, torch.tensor(observations))


def calibrate(
    tree: Taxonomy, prototypes: Tensor, outputs: list[HeldOutOutputs], complete: bool
) -> Calibration:
    """The calibration that fits these out-of-fold outputs."""
    calibration = Calibration(len(tree.levels), prototypes.cpu())
    if not outputs:
        return calibration
    index = TreeIndex(tree)
    held = HeldOutOutputs(*map(torch.cat, zip(*outputs, strict=True)))
    familiarity, at_leaf = held.similarity.amax(dim=1), index.leaf_column[held.labels] >= 0
    calibration.gates, limits = _fit_gates(index, held.similarity[at_leaf], held.labels[at_leaf])

    def predicted() -> Paths:
        return best_paths(tree, calibration(index, held.evidence, familiarity).numpy())

    # The temperatures are for known leaves, and must not make up for what the limits take.
    _fit_softmax(calibration, index, held, torch.from_numpy(predicted().nodes), complete)
    calibration.limits = limits
    nodes, scores = map(torch.from_numpy, predicted())
    calibration.held_out_observations = held.observations[at_leaf].unique(return_inverse=True)[1]
    calibration.held_out_scores = scores[at_leaf]
    calibration.held_out_right = (nodes == index.ancestors[held.labels])[at_leaf]
    return calibration


def _fit_gates(index: TreeIndex, cosines: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Gates [L, 2] and limits [L], from photos whose own node at a level is hidden as if unknown.

    The gates expect unknown nodes to be rare. The limits hold even for a folder full of them.
    """
    familiar, last = cosines.amax(dim=1), len(index.sizes) - 1
    own, leaf_paths = index.ancestors[labels], index.ancestors[index.leaves]
    gates, limits = torch.tensor([OPEN_GATE] * (last + 1)), torch.full((last + 1,), NO_LIMIT)
    for level in range(last + 1):
        # A level with one node has nothing left when it is hidden, so the next one stands in.
        hidden = next((at for at in range(level, last + 1) if index.sizes[at] > 1), level)
        others = cosines.masked_fill(own[:, hidden, None] == leaf_paths[:, hidden], -1)
        novel = others.amax(dim=1)[own[:, hidden] != ROOT]
        if len(novel) < _FEWEST_FOR_GATES:
            continue
        prior = NOVELTY / _RARER_PER_LEVEL ** min(2, last - level)
        gates[level] = _logistic(familiar, novel, prior)
        if hidden == level:
            let_through, stopped = LIMITS[
                "top" if not level else "last" if level == last else "mid"
            ]
            needed, affordable = novel.quantile(1 - let_through), familiar.quantile(stopped)
            limits[level] = needed.minimum(affordable - _LIMIT_MARGIN)
    return gates, limits


def _logistic(familiar: Tensor, novel: Tensor, prior: float) -> Tensor:
    """The slope and offset that tell two samples apart, where `prior` of all are novel."""
    line = torch.zeros(2)

    def loss() -> Tensor:
        errors = F.softplus(-line[0] * familiar - line[1]), F.softplus(line[0] * novel + line[1])
        return (errors[0].mean() + errors[1].mean()) * len(novel) + (line[0] / 30).square() / 2

    _minimise(loss, line)
    line[1] += math.log((1 - prior) / prior)
    return line


def _fit_softmax(
    calibration: Calibration, index: TreeIndex, held: HeldOutOutputs, nodes: Tensor, complete: bool
) -> None:
    """Make the probabilities of the predicted `nodes` [T, L] match how often they are right."""
    truth, familiarity = index.ancestors[held.labels], held.similarity.amax(dim=1)
    judged = (truth != ROOT) & (nodes != ROOT)
    # As in Platt scaling, a few photos without a mistake do not prove certainty.
    doubt = 1 / (len(truth) + 2)
    right = (nodes == truth)[judged].float().clamp(doubt, 1 - doubt)
    free = torch.zeros(3)

    def settings() -> dict[str, Tensor]:
        unlisted = torch.tensor(IMPOSSIBLE) if complete else 3 * free[1]
        inverse_temperature, among_siblings = free[[0, 2]].clamp(-4, 4).exp()
        return {
            "inverse_temperature": inverse_temperature,
            "sibling_scale": among_siblings,
            "unlisted": unlisted,
        }

    def loss() -> Tensor:
        every = functional_call(calibration, settings(), (index, held.evidence, familiarity))
        claimed = every.gather(1, nodes.clamp(min=0))[judged].clamp(1e-6, 1 - 1e-6)
        return F.binary_cross_entropy(claimed, right, reduction="sum") + free.square().sum() / 2

    _minimise(loss, free)
    calibration.load_state_dict(settings(), strict=False)


def _minimise(loss: Callable[[], Tensor], values: Tensor) -> None:
    """Change a few `values` in place until `loss` is least."""
    optimizer = torch.optim.LBFGS(
        [values.requires_grad_()], max_iter=40, tolerance_change=1e-4, line_search_fn="strong_wolfe"
    )

    def closure() -> Tensor:
        optimizer.zero_grad()
        (value := loss()).backward()
        return value.detach()

    optimizer.step(closure)
    values.requires_grad_(False)
