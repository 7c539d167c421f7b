"""The pair network, by which both few-shot graphs judge their edges. G counts graphs."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Dense(nn.Module):
    """Linear, batch norm over all rows of all graphs, leaky ReLU. [G, R, inputs] to outputs."""

    def __init__(self, inputs: int, outputs: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.linear = nn.Linear(inputs, outputs, bias=False)
        self.norm = nn.BatchNorm1d(outputs)
        self.dropout = dropout

    def forward(self, rows: Tensor) -> Tensor:
        flat = F.leaky_relu(self.norm(self.linear(rows.flatten(0, 1))), inplace=True)
        rows = flat.unflatten(0, rows.shape[:2])
        if self.training and self.dropout:
            # A graph loses a channel in all its rows at once.
            return rows * F.dropout(torch.ones_like(rows[:, :1]), self.dropout)
        return rows


class PairNetwork(nn.Module):
    """f(|x_i - x_j|) for every two nodes."""

    def __init__(self, width: int, dropout: float = 0.0) -> None:
        super().__init__()
        widths = [width, 192, 192, 96, 96]
        hidden = [Dense(inputs, outputs, dropout) for inputs, outputs in pairwise(widths)]
        self.layers = nn.Sequential(*hidden, nn.Linear(widths[-1], 1))

    def forward(self, nodes: Tensor) -> Tensor:
        """[G, n, n] from [G, n, width]. It is symmetric, so half is computed; the diagonal is 0."""
        graphs, count, _ = nodes.shape
        first, second = torch.triu_indices(count, count, 1, device=nodes.device)
        gaps = (nodes.index_select(1, first) - nodes.index_select(1, second)).abs()
        upper = nodes.new_zeros(graphs, count, count)
        upper[:, first, second] = self.layers(gaps)[..., 0]
        return upper + upper.mT


def diagonal(nodes: Tensor) -> Tensor:
    """[n, n] bool, for graphs whose `nodes` are [G, n, ...]."""
    return torch.eye(nodes.shape[1], dtype=torch.bool, device=nodes.device)
