"""A model for a tree with more leaves, made from the old model and no old photo.

Every way of adding a leaf ends here, with a prototype for it. Its weights are fitted through
the one training loop, so any method of any recipe can be extended.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import least_squares
from torch import Tensor, nn
from torch.nn import functional as F

from hrn import devices
from hrn.config import Optimisation
from hrn.fitting.fit import EXEMPLARS_PER_LEAF
from hrn.fitting.loop import FeatureSource, train_epochs
from hrn.fitting.self_training import leaf_columns
from hrn.models.calibration import Calibration
from hrn.models.head import Head, Neck, new_head
from hrn.models.losses import IMPOSSIBLE
from hrn.models.method import NO_PHOTO, Attending, References
from hrn.models.model import Exemplars, Model
from hrn.models.pseudo_labels import PseudoLabels
from hrn.taxonomy import ROOT, NodePath, Taxonomy

_RATE = 2e-3
_STEPS = 80
_STEPS_WITHOUT_NECK = 150
"""On features that are not whitened, the nearest prototype is a poorer start."""
_MOST_HARD_CASES = 1024
_BOUND = 5
"""How far the logarithm of the temperature, and the unlisted leaves' logit, may move."""
_SAME_CLASS = 0.6
"""The cosine from which two prototypes are taken for one class."""
_BORROWED = 8
"""The deviations of other leaves' exemplars that each leaf is given."""

Places = tuple[Tensor, ...]
"""An index that picks the old tensor out of the new one."""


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


def renumbering(old: Taxonomy, new: Taxonomy) -> Tensor:
    """[N] where each node of `old` is in `new`."""
    return torch.tensor([new.index(path) for path in old.paths])


def anchors_of(model: Model) -> References:
    """The training photos that `model` attends to, on the CPU. Most methods have none."""
    method = model.head.method
    if not isinstance(method, Attending):
        nothing = torch.zeros(0, dtype=torch.int64)
        return References(torch.zeros(0, method.width), nothing, nothing)
    references = method.references()
    return References(*(field[references.photos != NO_PHOTO].cpu() for field in references))


def prototypes_in(tree: Taxonomy, model: Model) -> Tensor:
    """[N, D] `model`'s prototypes, by the nodes of a grown `tree`; 0 where it has none."""
    known = model.calibration.prototypes.cpu()
    nodes = renumbering(model.tree, tree)[model.tree.leaves]
    return known.new_zeros(len(tree), known.shape[1]).index_copy(0, nodes, known)


@torch.no_grad()
def after_neck(model: Model, features: Tensor) -> Tensor:
    """[K, D] float32 on the CPU, from `features` [K, F]."""
    return model.head.neck(features.to(model.device).float()).cpu()


def graft(model: Model, leaves: Sequence[NewLeaf]) -> Model:
    """A new model that also knows `leaves`. It shares the backbone, and `model` is unchanged."""
    tree = grown_tree(model.tree, [leaf.path for leaf in leaves])
    moved, prototypes = renumbering(model.tree, tree), prototypes_in(tree, model)
    nodes = torch.tensor([tree.index(leaf.path) for leaf in leaves])
    prototypes[nodes] = torch.stack([leaf.prototype for leaf in leaves])
    prototypes = prototypes[tree.leaves]
    fresh = [leaf.features[:EXEMPLARS_PER_LEAF].half() for leaf in leaves]
    fresh_nodes = nodes.repeat_interleave(torch.tensor(list(map(len, fresh))))
    exemplars = Exemplars(
        torch.cat([*fresh, model.exemplars.features]),
        torch.cat([fresh_nodes, moved[model.exemplars.nodes]]),
    )
    anchors = anchors_of(model)
    points = torch.cat([anchors.vectors, after_neck(model, exemplars.features)])
    owners = torch.cat([moved[anchors.leaves], exemplars.nodes])
    with devices.seeded(model.config.seed, model.device):
        buffer = replay(tree, prototypes, points, owners, len(anchors.leaves) + len(fresh_nodes))
        encoder, head = new_head(tree, model.encoder, model.config)
        _fit(head.eval(), tree, model, buffer)
        matched = _matched_calibration(model, head, moved)
    state = model.calibration.grown(moved, torch.cat([leaf.features for leaf in leaves]))
    state |= matched | {"prototypes": prototypes} | _other_coarse_classes(model, leaves)
    return Model(tree, model.config, encoder, head, Calibration.from_state(state), exemplars)


def _other_coarse_classes(model: Model, leaves: Sequence[NewLeaf]) -> dict[str, Tensor]:
    """The calibration's coarse classes, less those that were standing in for a new leaf.

    Such a class sums up more photos than the leaf has, and would go on taking its answers.
    """
    tree = grown_tree(model.tree, [leaf.path for leaf in leaves])
    centres = model.calibration.coarse_prototypes.cpu()
    nodes = renumbering(model.tree, tree)[model.calibration.coarse_nodes.cpu()]
    kept = torch.ones_like(nodes, dtype=torch.bool)
    for leaf in leaves:
        above = torch.from_numpy(tree.contains(nodes.numpy(), np.array(tree.index(leaf.path))))
        kept &= ~above | (centres @ leaf.prototype < _SAME_CLASS)
    return {"coarse_prototypes": centres[kept], "coarse_nodes": nodes[kept]}


