"""The one training loop, for every recipe and method."""

import math
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from hrn import devices, distributed, progress
from hrn.config import Optimisation
from hrn.encoders.backbone import Backbone
from hrn.errors import HrnError
from hrn.fitting.step import Network, Step
from hrn.models.head import Head
from hrn.models.pseudo_labels import PseudoLabels

_MOST_STEPS_PER_EPOCH = 250
"""Unless epochs are asked for. A head starts from all its photos' prototypes, so on a huge
collection a sample of them is enough to finish it."""

History = list[dict[str, float]]
"""An entry per epoch: its mean `loss` and `accuracy` on the training batches."""


class Source(Protocol):
    """Where batches come from: fixed features, or photos."""

    def batches(self, order: Tensor) -> Iterator[Tensor]:
        """The inputs for each row of `order` [steps, B], on the device."""

    def augment(self, inputs: Tensor) -> Tensor:
        """A random variation of a batch. It runs inside the step."""


class FeatureSource:
    """Rows of `features` [P, F], which may be memory-mapped."""

    def __init__(self, features: Tensor, device: torch.device) -> None:
        self.device = device
        fits = features.nbytes <= devices.room_for_photos(device)
        self.features = features.to(device) if fits else features

    def __getitem__(self, rows: Tensor) -> Tensor:
        """[B, F] float32, on the device."""
        return self.features[rows.to(self.features.device)].to(self.device).float()

    def batches(self, order: Tensor) -> Iterator[Tensor]:
        return (self[rows] for rows in order.to(self.features.device))

    def augment(self, inputs: Tensor) -> Tensor:
        return inputs


class Checkpoints(Protocol):
    """Where the state between epochs is kept, if anywhere."""

    def is_due(self) -> bool: ...

    def save(self, state: dict[str, Any]) -> None: ...

    def load(self) -> dict[str, Any]: ...


def train_epochs(
    head: Head,
    source: Source,
    rows: Tensor,
    targets: PseudoLabels,
    config: Optimisation,
    *,
    backbone: Backbone | None = None,
    revise: Callable[[int, PseudoLabels], PseudoLabels] | None = None,
    checkpoint: Checkpoints | None = None,
) -> History:
    """Train `head`, and any `backbone` under it, on the photos at `rows`. Both end in eval mode.

    `revise` may change the targets before each epoch. An epoch's randomness depends only on the
    seed and its number, so a run that resumes ends as an unbroken one does.
    """
    network, whole = Network(head, backbone, source.augment).train(), backbone is not None
    model, anchors = network if whole else head, head.method.anchor_rows()
    batch_size = min(config.batch_size, len(rows))
    steps, epochs = len(rows) // batch_size, config.epochs_for(len(rows))
    if config.epochs is None:
        steps = min(steps, max(config.steps, _MOST_STEPS_PER_EPOCH))
    step = Step(network, config, epochs * steps * batch_size)
    history: History = []
    if checkpoint and (saved := checkpoint.load()):
        model.load_state_dict(saved["model"])
        step.load_state_dict(saved["step"])
        history, targets = saved["history"], PseudoLabels(*saved["targets"])

    with progress.task("Training" if whole else "Fitting the head", epochs * steps) as advance:
        advance(len(history) * steps)
        for epoch in range(len(history), epochs):
            model.eval()
            targets = revise(epoch, targets) if revise else targets
            draw, own_seed = _epoch_seeds(config.seed, epoch, distributed.rank() if whole else 0)
            shuffled = rows[torch.randperm(len(rows), generator=draw)]
            order = shuffled[: steps * batch_size].view(steps, batch_size)
            order = torch.cat([order, anchors.expand(steps, -1)], dim=1)
            labels = targets.sample(draw)[order].to(step.device)
            own = order[:, distributed.share(order.shape[1])] if whole else order
            model.train()
            with devices.seeded(own_seed, step.device):
                for number, inputs in enumerate(source.batches(own)):
                    factor = rate_factor(config.schedule, epoch, (number + 1) / steps, epochs)
                    step(inputs, labels[number], factor)
                    advance(1)
            if whole:  # each process's batch norms have seen other photos
                distributed.adopt_first(b for b in model.buffers() if b.is_floating_point())
            loss, accuracy = (total / steps for total in step.take_totals())
            if not math.isfinite(loss):
                raise HrnError(
                    f"The loss is no longer finite in epoch {epoch + 1}, so training stopped. "
                    "Start a new run with a lower --learning-rate or --backbone-rate."
                )
            history.append({"loss": loss, "accuracy": accuracy})
            if whole:
                progress.log.info(f"Epoch {epoch + 1}/{epochs}: loss {loss:.3f}")
            if checkpoint and checkpoint.is_due():
                state = {"model": model.state_dict(), "step": step.state_dict()}
                checkpoint.save(state | {"history": history, "targets": tuple(targets)})
    model.zero_grad()
    model.eval()
    return history


def rate_factor(schedule: str, epoch: int, through: float, epochs: int) -> float:
    """The share of the full learning rate, `through` (0 to 1) an epoch counted from 0."""
    if schedule == "step":
        return 1.0 if epoch < 0.6 * epochs else 0.1
    if schedule == "cosine":
        return (1 + math.cos(math.pi * epoch / epochs)) / 2
    done = (epoch + through) / epochs
    return min(1.0, done / 0.05) * (1 + math.cos(math.pi * 0.98 * done)) / 2


def _epoch_seeds(seed: int, epoch: int, rank: int) -> tuple[torch.Generator, int]:
    """A generator that all processes share, and the seed of this one's augmentation."""
    shared, *own = np.random.SeedSequence([seed, epoch]).generate_state(rank + 2).tolist()
    return torch.Generator().manual_seed(shared), own[rank]
