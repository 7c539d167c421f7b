"""Learning what is unlike the training photos: other things, unknown nodes, unlisted leaves."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from hrn.fitting.head import HeadFitter
from hrn.models.calibration import NO_LIMIT, Calibration, similarity
from hrn.models.head import Head
from hrn.models.pseudo_labels import PseudoLabels, group_by_leaf
from hrn.taxonomy import ROOT, positions_by_value

DOMAIN_MARGIN = 0.68
"""How far a photo's cosine to its nearest reference must lie on the way from that of a blank to
the one that nine in ten training photos reach."""

_SAME_PICTURE = 0.95
_REFERENCES = 2048
_MOST_COMPARED = 1000
_LEAST_CLUSTER = 3
_PHOTOS_PER_CLUSTER = 20
_MOST_CLUSTERS = 32


def fit_domain(
    calibration: Calibration, photos: HeadFitter, targets: PseudoLabels, groups: np.ndarray
) -> None:
    """Keep some training photos as references, and find how near a new photo must be to one.

    It needs no held-out label and no photo of anything else.
    """
    labels = targets.likeliest
    rows = torch.nonzero(labels != ROOT)[:, 0]
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    by_label, place = group_by_leaf(labels[rows])
    kept = rows[by_label[place.argsort(stable=True)]][: max(_REFERENCES, int((place == 0).sum()))]
    own, some = (
        photos.features[:, : None if photos.blanks is None else photos.blanks.shape[1]],
        rows[:_MOST_COMPARED],
    )
    references, features = F.normalize(own[kept].float()), own[some].float()
    together = torch.from_numpy(groups[some.numpy(), None] == groups[kept.numpy()])
    nearest = similarity(features, references).masked_fill(together, NO_LIMIT).amax(dim=1)
    calibration.references = references.half()
    unrelated = torch.tensor(0.0)
    if photos.blanks is not None:
        blanks = F.normalize(photos.blanks.float(), dim=1)
        unrelated = (cosines := blanks @ references.T).median()
        # A blank that somebody has labelled is no junk.
        calibration.blanks = blanks[cosines.amax(dim=1) < _SAME_PICTURE].half()
    usual = nearest.quantile(0.1)
    calibration.least_cosine = unrelated.minimum(usual).lerp(usual, DOMAIN_MARGIN)


@torch.no_grad()
def fit_coarse_classes(
    calibration: Calibration, photos: HeadFitter, head: Head, targets: PseudoLabels
) -> None:
    """Give prototypes to the coarse-labelled photos for which self-training found no leaf."""
    tree, given = photos.tree, targets.given.numpy()
    unmatched = ~tree.at_leaf(given) & (given != ROOT) & (targets.weights.sum(dim=1) < 0.5).numpy()
    if not photos.config.self_training:  # only a label with no labelled leaf is known to be such
        leaves = given[tree.at_leaf(given)]
        unmatched &= ~np.isin(given, tree.ancestors[leaves])
    for node, rows in positions_by_value(given, unmatched).items():
        some = torch.from_numpy(rows[:: len(rows) // _MOST_COMPARED + 1])
        centres = _cluster_centres(F.normalize(head.neck(photos.source[some]), dim=1).cpu())
        calibration.coarse_prototypes = torch.cat([calibration.coarse_prototypes, centres])
        calibration.coarse_nodes = F.pad(calibration.coarse_nodes, (0, len(centres)), value=node)


def _cluster_centres(points: Tensor) -> Tensor:
    """[K, D] unit vectors. A coarse label may hold several unlisted leaves."""
    from scipy.cluster.hierarchy import fcluster, ward

    if len(points) < _LEAST_CLUSTER:
        return points[:0]
    count = min(_MOST_CLUSTERS, math.ceil(len(points) / _PHOTOS_PER_CLUSTER))
    members = F.one_hot(torch.from_numpy(fcluster(ward(points), count, "maxclust")).long()).T
    return F.normalize(members[members.sum(dim=1) >= _LEAST_CLUSTER].float() @ points, dim=1)
