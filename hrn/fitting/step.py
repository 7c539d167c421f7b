"""One training step: augment, forward, backward, update. On a modern GPU it is one CUDA graph."""

import operator
import os
import shutil
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
from timm.optim import create_optimizer_v2
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from hrn import devices, distributed
from hrn.config import Optimisation
from hrn.encoders.backbone import Backbone
from hrn.models.head import Head
from hrn.models.losses import masked_mean
from hrn.taxonomy import ROOT

PHOTOS_THAT_REPAY_COMPILING = 150_000

Augment = Callable[[Tensor], Tensor]


class Network(nn.Module):
    """A head, on a backbone if that is trained too. From a batch to its loss."""

    def __init__(self, head: Head, backbone: Backbone | None, augment: Augment) -> None:
        super().__init__()
        self.backbone, self.head, self.augment = backbone, head, augment

    def forward(self, inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The loss, and the share of labelled photos whose likeliest node agrees with the label."""
        features = self.augment(inputs)
        if self.backbone is not None:
            features = distributed.whole_batch(self.backbone.embed(features), len(labels))
        method, outputs = self.head.method, self.head(features)
        likeliest = method.evidence(outputs.detach()).argmax(dim=1, keepdim=True)
        agrees = method.index.under(labels).gather(1, likeliest)[:, 0]
        return method.loss(outputs, labels), masked_mean(agrees.float(), labels != ROOT)


class Step:
    """Call it with a batch. It never waits for the device; `take_totals` does."""

    def __init__(self, network: Network, config: Optimisation, photos_to_see: int) -> None:
        self.device = next(network.parameters()).device
        whole = network.backbone is not None
        shared = whole and distributed.world_size() > 1
        self._captures = devices.can_capture(self.device) and not shared
        self._objective: nn.Module = network
        if shared:
            self._objective = DistributedDataParallel(self._objective, find_unused_parameters=True)
        elif whole and photos_to_see >= PHOTOS_THAT_REPAY_COMPILING and _can_compile(self.device):
            self._objective.compile(dynamic=False)
        self._optimizer = _optimizer(network, config, self.device if self._captures else None)
        half = whole and devices.fast_dtype(self.device) == torch.float16
        self._scaler = torch.GradScaler(self.device.type, enabled=half)
        self._totals = torch.zeros(2, device=self.device)
        self._perform = Captured() if self._captures else operator.call

    def __call__(self, inputs: Tensor, labels: Tensor, rate_factor: float = 1.0) -> None:
        for group in self._optimizer.param_groups:
            if self._captures:
                group["lr"].fill_(rate_factor * group["full_rate"])
            else:
                group["lr"] = rate_factor * group["full_rate"]
        self._perform(self._run, inputs, labels)

    def take_totals(self) -> list[float]:
        """The sums of the steps' loss and accuracy since the last call."""
        totals = self._totals.tolist()
        self._totals.zero_()
        return totals

    def state_dict(self) -> dict[str, Any]:
        return {"state": self._optimizer.state_dict()["state"], "scaler": self._scaler.state_dict()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": saved["state"]})
        if saved["scaler"]:
            self._scaler.load_state_dict(saved["scaler"])

    def _run(self, inputs: Tensor, labels: Tensor) -> None:
        self._optimizer.zero_grad()
        loss, accuracy = self._objective(inputs, labels)
        self._scaler.scale(loss).backward()
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._totals += torch.stack([loss.detach(), accuracy])


def _optimizer(
    network: Network, config: Optimisation, captured_on: torch.device | None
) -> torch.optim.Optimizer:
    parts: list[tuple[nn.Module, float]] = [(network.head, config.learning_rate)]
    if network.backbone is not None:
        parts.append((network.backbone, config.backbone_rate))
    groups = [
        {
            "params": list(part.parameters()),
            "full_rate": rate,
            # A graph keeps a number as it was at capture, but reads a tensor on each replay.
            "lr": torch.tensor(float(rate), device=captured_on) if captured_on else rate,
        }
        for part, rate in parts
    ]
    kind = {"sgd": "momentum"}.get(config.optimizer, config.optimizer)  # timm's "sgd" is Nesterov's
    options: dict[str, Any] = {"capturable": True} if captured_on and kind == "adamw" else {}
    return create_optimizer_v2(
        groups, kind, weight_decay=config.weight_decay, fused=True, **options
    )


def _can_compile(device: torch.device) -> bool:
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    return devices.can_capture(device) and bool(compiler) and find_spec("triton") is not None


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
