"""A prior over the leaves from their names, trusted as far as it predicts the labels."""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from hrn.models.calibration import CLIP_INVERSE_TEMPERATURE
from hrn.models.pseudo_labels import PseudoLabels
from hrn.taxonomy import ROOT, Taxonomy

BESIDE_FEATURES = 0.5
"""The prior and the features judge the same pixels, so the prior does not count in full."""

_INVERSE_TEMPERATURES = torch.linspace(0, 2 * CLIP_INVERSE_TEMPERATURE, 41)
_PRIOR_SPREAD = 50.0
_MOST_LABELS = 1000
_ROWS_AT_ONCE = 1024
_SEEDED_SHARE = 0.25
_LEAST_SEED_CHANCE = 0.1
_LEAST_LEAD = 0.02


class NamePrior(NamedTuple):
    """Zero-shot logits for P photos and C leaves."""

    images: Tensor
    """[P, D] unit vectors."""
    texts: Tensor
    """[C, D] unit vectors of the leaves' names, in the same space."""
    inverse_temperature: float
    """0 for names that say nothing."""

    @classmethod
    def fit(
        cls,
        tree: Taxonomy,
        images: Tensor,
        texts: Tensor,
        labels: Tensor,
        decoys: Tensor | None = None,
    ) -> Self:
        """Find the temperature under which `labels` [P], nodes or `ROOT`, are likeliest.

        Names that fit the photos no better than the texts `decoys` [K, D] must earn their weight.
        """
        plain, expected = cls(images, texts, 1), CLIP_INVERSE_TEMPERATURE
        if decoys is not None:
            some = images[:: len(images) // _MOST_LABELS + 1].float()
            lead = (some @ texts.T).amax(dim=1) - (some @ decoys.T).amax(dim=1)
            expected *= bool(lead.median() > _LEAST_LEAD)
        rows = np.random.default_rng(0).permutation(np.flatnonzero(labels != ROOT))
        nodes = labels.numpy()[rows := rows[:_MOST_LABELS], None]
        # Each label is a choice among its siblings, as the prior's will be.
        right, rivals = (
            torch.from_numpy(tree.contains(outer, tree.leaves))
            for outer in (nodes, tree.parent[nodes])
        )
        cosines = plain.logits(torch.from_numpy(rows))

        def log_posterior(scale: Tensor) -> Tensor:
            own, among = (
                (scale * cosines).where(m, -torch.inf).logsumexp(1) for m in (right, rivals)
            )
            return (own - among).sum() - ((scale - expected) / _PRIOR_SPREAD) ** 2 / 2

        best = max(_INVERSE_TEMPERATURES, key=log_posterior)
        return plain._replace(inverse_temperature=float(best))

    def logits(self, rows: Tensor, columns: Tensor | slice = slice(None)) -> Tensor:
        """[n, c] for the photos at `rows` and the leaves at `columns`."""
        cosines = self.images[rows].float() @ self.texts[columns].T
        return self.inverse_temperature * cosines

    def beside_features(self, rows: Tensor, columns: Tensor) -> Tensor:
        """`logits`, to be added to those from the same photos' features."""
        return BESIDE_FEATURES * self.logits(rows, columns)

    def seeds(self, tree: Taxonomy, labels: Tensor, orphans: Tensor) -> Tensor:
        """[P] `labels`, in which the surest `orphans` stand for the leaves that have no label.

        `orphans` are the positions of photos that look like no labelled leaf. Each is compared
        with all the names, so that a label's only leaf does not win for want of a rival.
        """
        named, leaves = PseudoLabels.as_given(labels), torch.from_numpy(tree.leaves)
        for rows in orphans.split(_ROWS_AT_ONCE):
            chance, column = self.logits(rows).softmax(dim=1).max(dim=1)
            fits = torch.from_numpy(tree.contains(labels[rows].numpy(), leaves[column].numpy()))
            new = ~torch.isin(leaves[column], labels) & (chance >= _LEAST_SEED_CHANCE)
            named.leaves[rows, 0], named.weights[rows, 0] = leaves[column], chance * (fits & new)
        surest = named.most_confident(_SEEDED_SHARE)
        return surest.leaves[:, 0].where(surest.weights[:, 0] > 0, labels)
