"""A new leaf's prototype: from a few photos, from a few-shot network, or from its attributes."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional as F

from hrn import devices
from hrn.errors import HrnError
from hrn.files import user_path
from hrn.fitting.self_training import leaf_columns
from hrn.graphs.class_graph import FROM_ATTRIBUTES, Classes
from hrn.graphs.fewshot.classifiers import INVERSE_TEMPERATURE, Task
from hrn.graphs.fewshot.learner import FILE_NAME, Learner, column_scales, load_learner
from hrn.labelling.extend.attributes import read_attributes
from hrn.labelling.extend.graft import after_neck, grown_tree, prototypes_in, renumbering
from hrn.models.model import Model
from hrn.progress import log
from hrn.runs import RUNS
from hrn.taxonomy import NodePath, Taxonomy

_RIDGE = 0.3
_FEWEST_SEEN = 3
_QUERIES = 256
_QUERIES_AT_ONCE = 32
_STEPS = 50
_PROXIMAL_WEIGHT = 10.0
"""Of a taught prototype's squared distance from the photos' own."""


def prototype_from_photos(model: Model, features: Tensor, method: str) -> Tensor:
    """[D] from `features` [K, F], by `prototype` or by the teacher that `method` names."""
    if method == "prototype":
        return own_prototype(model, features)
    return taught_prototype(model, features, find_teacher(method, model))


def mean_direction(points: Tensor) -> Tensor:
    """[D] from `points` [K, D]."""
    return F.normalize(F.normalize(points, dim=1).sum(dim=0), dim=0)


def own_prototype(model: Model, features: Tensor) -> Tensor:
    """[D] the mean direction of `features` [K, F], with more weight where known leaves differ.

    The mean of a few photos is partly chance, so beside prototypes of many photos it would lose
    every close call. Chance spreads over all directions, and what tells leaves apart does not.
    """
    known, mean = model.calibration.prototypes.cpu(), mean_direction(after_neck(model, features))
    scatter = known.T @ known
    projected = scatter @ torch.linalg.solve(scatter + _RIDGE * torch.eye(len(scatter)), mean)
    return F.normalize(mean + projected, dim=0)


def find_teacher(method: str, model: Model) -> Learner:
    """The network in the run folder `method`, or the newest `gnn` or `egnn` one under `runs/`."""
    if model.config.tunes_backbone:
        raise HrnError("A teacher needs a model of the frozen recipe. Use --method prototype.")
    place = _newest(method) if method in ("gnn", "egnn") else user_path(method)
    teacher = load_learner(place)
    if not teacher.features or teacher.features.columns_in(model.encoder) is None:
        raise HrnError(
            f"{place} was trained on other features than this model's. Train a teacher with hrn "
            f"fewshot --backbone {model.config.backbone}, or use --method prototype."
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
    generator = torch.Generator().manual_seed(model.config.seed)
    start = own_prototype(model, features)
    rivals, exemplars = _rivals(model, start, teacher.config.ways - 1)
    photos, others = features.float(), torch.cat(exemplars)
    new, old = (
        some[torch.randint(len(some), (_QUERIES,), generator=generator)]
        for some in (photos, others)
    )
    queries = new.lerp(old, torch.rand(_QUERIES, 1, generator=generator))
    assert teacher.features
    scales, columns = column_scales(model.encoder), teacher.features.columns_in(model.encoder)
    unscaled = ((some / scales)[:, columns] for some in (queries, photos, *exemplars))
    wanted = _soft_labels(teacher, *unscaled)
    points = F.normalize(after_neck(model, queries), dim=1)
    direction = start.clone().requires_grad_()
    optimizer = torch.optim.SGD([direction], lr=0.01)
    for _ in range(_STEPS):
        prototypes = torch.cat([F.normalize(direction, dim=0)[None], rivals])
        loss = F.cross_entropy(INVERSE_TEMPERATURE * points @ prototypes.T, wanted)
        optimizer.zero_grad()
        (loss + _PROXIMAL_WEIGHT * (direction - start).square().sum()).backward()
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
    columns = leaf_columns(model.tree, leaves)
    prototypes = model.calibration.prototypes.cpu()[columns]
    nearest = (prototypes @ direction).topk(count).indices
    return prototypes[nearest], [exemplars[nodes == leaf] for leaf in leaves[nearest]]


@torch.no_grad()
def _soft_labels(teacher: Learner, queries: Tensor, *classes: Tensor) -> Tensor:
    """[Q, N] probabilities. Each query has its own episode, so none can lean on another."""
    shots, device = min(map(len, classes)), next(teacher.parameters()).device
    supports = teacher.encoder(torch.cat([photos[:shots] for photos in classes]).to(device))
    labels = torch.eye(len(classes), device=device).repeat_interleave(shots, dim=0)
    answers = []
    for some in teacher.encoder(queries.to(device)).split(_QUERIES_AT_ONCE):
        points = torch.cat([supports.expand(len(some), -1, -1), some[:, None]], dim=1)
        answers.append(teacher.classifier(Task(points, labels.expand(len(some), -1, -1))).logits)
    return torch.cat(answers)[:, 0].softmax(dim=1).cpu()


def described_prototypes(
    model: Model,
    paths: Sequence[NodePath],
    photos: Sequence[Tensor],
    attributes: str | Path | pd.DataFrame,
    method: str,
) -> list[Tensor]:
    """[D] for each of `paths`, whose `photos` are features [K, F]. K is the same for all, or 0.

    With photos, the attributes' prototype counts for less beside theirs the more they are.
    """
    whole = grown_tree(model.tree, paths)
    described = read_attributes(attributes, whole)
    for path in paths:
        if whole.index(path) not in described:
            raise HrnError(f"The attributes have no row for '{path[-1]}'. Add one.")
    if missing := [leaf for leaf in whole.leaves if leaf not in described]:
        log.warning(
            f"{len(missing):,} leaves have no attributes, so nothing is learned from them, such "
            f"as '{whole.name(missing[0])}'."
        )
    tree = Taxonomy(whole.levels, [whole.paths[leaf] for leaf in described])
    nodes = renumbering(tree, whole)[tree.leaves]
    seen = torch.isin(nodes, renumbering(model.tree, whole)[model.exemplars.nodes])
    if seen.sum() < _FEWEST_SEEN:
        raise HrnError(
            f"The attributes describe {int(seen.sum())} leaves that the model has seen photos of, "
            f"and {_FEWEST_SEEN} are the least to learn from. Add rows for the model's leaves."
        )
    shots = len(photos[0])
    means = _support_means(model, whole, paths, photos)[nodes] if shots else None
    table = torch.from_numpy(np.stack([described[node] for node in nodes.tolist()]))
    classes = Classes(tree, table, prototypes_in(whole, model)[nodes], seen, means)
    with devices.seeded(model.config.seed):
        made = FROM_ATTRIBUTES[method](classes)
    wanted = [made[nodes == whole.index(path)][0] for path in paths]
    if not shots:
        return wanted
    return [
        F.normalize(own_prototype(model, features) + prototype / shots, dim=0)
        for features, prototype in zip(photos, wanted, strict=True)
    ]


def _support_means(
    model: Model, tree: Taxonomy, paths: Sequence[NodePath], photos: Sequence[Tensor]
) -> Tensor:
    """[N, D] the mean direction of as many photos of each leaf as the new ones have."""
    exemplars = after_neck(model, model.exemplars.features)
    owners = renumbering(model.tree, tree)[model.exemplars.nodes]
    means = torch.zeros(len(tree), exemplars.shape[1])
    for leaf in owners.unique():
        means[leaf] = mean_direction(exemplars[owners == leaf][: len(photos[0])])
    for path, features in zip(paths, photos, strict=True):
        means[tree.index(path)] = mean_direction(after_neck(model, features))
    return means
