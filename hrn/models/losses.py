"""The loss terms that methods share. None has a loop over photos or reads a tensor's value."""

import torch
from torch import Tensor
from torch.nn import functional as F

from hrn.models.tree_index import TreeIndex
from hrn.taxonomy import ROOT

IMPOSSIBLE = -1e4
"""The log-probability of what cannot be. It is finite, so that gradients stay finite too."""
_BEYOND_ANY_POTENTIAL = 1e30


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean of `values` where `mask` holds, or 0 if it holds nowhere."""
    return torch.where(mask, values, 0).sum() / mask.sum().clamp(min=1)


def tree_loss(index: TreeIndex, potentials: Tensor, labels: Tensor) -> Tensor:
    """The paper's probabilistic classification loss, -ln P(label), over the labelled photos.

    A legal state is one node with its ancestors, or the empty set, and weighs the exponential of
    its summed `potentials` [B, N]. A label's probability is that of the states in its subtree.
    """
    states = index.path_sum(potentials, with_root=True)
    allowed = states.sub(index.distance(labels), alpha=_BEYOND_ANY_POTENTIAL)
    # P(label) = P(its own state) / P(its own state | label). Fused softmaxes beat two logsumexps.
    log_ratios = states.log_softmax(dim=1) - allowed.log_softmax(dim=1)
    total = F.nll_loss(log_ratios, labels, ignore_index=ROOT, reduction="sum")
    return total / (labels != ROOT).sum().clamp_(min=1)


def cross_entropy(logits: Tensor, columns: Tensor, smoothing: float = 0.0) -> Tensor:
    """The mean cross-entropy of `logits` [B, K] over the rows whose column [B] is not negative."""
    losses = F.cross_entropy(
        logits, columns.clamp(min=0), reduction="none", label_smoothing=smoothing
    )
    return masked_mean(losses, columns >= 0)


def leaves_under(index: TreeIndex, labels: Tensor) -> Tensor:
    """[B, C] bool: the leaves that each of `labels` [B] allows."""
    return index.under(labels).index_select(1, index.leaves)


def summed_cross_entropy(logits: Tensor, allowed: Tensor) -> Tensor:
    """[B] -log of the summed probability of the `allowed` [B, C] leaves; 0 if all are."""
    return logits.logsumexp(dim=1) - logits.masked_fill(~allowed, IMPOSSIBLE).logsumexp(dim=1)
