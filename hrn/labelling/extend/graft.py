"""A model for a tree with more leaves, made from the old model and no old photo.

Every way of adding a leaf ends here, with a prototype for it. Its weights are fitted through
the one training loop, so any method of any recipe can be extended.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import least_squares
from torch import Tensor, nn
from torch.nn import functional as F

from hrn.config import Config
from hrn.fitting.loop import train_epochs
from hrn.labelling.extend.anchors import anchors_of
from hrn.labelling.extend.inheritance import Inheritance, renumbering
from hrn.models.calibration import Calibration
from hrn.models.head import Head
from hrn.models.losses import IMPOSSIBLE
from hrn.models.model import Model
from hrn.models.network import Network
from hrn.models.pseudo_labels import PseudoLabels
from hrn.taxonomy import ROOT, NodePath, Taxonomy
from hrn.training.fit import EXEMPLARS_PER_LEAF
from hrn.training.sources import FeatureSource

_RATE = 2e-3
_STEPS = 40
_STEPS_WITHOUT_NECK = 150
"""On features that are not whitened, the nearest prototype is a poorer start."""
_MOST_PROBES = 1024
_REACH = 5
"""How far the logarithm of the sharpness, and the unlisted leaves' logit, may move."""


_BORROWED = 8


class ReplayBuffer(NamedTuple):
    points: Tensor
    """[P, D] after the neck: the exemplars in their order, then the made-up points."""
    targets: PseudoLabels
    """Only points whose photo can be shown have a given label. The others teach as inferred."""


def replay(
    tree: Taxonomy, prototypes: Tensor, exemplars: Tensor, leaves: Tensor, shown: int
) -> ReplayBuffer:
    """Points around each of `prototypes` [C, D], from `exemplars` [E, D] and their `leaves` [E].

    A prototype sums up all of a leaf's photos, and the exemplars only a few. So each exemplar is
    mirrored in its leaf's centre, which puts their mean back on the prototype. Each leaf also
    borrows other exemplars' deviations, both ways, as it may have few photos or none. The first
    `shown` exemplars are of photos that a method may point to.
    """
    every = torch.from_numpy(tree.leaves)
    columns = torch.searchsorted(every, leaves)
    centres = _radii(prototypes, exemplars, columns)[:, None] * prototypes
    deviations = exemplars - centres[columns]
    borrowers = torch.nonzero(prototypes.any(dim=1))[:, 0].repeat(_BORROWED)
    borrowed = deviations[torch.randint(len(deviations), borrowers.shape)]
    owners = torch.cat([columns, columns, borrowers, borrowers])
    points = centres[owners] + torch.cat([deviations, -deviations, borrowed, -borrowed])
    targets = PseudoLabels.as_given(every[owners])
    targets.given[shown:] = ROOT
    targets.weights[shown:, 0] = 1
    return ReplayBuffer(points, targets)


def _radii(prototypes: Tensor, exemplars: Tensor, columns: Tensor) -> Tensor:
    """[C] how far along its prototype each leaf's photos lie; the usual for one without any."""
    reach = (exemplars * prototypes[columns]).sum(dim=1)
    usual = reach.median().repeat(len(prototypes))
    return usual.scatter_reduce(0, columns, reach, "mean", include_self=False)


class NewLeaf(NamedTuple):
    path: NodePath
    prototype: Tensor
    """[D] its direction after the neck, on the CPU."""
    features: Tensor
    """[K, F] of its photos, on the CPU. There may be none."""


def grown_tree(tree: Taxonomy, paths: Sequence[NodePath]) -> Taxonomy:
    return Taxonomy(tree.levels, [*tree.paths, *paths])


def prototypes_in(tree: Taxonomy, model: Model) -> Tensor:
    """[N, D] `model`'s prototypes, by the nodes of a grown `tree`; 0 where it has none."""
    known = model.calibration.prototypes.cpu()
    nodes = renumbering(model.tree, tree)[model.tree.leaves]
    return known.new_zeros(len(tree), known.shape[1]).index_copy(0, nodes, known)


@torch.no_grad()
def after_neck(model: Model, features: Tensor) -> Tensor:
    """[K, D] float32 on the CPU, from `features` [K, F]."""
    return model.network.head.neck(features.to(model.network.device).float()).cpu()


