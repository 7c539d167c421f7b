"""The loss terms that methods share. None has a loop over photos or reads a tensor's value."""

import torch
from torch import Tensor
from torch.nn import functional as F

from hrn.models.tree_index import TreeIndex
from hrn.taxonomy import ROOT

IMPOSSIBLE = -1e4
"""The log-probability of what cannot be. It is finite, so that gradients stay finite too."""


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean of `values` where `mask` holds, or 0 if it holds nowhere."""
    return torch.where(mask, values, 0).sum() / mask.sum().clamp(min=1)


def tree_loss(index: TreeIndex, potentials: Tensor, labels: Tensor) -> Tensor:
    """The paper's probabilistic classification loss, -ln P(label), over the labelled photos.

    A legal state is one node with its ancestors, or the empty set, and weighs the exponential of
    its summed `potentials` [B, N]. A label's probability is that of the states in its subtree.
    """
    states = index.path_sum(potentials)
    everything = F.pad(states, (0, 1))  # the empty set, whose sum is 0
    allowed = torch.where(index.under(labels), states, -torch.inf)

    def surprise(among: Tensor) -> Tensor:
        return F.cross_entropy(among, labels, ignore_index=ROOT, reduction="sum")

    # P(label) = P(its own state) / P(its own state | label). Fused softmaxes beat two logsumexps.
    return (surprise(everything) - surprise(allowed)) / (labels != ROOT).sum().clamp(min=1)


def cross_entropy(logits: Tensor, columns: Tensor, smoothing: float = 0.0) -> Tensor:
    """The mean cross-entropy of `logits` [B, K] over the rows whose column [B] is not negative."""
    losses = F.cross_entropy(
        logits, columns.clamp(min=0), reduction="none", label_smoothing=smoothing
    )
    return masked_mean(losses, columns >= 0)
