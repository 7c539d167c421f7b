"""A Gaussian per leaf with one shared covariance. It shapes the neck and drives self-training."""

from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from hrn.models.head import NECK_WIDTH, Neck

_SPHERE_PHOTOS = 30
"""Beyond its shrinkage, the covariance leans to a sphere as if by this many photos."""
_MOST_FOR_AXES = 20_000
_ROWS_AT_ONCE = 16_384


class PCA(NamedTuple):
    """Features centred, scaled to unit length and reduced to their main axes. No label is used."""

    centre: Tensor
    """[F]"""
    axes: Tensor
    """[F, D]"""
    points: Tensor
    """[P, D] the photos."""

    @classmethod
    def of(cls, features: Tensor) -> Self:
        """From `features` [P, F] on the CPU, which may be memory-mapped."""
        sample = features[:: len(features) // _MOST_FOR_AXES + 1].float()
        centre = sample.mean(dim=0)
        unit = F.normalize(sample - centre, dim=1)
        axes = torch.linalg.eigh((unit.T @ unit).double())[1][:, -NECK_WIDTH:].float()
        pca = cls(centre, axes, torch.empty(len(features), axes.shape[1]))
        for rows, place in zip(
            *(t.split(_ROWS_AT_ONCE) for t in (features, pca.points)), strict=True
        ):
            place.copy_(pca.project(rows))
        return pca

    def project(self, features: Tensor) -> Tensor:
        """[B, D] from [B, F]."""
        return F.normalize(features.float() - self.centre, dim=1) @ self.axes


class Whitening(NamedTuple):
    """Each leaf's mean, and the map that makes the spread around those means a unit sphere."""

    means: Tensor
    """[C, D], 0 for a leaf without photos."""
    counts: Tensor
    """[C] the weight of each leaf's photos."""
    whitener: Tensor
    """[D, D]"""

    @classmethod
    def fit(
        cls, points: Tensor, columns: Tensor, weights: Tensor, leaves: int, shrinkage: float
    ) -> Self:
        """Photo p belongs to leaf `columns[p]` with `weights[p]`, which may be 0."""
        width = points.shape[1]
        sums, scatter = torch.zeros(leaves, width), torch.zeros(width, width)
        counts = torch.zeros(leaves).index_add_(0, columns, weights)
        for rows in torch.nonzero(weights)[:, 0].split(_ROWS_AT_ONCE):
            weighted = points[rows] * weights[rows, None]
            scatter.addmm_(weighted.T, points[rows])
            sums.index_add_(0, columns[rows], weighted)
        means = sums / counts[:, None].clamp(min=1e-6)
        scatter -= sums.T @ means
        freedom = (counts - 1).clamp(min=0).sum()
        # Points have unit length, and about half of that is usually spread within a leaf.
        variance = (scatter.trace().clamp(min=0) + 0.5) / (freedom + 1) / width
        trust = (1 - shrinkage) / (freedom + _SPHERE_PHOTOS)
        covariance = trust * scatter + (1 - trust * freedom) * variance * torch.eye(width)
        root = torch.linalg.cholesky(covariance)
        whitener = torch.linalg.solve_triangular(root, torch.eye(width), upper=False).T
        return cls(means, counts, whitener)

    def directions(self, points: Tensor) -> Tensor:
        """[B, D] unit vectors, whose products are the whitened cosines of `points` [B, D]."""
        return F.normalize(points @ self.whitener, dim=1)

    def cosines(self, points: Tensor) -> Tensor:
        """[B, C] the whitened cosine of each of `points` [B, D] to each leaf's mean."""
        return self.directions(points) @ self.directions(self.means).T


def shape_neck(neck: Neck, pca: PCA, whitening: Whitening) -> None:
    """Whiten, and then rotate, which changes no cosine.

    What tells a few leaves apart lies along a few principal axes, where a head's ReLU would cut it.
    """
    noise = torch.randn(neck.width, neck.width, generator=torch.Generator().manual_seed(0))
    neck.centre.copy_(pca.centre)
    neck.projection.copy_(pca.axes @ whitening.whitener @ torch.linalg.qr(noise).Q)
