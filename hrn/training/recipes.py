"""The recipes: from a collection to a calibrated model. The test split never enters this file."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hrn import devices
from hrn.config import Config, HeadSettings
from hrn.data.collection import Collection
from hrn.encoders.backbone import Backbone
from hrn.encoders.embedding import embed
from hrn.encoders.encoder import Encoder
from hrn.encoders.names import TextTower
from hrn.errors import HrnError
from hrn.fitting.fit import Fit, Labelled, calibrated, fit
from hrn.fitting.folds import ENOUGH_HELD_OUT, held_out_folds
from hrn.fitting.head import FittedHead, HeadFitter
from hrn.fitting.loop import History, train_epochs
from hrn.fitting.names import NamePrior
from hrn.images.augmentation import paper_augmentation, random_augmentation
from hrn.images.blanks import blank_photos
from hrn.models.head import Head, new_head
from hrn.models.methods import method_named
from hrn.models.model import Model
from hrn.models.pseudo_labels import PseudoLabels
from hrn.progress import log
from hrn.taxonomy import ROOT
from hrn.training.checkpoint import Checkpoint
from hrn.training.selection import (
    FEWEST_TO_COMPARE,
    Comparison,
    balanced,
    compare_on_held_out,
    select,
)
from hrn.training.sources import PhotoSource

_SHRINKAGES = ("shrinkage", "self_training_shrinkage")
_REVISIONS = 3
"""How many times leaves are inferred again, as the features improve."""
_FIRST_ADMITTED = 0.5
"""The share of inferred leaves that teach at first. The network would memorise wrong ones."""


class Trained(NamedTuple):
    model: Model
    history: History
    """Of the backbone's training if it has one, and else of the head's."""
    comparisons: Sequence[Comparison] = ()
    """The options that `auto` compared."""


def fit_model(
    collection: Collection,
    config: Config,
    encoder: Encoder[Backbone],
    checkpoint: Checkpoint | None = None,
) -> Trained:
    """Train on the train split; calibrate on the val split and on folds of the train split.

    `encoder` is `pretrained_encoder`'s. The model's settings say what `auto` chose.
    """
    train = collection.split("train")
    if not train.tree.at_leaf(train.nodes).any():
        log.warning("No photo has a leaf label, so names alone teach, and the accuracy is unknown.")
    config, encoder, comparisons = select(train, config, encoder)
    recipe = _paper if config.recipe == "paper" else _finetune if config.tunes_backbone else _frozen
    outcome = recipe(_Job(train, collection.split("val"), config, checkpoint), encoder)
    fitted, calibration, exemplars = outcome.fit
    model = Model(train.tree, outcome.config, outcome.encoder, fitted.head, calibration, exemplars)
    return Trained(model, outcome.history, [*comparisons, *outcome.comparisons])


def head_fitter(
    photos: Collection, encoder: Encoder[Backbone], config: Config, names: NamePrior | None = None
) -> HeadFitter:
    """The photos' features and labels, with the settings that fit a head to them.

    `names` stands in for the prior that an encoder gave before it was fine-tuned.
    """
    tree, labels, device = photos.tree, torch.from_numpy(photos.nodes), encoder.backbones[0].device
    features = embed(encoder, photos.photos)
    infers = config.self_training and not tree.at_leaf(photos.nodes).all()
    if infers and names is None and (tower := TextTower.of(encoder, config.backbone)):
        texts = tower.nodes(tree, tree.leaves.tolist(), device)
        names = NamePrior.fit(tree, tower.photos(features), texts, labels, tower.decoys(device))
    if tree.at_leaf(photos.nodes).sum() < 2 and not (names and names.inverse_temperature):
        raise HrnError(
            "Fewer than two training photos have a leaf label, and the leaves' names do not "
            "describe these photos. Use common names in English, or label some with `hrn label`."
        )
    settings = config.for_head(method_named(config.method).defaults)
    observations, blanks = photos.table["observation"].to_numpy(), embed(encoder, blank_photos())
    blanks = blanks[:, : encoder.backbones[0].width]
    return HeadFitter(
        tree, features, labels, photos.complete, settings, device, names, observations, blanks
    )


class _Job(NamedTuple):
    train: Collection
    val: Collection
    config: Config
    checkpoint: Checkpoint | None

    @property
    def groups(self) -> np.ndarray:
        return self.train.table["group"].to_numpy()

    def without_tuning(self) -> "_Job":
        """The same job under the frozen recipe's settings."""
        head = self.config.for_head(method_named(self.config.method).defaults)
        usual = {name: getattr(HeadSettings(), name) for name in ("recipe", *_SHRINKAGES)}
        return self._replace(config=replace(head, **usual, drop_path=0.0), checkpoint=None)

    def validation(self, encoder: Encoder[Backbone]) -> Labelled | None:
        """As many labelled photos of the val split as calibration can use."""
        labelled = np.flatnonzero(self.val.nodes != ROOT)
        rows = np.random.default_rng(self.config.seed).permutation(labelled)[: 4 * ENOUGH_HELD_OUT]
        if not len(val := self.val.select(np.sort(rows))):
            return None
        labels, observations = torch.from_numpy(val.nodes), val.table["observation"].to_numpy()
        return Labelled(embed(encoder, val.photos), labels, observations)


class _Outcome(NamedTuple):
    config: Config
    encoder: Encoder[Backbone]
    fit: Fit
    history: History
    comparisons: Sequence[Comparison] = ()