def _fit(head: Head, tree: Taxonomy, old: Model, buffer: ReplayBuffer) -> None:
    """Learn the new nodes' weights. The old ones stay: they saw photos that the buffer lacks."""
    source = FeatureSource(buffer.points, old.device)
    transfer = WeightTransfer(head, old.head, tree, old.tree)
    transfer.copy()  # a method may start from what its hidden layers make of the points
    with torch.no_grad():
        head.method.prepare(source.__getitem__, buffer.targets)
    rows = torch.arange(len(buffer.points))
    steps = _STEPS if isinstance(head.neck, Neck) else _STEPS_WITHOUT_NECK
    schedule = Optimisation(seed=old.config.seed, steps=steps, learning_rate=_RATE)
    neck, head.neck = head.neck, nn.Identity()  # the points have passed it already
    with transfer.frozen():
        train_epochs(head, source, rows, buffer.targets, schedule)
    head.neck = neck


@torch.no_grad()
def _matched_calibration(model: Model, head: Head, moved: Tensor) -> dict[str, Tensor]:
    """The calibration under which `head` is as sure about the old nodes as `model` was.

    No held-out photo is at hand, so the two are compared on hard cases that are made up.
    """
    old, index = model.calibration, model.head.method.index
    cases = _hard_cases(model)
    before, after = (some.method.evidence(some(cases)) for some in (model.head, head))
    is_inner, complete = torch.from_numpy(~model.tree.is_leaf), bool(old.unlisted <= IMPOSSIBLE)

    def confidence(logits: Tensor) -> Tensor:
        """The mean share of the likeliest node, and of all inner nodes."""
        shares = logits.double().softmax(dim=1)
        return torch.stack([shares.amax(dim=1).mean(), shares[:, is_inner].sum(dim=1).mean()])

    def settings(free: np.ndarray) -> dict[str, Tensor]:
        scale, shift = torch.from_numpy(free)
        unlisted = old.unlisted.cpu() + (0 if complete else shift)
        return {
            "inverse_temperature": old.inverse_temperature.cpu() * scale.exp(),
            "unlisted": unlisted,
        }

    wanted = confidence(old.logits(index, before).cpu())
    evidence = old.among_siblings(index, after[:, moved]).cpu().double()

    def mismatch(free: np.ndarray) -> np.ndarray:
        inverse_temperature, unlisted = settings(free).values()
        # The second half keeps a setting where it was if nothing speaks for a change.
        return np.append(
            confidence(inverse_temperature * evidence + unlisted * is_inner) - wanted, 1e-3 * free
        )

    return settings(least_squares(mismatch, np.zeros(2), bounds=(-_BOUND, _BOUND)).x)


def _hard_cases(model: Model) -> Tensor:
    """[T, F] features, each up to halfway from an exemplar to the nearest of another leaf."""
    rows = torch.randperm(len(model.exemplars.nodes))[:_MOST_HARD_CASES]
    features, leaves = model.exemplars.features[rows].float(), model.exemplars.nodes[rows]
    unit = F.normalize(after_neck(model, features), dim=1)
    rivals = (unit @ unit.T).masked_fill(leaves[:, None] == leaves, -2).argmax(dim=1)
    return features.lerp(features[rivals], torch.rand(len(rows), 1) / 2).to(model.device)


class WeightTransfer:
    """Copies the weights of `old` into `head`, whose tree has grown, whatever their method.

    A dimension that has grown runs over the nodes, the leaves or one level; its two sizes tell
    which. A tensor of unclear layout is left to be learned.
    """

    def __init__(self, head: Head, old: Head, tree: Taxonomy, old_tree: Taxonomy) -> None:
        self._own, self._old = head.state_dict(keep_vars=True), old.state_dict()
        moves, self._places = _moves(old_tree, tree), {}
        for name, tensor in self._own.items():
            before = self._old[name].shape
            # A buffer that has grown holds no weights but data, which `prepare` fills in.
            places = _places(before, tensor.shape, moves if tensor.requires_grad else {})
            if places is not None:
                self._places[name] = tuple(index.to(tensor.device) for index in places)

    @torch.no_grad()
    def copy(self) -> None:
        for name, places in self._places.items():
            self._own[name][places] = self._old[name]

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Copy the weights, and let training in this block change only the others."""
        self.copy()
        with ExitStack() as hooks:
            for name, places in self._places.items():
                if (tensor := self._own[name]).requires_grad:
                    free = torch.ones_like(tensor)
                    free[places] = 0
                    hooks.enter_context(tensor.register_hook(free.mul))
            yield
        self.copy()  # weight decay and batch norm's statistics need no gradient


def _moves(old: Taxonomy, new: Taxonomy) -> dict[tuple[int, int], Tensor]:
    """Where the old entries go, by a dimension's old and new size. Ambiguous sizes are left out."""
    moved = renumbering(old, new)
    leaves = leaf_columns(new, moved[old.leaves])
    options = [(len(new), moved), (len(new.leaves), leaves)]
    for before, after, size in zip(old.slices, new.slices, new.sizes, strict=True):
        options.append((size, moved[before] - after.start))
    moves = {(len(move), size): move for size, move in options}
    unclear = {(len(m), size) for size, m in options if not m.equal(moves[len(m), size])}
    return {sizes: move for sizes, move in moves.items() if sizes not in unclear}


def _places(
    old: torch.Size, new: torch.Size, moves: dict[tuple[int, int], Tensor]
) -> Places | None:
    if old == new:
        return ()
    axes = []
    for before, after in zip(old, new, strict=True):
        if before != after and (before, after) not in moves:
            return None
        axes.append(torch.arange(before) if before == after else moves[before, after])
    return torch.meshgrid(*axes, indexing="ij")
