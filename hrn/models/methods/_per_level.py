"""What the methods with a softmax per level share."""

import torch
from torch import Tensor

from hrn.models.losses import IMPOSSIBLE, cross_entropy
from hrn.models.method import Method


class PerLevel(Method):
    """Outputs are [B, N], level by level. A label teaches the levels that it reaches.

    No term speaks of the nodes below a label, so the coarse policy changes nothing.
    """

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        paths, smoothing = self.index.ancestors[labels], self.config.label_smoothing
        # Below a label the path holds ROOT, whose column is negative and so left out.
        losses = [
            cross_entropy(outputs[:, nodes], paths[:, level] - nodes.start, smoothing)
            for level, nodes in enumerate(self.index.slices)
        ]
        return torch.stack(losses).sum()

    def scores(self, outputs: Tensor) -> Tensor:
        return self._log_scores(outputs).exp()

    def evidence(self, outputs: Tensor) -> Tensor:
        """The levels' product along each leaf's path. A softmax knows of no unlisted leaf."""
        paths = self.index.path_sum(self._log_scores(outputs))
        return paths.masked_fill(self.index.leaf_column[:-1] < 0, IMPOSSIBLE)

    def _log_scores(self, outputs: Tensor) -> Tensor:
        return torch.cat([outputs[:, nodes].log_softmax(dim=1) for nodes in self.index.slices], 1)