def graft(model: Model, leaves: Sequence[NewLeaf]) -> Model:
    """A new model that also knows `leaves`. It shares the backbone, and `model` is unchanged."""
    tree = grown_tree(model.tree, [leaf.path for leaf in leaves])
    moved, prototypes = renumbering(model.tree, tree), prototypes_in(tree, model)
    nodes = torch.tensor([tree.index(leaf.path) for leaf in leaves])
    prototypes[nodes] = torch.stack([leaf.prototype for leaf in leaves])
    prototypes = prototypes[tree.leaves]
    fresh = [leaf.features[:EXEMPLARS_PER_LEAF].half() for leaf in leaves]
    fresh_nodes = nodes.repeat_interleave(torch.tensor(list(map(len, fresh))))
    experience = model.experience._replace(
        exemplars=torch.cat([*fresh, model.experience.exemplars]),
        exemplar_nodes=torch.cat([fresh_nodes, moved[model.experience.exemplar_nodes]]),
    )

    torch.manual_seed(model.config.seed)
    anchors = anchors_of(model)
    points = torch.cat([anchors.vectors, after_neck(model, experience.exemplars)])
    owners = torch.cat([moved[anchors.leaves], experience.exemplar_nodes])
    lesson = replay(tree, prototypes, points, owners, len(anchors.leaves) + len(fresh_nodes))
    network = Network(tree, model.config, model.network.backbone).to_device(model.network.device)
    _fit(network, model.network, lesson)
    calibration = Calibration(len(tree.levels), prototypes)
    calibration.gates.copy_(model.calibration.gates)
    calibration.sibling_sharpness.copy_(model.calibration.sibling_sharpness)
    calibration.load_state_dict(_matching(model, network.head, moved), strict=False)
    return Model(network, calibration.to(network.device), experience)


def _fit(network: Network, old: Network, lesson: ReplayBuffer) -> None:
    """Learn the new nodes' weights. The old ones stay: they saw photos that the lesson lacks."""
    head, source = network.head, FeatureSource(lesson.points, network.device)
    inheritance = Inheritance(head, old.head, network.tree, old.tree)
    inheritance.pass_on()  # a method may start from what its hidden layers make of the points
    with torch.no_grad():
        head.method.prepare(source.__getitem__, lesson.targets)
    rows = torch.arange(len(lesson.points))
    steps = _STEPS_WITHOUT_NECK if network.config.spatial else _STEPS
    schedule = Config(seed=network.config.seed, steps=steps, learning_rate=_RATE)
    neck, head.neck = head.neck, nn.Identity()  # the points have passed it already
    with inheritance.held():
        train_epochs(head, source, rows, lesson.targets, schedule)
    head.neck = neck


@torch.no_grad()
def _matching(model: Model, head: Head, moved: Tensor) -> dict[str, Tensor]:
    """The calibration under which `head` is as sure about the old nodes as `model` was.

    No held-out photo is at hand, so the two are compared on hard cases that are made up.
    """
    old, index = model.calibration, model.network.head.method.index
    probes = _hard_cases(model)
    before, after = (some.method.evidence(some(probes)) for some in (model.network.head, head))
    is_inner, complete = torch.from_numpy(~model.tree.is_leaf), bool(old.unlisted <= IMPOSSIBLE)

    def habits(logits: Tensor) -> Tensor:
        """The mean share of the likeliest node, and of all inner nodes."""
        shares = logits.double().softmax(dim=1)
        return torch.stack([shares.amax(dim=1).mean(), shares[:, is_inner].sum(dim=1).mean()])

    def settings(free: np.ndarray) -> dict[str, Tensor]:
        scale, shift = torch.from_numpy(free)
        unlisted = old.unlisted.cpu() + (0 if complete else shift)
        return {"sharpness": old.sharpness.cpu() * scale.exp(), "unlisted": unlisted}

    wanted = habits(old.logits(index, before).cpu())
    evidence = old.among_siblings(index, after[:, moved]).cpu().double()

    def mismatch(free: np.ndarray) -> np.ndarray:
        sharpness, unlisted = settings(free).values()
        # The second half keeps a setting where it was if nothing speaks for a change.
        return np.append(habits(sharpness * evidence + unlisted * is_inner) - wanted, 1e-3 * free)

    return settings(least_squares(mismatch, np.zeros(2), bounds=(-_REACH, _REACH)).x)


def _hard_cases(model: Model) -> Tensor:
    """[T, F] features, each up to halfway from an exemplar to the likest one of another leaf."""
    experience = model.experience
    rows = torch.randperm(len(experience.exemplars))[:_MOST_PROBES]
    features, leaves = experience.exemplars[rows].float(), experience.exemplar_nodes[rows]
    unit = F.normalize(after_neck(model, features), dim=1)
    rivals = (unit @ unit.T).masked_fill(leaves[:, None] == leaves, -2).argmax(dim=1)
    return features.lerp(features[rivals], torch.rand(len(rows), 1) / 2).to(model.network.device)