def _frozen(job: _Job, encoder: Encoder[Backbone]) -> _Outcome:
    photos = head_fitter(job.train, encoder, job.config)
    result = fit(photos, job.groups, job.validation(encoder), checkpoint=job.checkpoint)
    return _Outcome(job.config, encoder, result, result.fitted.history)


def _finetune(job: _Job, frozen: Encoder[Backbone]) -> _Outcome:
    """Train the first backbone. That is done once, so only one small fold can be spared.

    Under `--recipe auto`, the frozen encoder is kept unless the tuned one beats it on the photos
    that neither has learned.
    """
    train, tree, folds, compares = job.train, job.train.tree, [], job.config.recipe == "auto"
    if tree.at_leaf(job.val.nodes).sum() < ENOUGH_HELD_OUT:
        parts = max(3, round(10 * tree.at_leaf(train.nodes).mean()))
        folds = held_out_folds(tree, train.nodes, job.groups, parts, 40, job.config.seed)[:1]
    rows = torch.from_numpy(np.setdiff1d(np.arange(len(train)), np.array(folds, int)))
    judged = tree.at_leaf(np.concatenate([np.delete(train.nodes, rows), job.val.nodes])).sum()
    if compares and judged < FEWEST_TO_COMPARE:
        return _frozen(job.without_tuning(), frozen)

    first, *others = frozen.backbones
    alone = Encoder([deepcopy(first) if compares else first], frozen.views)
    head, targets, names = _starting_head(job, frozen, rows)
    history = _tune(job, alone, head, targets, rows, random_augmentation, names)
    tuned = balanced(replace(frozen, backbones=[*alone.backbones, *others]), train.photos)
    after, comparisons = head_fitter(train, tuned, job.config, names), []
    if compares:
        untuned = job.without_tuning()
        options = {
            "frozen": (head_fitter(train, frozen, untuned.config), job.validation(frozen)),
            "fine-tuned": (after, job.validation(tuned)),
        }
        if (comparisons := compare_on_held_out("recipe", options, rows))[0].chosen:
            return _frozen(untuned, frozen)._replace(comparisons=comparisons)
    config = replace(job.config, recipe="finetune") if compares else job.config
    result = fit(after, job.groups, job.validation(tuned), folds=folds)
    return _Outcome(config, tuned, result, history, comparisons)


def _paper(job: _Job, encoder: Encoder[Backbone]) -> _Outcome:
    """Everything trains from the given labels, and no photo is held out."""
    with devices.seeded(job.config.seed):
        encoder, head = new_head(job.train.tree, encoder, job.config)
    targets, rows = (
        PseudoLabels.as_given(torch.from_numpy(job.train.nodes)),
        torch.arange(len(job.train)),
    )
    history = _tune(job, encoder, head.eval(), targets, rows, paper_augmentation)
    photos = head_fitter(job.train, encoder, job.config)
    fitted = FittedHead(head, targets, history)
    result = calibrated(fitted, photos, job.groups, [], job.validation(encoder))
    return _Outcome(job.config, encoder, result, history)


def _starting_head(
    job: _Job, encoder: Encoder[Backbone], rows: Tensor
) -> tuple[Head, PseudoLabels, NamePrior | None]:
    """A head that already fits the first backbone's features, which a random one would tear apart.

    The pseudo-labels that it learns, and their prior, come from the whole encoder.
    """
    # Whitening magnifies faint directions, and their gradients would swamp the backbone's.
    untuned = HeadSettings().self_training_shrinkage
    config = replace(job.config, shrinkage=1, self_training_shrinkage=untuned)
    photos = head_fitter(job.train, encoder, config)
    targets = photos.pseudo_labels()
    own = replace(photos, features=photos.features[:, : encoder.backbones[0].width])
    head = own.learn(targets.only(rows)).head
    head.method.config = job.config
    return head, targets, photos.names


def _tune(
    job: _Job,
    encoder: Encoder[Backbone],
    head: Head,
    targets: PseudoLabels,
    rows: Tensor,
    augmentation: Callable[[Tensor, int], Tensor],
    names: NamePrior | None = None,
) -> History:
    """Train the backbone and `head` in place, with gradients only from the photos at `rows`."""
    train, config, (backbone,) = job.train, job.config, encoder.backbones
    revising = config.self_training and not train.tree.at_leaf(train.nodes).all()
    teaching = targets.teaching_rows(train.tree, head.method.leaves_only and not revising)
    teaching = teaching[torch.isin(teaching, rows)]
    schedule = _admitted_shares(config, len(teaching)) if revising else {}

    def revise(epoch: int, current: PseudoLabels) -> PseudoLabels:
        if epoch not in schedule:
            return current
        if epoch:
            changing = replace(encoder, cached=False)
            current = head_fitter(train, changing, config, names).pseudo_labels()
        return current.most_confident(schedule[epoch])

    photos = encoder.subjects(train.photos)
    source = PhotoSource(photos, encoder.view_of(backbone), augmentation, backbone.device)
    with devices.autotuned():
        return train_epochs(
            head,
            source,
            teaching,
            targets,
            config,
            backbone=backbone,
            revise=revise,
            checkpoint=job.checkpoint,
        )


def _admitted_shares(config: Config, photos: int) -> dict[int, float]:
    """The epochs before which targets change, and the share of inferred leaves admitted then."""
    epochs = config.epochs_for(photos)
    shares = torch.linspace(_FIRST_ADMITTED, 1, _REVISIONS + 1).tolist()
    return {epochs * turn // (_REVISIONS + 1): share for turn, share in enumerate(shares)}
