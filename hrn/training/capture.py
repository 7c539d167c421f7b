"""Replaying a function as one CUDA graph, which saves launching each of its kernels."""

from collections.abc import Callable

import torch
from torch import Tensor

_CALLS_BEFORE_CAPTURE = 3
"""Plain calls that let cuDNN pick its kernels and an optimiser make its state."""


class Captured:
    """Runs one function that works by side effect, on tensors whose shapes never change.

    It keeps no reference to the function. A cycle with the function's owner would leave the graph
    to the garbage collector, and freeing a graph during a later capture is an error.
    """

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._graph = torch.cuda.CUDAGraph()
        self._inputs: list[Tensor] = []
        self._calls = 0

    def __call__(self, function: Callable[..., None], *inputs: Tensor) -> None:
        self._calls += 1
        if self._calls <= _CALLS_BEFORE_CAPTURE:
            self._warm_up(function, *inputs)
            return
        if not self._inputs:
            self._inputs = [tensor.clone() for tensor in inputs]
            with torch.cuda.graph(self._graph, stream=self._stream):
                function(*self._inputs)
        for fixed, fresh in zip(self._inputs, inputs, strict=True):
            fixed.copy_(fresh)
        self._graph.replay()

    def _warm_up(self, function: Callable[..., None], *inputs: Tensor) -> None:
        """Autograd remembers the stream that it first ran on, so this is the capture's."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            function(*inputs)
        torch.cuda.current_stream().wait_stream(self._stream)
