"""Fitting a head on fixed features: infer leaves, shape the neck, train the method."""

from contextlib import nullcontext
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hrn import devices
from hrn.config import HeadSettings
from hrn.fitting.loop import Checkpoints, FeatureSource, History, train_epochs
from hrn.fitting.names import NamePrior
from hrn.fitting.self_training import fit_whitening, infer_leaves
from hrn.fitting.whitening import PCA, shape_neck
from hrn.models.head import Head, Neck
from hrn.models.prototypes import leaf_prototypes
from hrn.models.pseudo_labels import PseudoLabels
from hrn.taxonomy import Taxonomy


class FittedHead(NamedTuple):
    head: Head
    pseudo_labels: PseudoLabels
    history: History


@dataclass(frozen=True, eq=False)
class HeadFitter:
    """Fits heads to any part of one set of photos, and shares the work that needs no label."""

    tree: Taxonomy
    features: Tensor
    """[P, F] on the CPU."""
    labels: Tensor
    """[P] int64 nodes at any level, or `ROOT`."""
    complete: bool = False
    """Whether the tree lists every leaf that a photo can show."""
    config: HeadSettings = field(default_factory=HeadSettings)
    device: torch.device = devices.CPU
    names: NamePrior | None = None
    observations: np.ndarray | None = None
    """[P] equal for photos of one subject. By default each photo is its own."""
    blanks: Tensor | None = None
    """[Z, F] the first backbone's features of `blank_photos`. It alone judges what is junk."""

    @cached_property
    def pca(self) -> PCA:
        return PCA.of(self.features)

    @cached_property
    def source(self) -> FeatureSource:
        return FeatureSource(self.features, self.device)

    def with_labels(self, labels: Tensor) -> "HeadFitter":
        """The same photos under other labels."""
        other = replace(self, labels=labels)
        vars(other)["pca"] = self.pca
        return other

    def pseudo_labels(
        self, rows: Tensor | None = None, start: PseudoLabels | None = None
    ) -> PseudoLabels:
        """What the photos at `rows`, or all, teach. The others teach nothing, not even by looks."""
        rows = torch.arange(len(self.labels)) if rows is None else rows
        labels = PseudoLabels.as_given(self.labels).only(rows).given
        if not self.config.self_training:
            return PseudoLabels.as_given(labels)
        infer = partial(
            infer_leaves,
            self.tree,
            self.pca.points,
            rows=rows,
            complete=self.complete,
            shrinkage=self.config.self_training_shrinkage,
            prior=self.names.beside_features if self.names else None,
        )
        targets = infer(labels, start=start)
        if self.names is None:
            return targets
        coarse = torch.from_numpy(~self.tree.at_leaf(labels.numpy()))
        orphans = rows[(coarse & (targets.weights.sum(dim=1) < 0.5))[rows]]
        if (seeded := self.names.seeds(self.tree, labels, orphans)).equal(labels):
            return targets
        targets = infer(seeded)
        targets.weights[seeded != labels, 0] = 1
        return targets._replace(given=labels)

    @torch.no_grad()
    def prototypes(self, head: Head, targets: PseudoLabels) -> Tensor:
        """[C, D] each leaf's mean direction after `head`'s neck."""
        index, labels = head.method.index, targets.likeliest
        return leaf_prototypes(index, lambda rows: head.neck(self.source[rows]), labels)

    def fit(
        self, start: FittedHead | None = None, checkpoint: Checkpoints | None = None
    ) -> FittedHead:
        """A head for all the photos. `start` is an earlier fit to them, with the same tree."""
        targets = self.pseudo_labels(start=start.pseudo_labels if start else None)
        return self.learn(targets, checkpoint, start=start.head if start else None)

    def learn(
        self,
        targets: PseudoLabels,
        checkpoint: Checkpoints | None = None,
        rough: bool = False,
        start: Head | None = None,
    ) -> FittedHead:
        """A `rough` fit, for a head that is not kept, is quicker and a little less exact."""
        head = self._at_prototypes(targets) if start is None else deepcopy(start)
        teaching = targets.teaching_rows(self.tree, head.method.leaves_only)
        with devices.rough_products(self.device) if rough else nullcontext():
            history = train_epochs(
                head, self.source, teaching, targets, self.config, checkpoint=checkpoint
            )
        return FittedHead(head, targets, history)

    @torch.no_grad()
    def _at_prototypes(self, targets: PseudoLabels) -> Head:
        with devices.seeded(self.config.seed, self.device):
            head = Head(self.tree, self.features.shape[1], self.config).to(self.device)
            assert isinstance(head.neck, Neck)
            whitening = fit_whitening(self.tree, self.pca.points, targets, self.config.shrinkage)
            shape_neck(head.neck, self.pca, whitening)
            head.method.prepare(lambda some: head.neck(self.source[some]), targets)
        return head
