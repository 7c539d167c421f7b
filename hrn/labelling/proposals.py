"""Proposing a leaf for each photo that has none, from the features and labels of all."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional as F

from hrn import progress
from hrn.fitting.folds import held_out_folds
from hrn.fitting.head import HeadFitter
from hrn.fitting.self_training import fit_whitening, leaf_columns
from hrn.fitting.whitening import Whitening
from hrn.graphs import gcn
from hrn.graphs.learned_graph import GraphSettings, train_gcn
from hrn.labelling.suspects import Suspects
from hrn.models.losses import IMPOSSIBLE, leaves_under
from hrn.models.pseudo_labels import PseudoLabels
from hrn.models.tree_index import TreeIndex
from hrn.taxonomy import ROOT, Taxonomy, coarse_groups

PHOTO_SETTINGS = GraphSettings(epochs=60, period=20, learned_share=0.5, triple_share=0.2)
_STRANGER = 1 / 3
"""A photo is a stranger below this share of the usual cosine to the nearest labelled photo."""
_MOST_FOR_USUAL = 1000
_FEWEST_HELD_OUT = 10
_NEIGHBOURS = 8
_ROUNDS = 20
_SHRINKAGE = 0.5


class Proposals(NamedTuple):
    leaves: np.ndarray
    """[P] int64 a leaf under each photo's label, or `ROOT` where none is proposed."""
    confidence: np.ndarray
    """[P] from 0 to 1, and 0 where none is proposed."""

    def doubting(self, suspects: Suspects, labels: np.ndarray) -> "Proposals":
        """A proposal is only as sure as the label that it lies under, and as its leaf's best label.

        Otherwise a mistyped name, as a leaf with one doubtful photo, would be proposed as certain.
        """
        trust = np.ones(len(labels), np.float32)
        trust[suspects.rows] = 1 - suspects.doubt
        best = pd.Series(trust).groupby(labels).max().reindex(self.leaves, fill_value=1)
        return self._replace(confidence=self.confidence * np.minimum(trust, best.to_numpy()))


Proposer = Callable[[HeadFitter, PseudoLabels], tuple[Tensor, Tensor]]
"""Gives [P] twice: each photo's likeliest leaf, and its chance."""


def propose(
    photos: HeadFitter, inferred: PseudoLabels, method: Proposer, given: np.ndarray
) -> Proposals:
    """Propose where a labelled leaf fits. `inferred` are the targets of self-training.

    A softmax always picks something, so whether any leaf fits is judged alike for every method.
    Where a complete tree has settled a `given` [P] label on its only leaf, that leaf is certain.
    """
    leaves, chances = (values.clone() for values in method(photos, inferred))
    fits = (inferred.weights.sum(dim=1) >= 0.5) & torch.isin(leaves, photos.labels)
    is_open = ~torch.from_numpy(photos.tree.at_leaf(photos.labels.numpy()))
    if (fits := fits & is_open).any():
        held = _hidden_in_turn(photos, method, photos.labels[fits])
        whitening, means = _labelled_means(photos)
        own = means[leaf_columns(photos.tree, leaves[fits])]
        cosines = (whitening.directions(photos.pca.points[fits]) * own).sum(dim=1)
        chances[fits] = _chance_right(held, chances[fits], cosines)
        if not (photos.complete and np.isin(photos.tree.leaves, photos.labels).all()):
            known = _chance_known(held, cosines, photos.pca.points[fits])
            chances[fits] *= known
            fits[fits.clone()] = known >= 0.5
            fits &= ~_strangers(photos)
    settled = photos.labels != torch.from_numpy(given)
    leaves = photos.labels.where(settled, leaves.where(fits, ROOT))
    return Proposals(leaves.numpy(), (chances * fits + settled).clamp(max=1).numpy())


class _HeldOut(NamedTuple):
    """How a method did on T photos whose leaf labels were hidden from it."""

    chances: Tensor
    cosines: Tensor
    """To the leaf that it proposed."""
    right: Tensor
    novel: Tensor
    """To the nearest other leaf under the label, as for a photo whose own is unknown; or NaN."""


