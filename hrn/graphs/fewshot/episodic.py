"""The one episodic loop, and the scoring of a method beside the prototype baseline."""

from copy import deepcopy
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hrn import progress
from hrn.errors import HrnError
from hrn.fitting.loop import Source
from hrn.graphs.fewshot.classifiers import Prototype, Task
from hrn.graphs.fewshot.episodes import Episodes, Sampler
from hrn.graphs.fewshot.learner import Learner

_DIAL_RATE = 30
"""A method's single numbers learn this many times as fast as its weights."""
_WEIGHT_DECAY = 1e-6
_HALVINGS = 5
"""The papers halve the rate every 15,000 of about 90,000 steps. A short run does so as often."""
_CHECKS = 3
_VALIDATION_EPISODES = 100
_PAIRS_AT_ONCE = {"cpu": 2**12, "gpu": 2**19}
"""Few enough to stay in a processor's cache, or enough to occupy a GPU."""
_PHOTOS_AT_ONCE = 64


class Scores(NamedTuple):
    """[E] each episode's accuracy."""

    method: np.ndarray
    prototype: np.ndarray

    def summary(self) -> dict[str, float]:
        """Means with the half-widths of their 95% intervals. The gain's is paired by episode."""
        return {
            "accuracy": float(self.method.mean()),
            "interval": _interval(self.method),
            "prototype_accuracy": float(self.prototype.mean()),
            "prototype_interval": _interval(self.prototype),
            "gain_interval": _interval(self.method - self.prototype),
        }


def train_episodes(
    learner: Learner, source: Source, train: Sampler, val: Sampler, seed: int
) -> int:
    """Train, keep the weights that did best on the validation classes, and return their step.

    Queries are uneven throughout, or a transductive method would learn to count them.
    """
    config, rng = learner.config, np.random.default_rng(seed)
    device = _device(learner)
    optimizer = _optimizer(learner)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, config.steps // _HALVINGS + 1, 0.5)
    exam = val.draw(_VALIDATION_EPISODES, rng, uneven=True)
    checks = np.linspace(0, config.steps, _CHECKS + 1).round()[1:]
    best = (-1.0, 0, deepcopy(learner.state_dict()))
    for step in progress.track(range(1, config.steps + 1), "Training", config.steps):
        episodes = train.draw(config.batch_size, rng, uneven=True)
        inputs = source.augment(next(source.batches(episodes.rows.view(1, -1))))
        points = learner.train().encoder(inputs).unflatten(0, episodes.rows.shape)
        episodes = episodes.to(device)
        loss = learner.reasoner.loss(learner.reasoner(learner.task(points, episodes)), episodes)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step in checks:
            if not loss.isfinite():
                raise HrnError("The loss is no longer finite. Lower --learning-rate.")
            accuracy = score(learner, source, exam).method.mean()
            progress.log.info(f"Step {step}: {accuracy:.1%} on the validation classes.")
            if accuracy >= best[0]:
                best = accuracy, step, deepcopy(learner.state_dict())
    learner.load_state_dict(best[2])
    learner.eval()
    return best[1]


@torch.no_grad()
def score(learner: Learner, source: Source, episodes: Episodes) -> Scores:
    """The method and the baseline, on the same episodes and the same encoded photos."""
    points, episodes = encode(learner, source, episodes)
    baseline, right = Prototype().to(points.device), []
    starts = range(0, len(episodes.rows), size := _episodes_at_once(learner, episodes))
    for first in progress.track(starts, "Scoring", len(starts)):
        part = episodes.part(slice(first, first + size))
        own = points[part.rows]
        verdicts = learner.reasoner(learner.task(own, part)), baseline(Task(own, part.labels))
        answers = torch.stack([verdict.logits.argmax(dim=2) for verdict in verdicts])
        right.append((answers == part.query_classes).float().mean(dim=2))
    return Scores(*torch.cat(right, dim=1).cpu().double().numpy())


@torch.no_grad()
def encode(learner: Learner, source: Source, episodes: Episodes) -> tuple[Tensor, Episodes]:
    """Each distinct photo's point, and the episodes on the device with rows of those points."""
    photos, rows = episodes.rows.unique(return_inverse=True)
    batches = (next(source.batches(some[None])) for some in photos.split(_PHOTOS_AT_ONCE))
    points = torch.cat(list(map(learner.eval().encoder, batches)))
    return points, episodes._replace(rows=rows).to(points.device)


def _optimizer(learner: Learner) -> torch.optim.Optimizer:
    rate = learner.config.learning_rate
    weights = [parameter for parameter in learner.parameters() if parameter.ndim]
    dials = [parameter for parameter in learner.parameters() if not parameter.ndim]
    groups = [{"params": weights, "lr": rate}, {"params": dials, "lr": _DIAL_RATE * rate}]
    return torch.optim.Adam(groups, weight_decay=_WEIGHT_DECAY, fused=True)


def _episodes_at_once(learner: Learner, episodes: Episodes) -> int:
    nodes, supports = episodes.rows.shape[1], episodes.labels.shape[1]
    pairs = nodes**2 if learner.config.shares_graph else (nodes - supports) * (supports + 1) ** 2
    return max(1, 2 * _PAIRS_AT_ONCE["cpu" if episodes.rows.is_cpu else "gpu"] // pairs)


def _device(learner: Learner) -> torch.device:
    return next(learner.parameters()).device


def _interval(values: np.ndarray) -> float:
    return float(1.96 * values.std(ddof=1) / len(values) ** 0.5)
