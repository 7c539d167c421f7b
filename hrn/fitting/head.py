"""Fitting a head on fixed features: infer leaves, shape the neck, train the method."""

from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor

from hrn import devices
from hrn.config import Config
from hrn.data.collection import Collection
from hrn.fitting.loop import History, train_epochs
from hrn.fitting.self_training import fit_whitening, infer_leaves
from hrn.fitting.whitening import PCA, shape_neck
from hrn.models.head import Head, Neck
from hrn.models.prototypes import leaf_prototypes
from hrn.models.pseudo_labels import PseudoLabels
from hrn.taxonomy import Taxonomy
from hrn.training.checkpoint import Checkpoint
from hrn.training.sources import FeatureSource


class FittedHead(NamedTuple):
    head: Head
    targets: PseudoLabels
    history: History


@dataclass(frozen=True, eq=False)
class HeadFitter:
    """Fits heads to any part of one set of photos, and shares the work that needs no label."""

    tree: Taxonomy
    features: Tensor
    """[P, F] on the CPU."""
    labels: Tensor
    """[P] int64."""
    complete: bool
    config: Config
    device: torch.device

    @classmethod
    def of(cls, train: Collection, features: Tensor, config: Config, device: torch.device) -> Self:
        labels = torch.from_numpy(train.nodes)
        return cls(train.tree, features, labels, train.complete, config, device)

    @cached_property
    def space(self) -> PCA:
        return PCA.of(self.features)

    @cached_property
    def source(self) -> FeatureSource:
        return FeatureSource(self.features, self.device)

    def targets(self, rows: Tensor) -> PseudoLabels:
        """What the photos at `rows` teach. The others teach nothing, not even by their looks."""
        labels = PseudoLabels.as_given(self.labels).only(rows).given
        if not self.config.self_training:
            return PseudoLabels.as_given(labels)
        shrinkage = self.config.self_training_shrinkage
        return infer_leaves(self.tree, self.space.points, labels, rows, self.complete, shrinkage)

    @torch.no_grad()
    def prototypes(self, head: Head, targets: PseudoLabels) -> Tensor:
        """[C, D] each leaf's mean direction after `head`'s neck."""
        index, labels = head.method.index, targets.likeliest
        return leaf_prototypes(index, lambda rows: head.neck(self.source[rows]), labels)

    def fit(self, rows: Tensor, checkpoint: Checkpoint | None = None) -> FittedHead:
        return self.learn(self.targets(rows), checkpoint)

    def learn(
        self, targets: PseudoLabels, checkpoint: Checkpoint | None = None, rough: bool = False
    ) -> FittedHead:
        """A `rough` fit, for a head that is not kept, is quicker and a little less exact."""
        torch.manual_seed(self.config.seed)
        head = Head(self.tree, self.features.shape[1], self.config).to(self.device)
        assert isinstance(head.neck, Neck)
        gaussians = fit_whitening(self.tree, self.space.points, targets, self.config.shrinkage)
        shape_neck(head.neck, self.space, gaussians)
        with torch.no_grad():
            head.method.prepare(lambda some: head.neck(self.source[some]), targets)
        teaching = targets.teaching_rows(self.tree, head.method.leaves_only)
        with devices.rough_products(self.device) if rough else nullcontext():
            history = train_epochs(
                head, self.source, teaching, targets, self.config, checkpoint=checkpoint
            )
        return FittedHead(head, targets, history)