def _hidden_in_turn(photos: HeadFitter, method: Proposer, usual: Tensor) -> _HeldOut:
    """Make each fold's leaf labels as coarse as the `usual` ones, and propose them again."""
    tree, nodes, rng = photos.tree, photos.labels.numpy(), np.random.default_rng(photos.config.seed)
    groups = np.arange(len(nodes)) if photos.observations is None else photos.observations
    index, parts = TreeIndex(tree), [[torch.zeros(0)] * len(_HeldOut._fields)]
    for fold in held_out_folds(tree, np.where(tree.at_leaf(nodes), nodes, ROOT), groups, 5, 5, 0):
        truth = nodes[fold.numpy()]
        depths = np.minimum(rng.choice(tree.depth(usual.numpy()), len(fold)), tree.depth(truth) - 1)
        coarse = torch.from_numpy(np.where(depths, tree.ancestors[truth, depths - 1], ROOT))
        hidden = photos.with_labels(photos.labels.index_put((fold,), coarse))
        with progress.listening(None):
            leaves, chances = (values[fold] for values in method(hidden, hidden.pseudo_labels()))
        whitening, means = _labelled_means(hidden)
        cosines = whitening.directions(photos.pca.points[fold]) @ means.T
        rivals = leaves_under(index, coarse) & (whitening.counts > 0)
        rivals &= index.leaves != photos.labels[fold, None]
        novel = cosines.where(rivals, -1).amax(dim=1).where(rivals.any(dim=1), torch.nan)
        own = cosines.gather(1, index.leaf_column[leaves, None].clamp(min=0))[:, 0]
        parts.append([chances, own, (leaves == photos.labels[fold]).float(), novel])
    return _HeldOut(*map(torch.cat, zip(*parts, strict=True)))


def _labelled_means(photos: HeadFitter) -> tuple[Whitening, Tensor]:
    """[C, D] not of unit length, so that a product is the mean cosine to a leaf's labelled photos.

    Unlike the cosine to their mean, that does not grow with their number.
    """
    tree, points = photos.tree, photos.pca.points
    whitening = fit_whitening(tree, points, PseudoLabels.as_given(photos.labels), _SHRINKAGE)
    rows = torch.from_numpy(tree.at_leaf(photos.labels.numpy()))
    columns = leaf_columns(tree, photos.labels[rows])
    sums = torch.zeros_like(whitening.means).index_add(
        0, columns, whitening.directions(points[rows])
    )
    return whitening, sums / whitening.counts[:, None].clamp(min=1)


def _chance_right(held: _HeldOut, chances: Tensor, cosines: Tensor) -> Tensor:
    """[n] Platt scaling of a method's `chances`, given that each photo's leaf is a known one."""
    if len(held.right) < _FEWEST_HELD_OUT:
        return chances * (held.right.sum() + 1) / (len(held.right) + 2)

    def inputs(chances: Tensor, cosines: Tensor) -> Tensor:
        return torch.stack([chances.logit(eps=1e-4), 10 * cosines], dim=1)

    doubt = 1 / (len(held.right) + 2)
    return _logistic(inputs(*held[:2]), held.right.clamp(doubt, 1 - doubt))(
        inputs(chances, cosines)
    ).sigmoid()


def _chance_known(held: _HeldOut, cosines: Tensor, points: Tensor) -> Tensor:
    """[n] that each photo's leaf has labels. How many have none is estimated from all of them."""
    familiar, novel = held.cosines[held.right > 0], held.novel[held.novel.isfinite()]
    if min(len(familiar), len(novel)) < _FEWEST_HELD_OUT:
        return torch.ones(len(cosines))
    is_familiar = torch.cat([torch.ones_like(familiar), torch.zeros_like(novel)])
    log_odds = _logistic(10 * torch.cat([familiar, novel])[:, None], is_familiar)
    evidence = log_odds(10 * cosines[:, None]) - is_familiar.mean().logit()
    # One odd photo can be luck; an unknown leaf makes its whole neighbourhood odd.
    unit = F.normalize(points, dim=1)
    neighbours = gcn.most_similar(unit, unit, min(_NEIGHBOURS + 1, len(unit)))[1]
    evidence, known = evidence + evidence[neighbours].mean(dim=1), torch.tensor(0.9)
    for _ in range(_ROUNDS):
        known = (chances := (evidence + known.logit()).sigmoid()).mean().clamp(0.1, 0.999)
    return chances


