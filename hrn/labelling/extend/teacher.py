"""A new leaf's prototype from a few photos: their own, or as a few-shot network would place it."""

from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

from hrn.errors import HrnError
from hrn.files import user_path
from hrn.graphs.fewshot.classifiers import INVERSE_TEMPERATURE, Task
from hrn.graphs.fewshot.learner import FILE_NAME, Features, Learner, load_learner
from hrn.labelling.extend.graft import after_neck
from hrn.models.model import Model
from hrn.progress import log
from hrn.runs import RUNS

_EMPHASIS = 1.0
_NOISE = 0.3
_QUERIES = 256
_QUERIES_AT_ONCE = 32
_STEPS = 50
_LOYALTY = 10.0
"""How firmly a taught prototype is held to the photos' own."""


def mean_direction(points: Tensor) -> Tensor:
    """[D] from `points` [K, D]."""
    return F.normalize(F.normalize(points, dim=1).sum(dim=0), dim=0)


def own_prototype(model: Model, features: Tensor) -> Tensor:
    """[D] the mean direction of `features` [K, F], with more weight where known leaves differ.

    The mean of a few photos is partly chance, so beside prototypes of many photos it would lose
    every close call. Chance spreads over all directions, and what tells leaves apart does not.
    """
    known, mean = model.calibration.prototypes.cpu(), mean_direction(after_neck(model, features))
    spread = known.T @ known
    telling = spread @ torch.linalg.solve(spread + _NOISE * torch.eye(len(spread)), mean)
    return F.normalize(mean + _EMPHASIS * telling, dim=0)


def find_teacher(method: str, model: Model) -> Learner:
    """The network in the run folder `method`, or the newest `gnn` or `egnn` one under `runs/`."""
    place = _newest(method) if method in ("gnn", "egnn") else user_path(method)
    teacher = load_learner(place)
    if teacher.features != Features.of(model.encoder.backbones[0])._replace(
        width=model.encoder.width
    ):
        raise HrnError(
            f"{place} was trained on other features than this model's. A teacher needs a model of "
            "the frozen recipe, with the same --backbone and --image-size. Train one so, or use "
            "--method prototype."
        )
    if (leaves := len(model.exemplars.nodes.unique())) < teacher.config.ways - 1:
        raise HrnError(
            f"{place} needs {teacher.config.ways - 1} known leaves beside the new one, and the "
            f"model has {leaves}. Train it with fewer --ways, or use --method prototype."
        )
    return teacher.to(model.device)


def taught_prototype(model: Model, features: Tensor, teacher: Learner) -> Tensor:
    """[D] the direction with which prototypes part the new leaf from its rivals as `teacher` does.

    The episode is the new leaf and its nearest known ones, with equal shots. Its queries are made
    up, between the new photos and the rivals' exemplars, where the border must lie.
    """
    torch.manual_seed(model.config.seed)
    start = own_prototype(model, features)
    rivals, exemplars = _rivals(model, start, teacher.config.ways - 1)
    photos, others = features.float(), torch.cat(exemplars)
    new, old = (some[torch.randint(len(some), (_QUERIES,))] for some in (photos, others))
    queries = new.lerp(old, torch.rand(_QUERIES, 1))
    wanted = _ask(teacher, [photos, *exemplars], queries)
    points = F.normalize(after_neck(model, queries), dim=1)
    direction = start.clone().requires_grad_()
    optimizer = torch.optim.SGD([direction], lr=0.01)
    for _ in range(_STEPS):
        prototypes = torch.cat([F.normalize(direction, dim=0)[None], rivals])
        loss = F.cross_entropy(INVERSE_TEMPERATURE * points @ prototypes.T, wanted)
        optimizer.zero_grad()
        (loss + _LOYALTY * (direction - start).square().sum()).backward()
        optimizer.step()
    return F.normalize(direction.detach(), dim=0)


def _newest(method: str) -> Path:
    files = sorted(RUNS.glob(f"*/{FILE_NAME}"), key=lambda file: -file.stat().st_mtime)
    for file in files:
        if load_learner(file).config.method == method:
            log.info(f"Using the newest {method} network, {file.parent}.")
            return file.parent
    raise HrnError(
        f"There is no {method} network under {RUNS}/. Train one with hrn fewshot --method "
        f"{method}, or give its folder as --method."
    )


def _rivals(model: Model, direction: Tensor, count: int) -> tuple[Tensor, list[Tensor]]:
    """The prototypes [count, D] nearest to `direction`, and those leaves' exemplars."""
    exemplars, nodes = model.exemplars.features.float(), model.exemplars.nodes
    leaves = nodes.unique()
    columns = torch.searchsorted(torch.from_numpy(model.tree.leaves), leaves)
    prototypes = model.calibration.prototypes.cpu()[columns]
    nearest = (prototypes @ direction).topk(count).indices
    return prototypes[nearest], [exemplars[nodes == leaf] for leaf in leaves[nearest]]


@torch.no_grad()
def _ask(teacher: Learner, classes: list[Tensor], queries: Tensor) -> Tensor:
    """[Q, N] probabilities. Each query has its own episode, so none can lean on another."""
    shots, device = min(map(len, classes)), next(teacher.parameters()).device
    supports = teacher.encoder(torch.cat([photos[:shots] for photos in classes]).to(device))
    labels = torch.eye(len(classes), device=device).repeat_interleave(shots, dim=0)
    answers = []
    for some in teacher.encoder(queries.to(device)).split(_QUERIES_AT_ONCE):
        points = torch.cat([supports.expand(len(some), -1, -1), some[:, None]], dim=1)
        answers.append(teacher.reasoner(Task(points, labels.expand(len(some), -1, -1))).logits)
    return torch.cat(answers)[:, 0].softmax(dim=1).cpu()