def _logistic(inputs: Tensor, targets: Tensor) -> Callable[[Tensor], Tensor]:
    """The log-odds function that fits `targets` [T] between 0 and 1, from `inputs` [T, F]."""
    from sklearn.linear_model import LogisticRegression

    both, weights = np.repeat([1, 0], len(inputs)), torch.cat([targets, 1 - targets])
    model = LogisticRegression().fit(inputs.repeat(2, 1).numpy(), both, weights.numpy())
    return lambda new: torch.from_numpy(model.decision_function(new.numpy())).float()


def score_proposals(
    tree: Taxonomy, given: np.ndarray, truth: np.ndarray, proposals: Proposals
) -> dict[str, Any]:
    """How many hidden leaves had rivals, and the share of those found. No proposal is a miss."""
    hidden = (given != truth) & (tree.leaf_counts[given] > 1)
    right = (proposals.leaves == truth)[hidden]
    return {"hidden": len(right), "accuracy": float(right.mean()) if len(right) else None}


def by_self_training(photos: HeadFitter, inferred: PseudoLabels) -> tuple[Tensor, Tensor]:
    return inferred.leaves[:, 0], inferred.weights[:, 0]


def by_graph(
    photos: HeadFitter, inferred: PseudoLabels, settings: GraphSettings, dense: bool = False
) -> tuple[Tensor, Tensor]:
    """Train a GCN on the photo graph. With `dense`, the rebuilt graph is the paper's."""
    tree, nodes, points = photos.tree, photos.labels.numpy(), photos.pca.points
    whitening = fit_whitening(tree, points, PseudoLabels.as_given(photos.labels))
    # As long as the neck makes them. Weight decay would outweigh what unit vectors teach.
    points = whitening.directions(points).mul_(points.shape[1] ** 0.5).to(photos.device)
    index, labels = TreeIndex(tree).to(photos.device), photos.labels.to(photos.device)
    graph = gcn.photo_graph(tree, nodes, points)
    rebuild = gcn.cosine_graph if dense else partial(gcn.rebuilt_photo_graph, tree, nodes)
    epochs = train_gcn(points, graph, index, labels, settings, photos.config.seed, rebuild)
    (last,) = deque(progress.track(epochs, "Training on the graph", settings.epochs), maxlen=1)
    has_labels, best = whitening.counts.to(photos.device) > 0, []
    for rows, logits in last.logits(torch.arange(len(labels), device=photos.device)):
        allowed = leaves_under(index, labels[rows]) & has_labels
        best.append(logits.masked_fill(~allowed, IMPOSSIBLE).softmax(dim=1).max(dim=1))
    chances, columns = map(torch.cat, zip(*best, strict=True))
    return index.leaves[columns].cpu(), chances.cpu() * inferred.weights.sum(dim=1)


METHODS: dict[str, Proposer] = {
    "self-training": by_self_training,
    "learned-graph": partial(by_graph, settings=PHOTO_SETTINGS),
    "fixed-graph": partial(by_graph, settings=replace(PHOTO_SETTINGS, learned_share=0)),
}


def _strangers(photos: HeadFitter) -> Tensor:
    """[P] bool: the photos that resemble no leaf-labelled photo under their label.

    Self-training notices an unlisted leaf by its many photos. A stray photo has no such company.
    """
    labels, unit = photos.labels.numpy(), F.normalize(photos.pca.points)
    known, strangers = unit[photos.tree.at_leaf(labels)], torch.zeros(len(unit), dtype=torch.bool)
    sample = known[:: len(known) // _MOST_FOR_USUAL + 1]
    usual = gcn.most_similar(sample, known, 2)[0][:, -1].median()
    for rows, under in coarse_groups(photos.tree, labels):
        strangers[rows] = gcn.most_similar(unit[rows], unit[under], 1)[0][:, 0] < _STRANGER * usual
    return strangers
