"""The recipes: from a collection to a calibrated model. The test split never enters this file."""

from collections.abc import Callable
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
from hrn.fitting.fit import Fit, Labelled, calibrated, fit
from hrn.fitting.folds import ENOUGH_HELD_OUT, held_out_folds
from hrn.fitting.head import FittedHead, HeadFitter
from hrn.fitting.loop import History, train_epochs
from hrn.images.augmentation import paper_augmentation, random_augmentation
from hrn.models.head import Head, new_head
from hrn.models.methods import method_named
from hrn.models.model import Model
from hrn.models.pseudo_labels import PseudoLabels
from hrn.taxonomy import ROOT
from hrn.training.checkpoint import Checkpoint
from hrn.training.sources import PhotoSource

_REVISIONS = 3
"""How many times leaves are inferred again, as the features improve."""
_FIRST_ADMITTED = 0.5
"""The share of inferred leaves that teach at first. The network would memorise wrong ones."""


class Trained(NamedTuple):
    model: Model
    history: History
    """Of the backbone's training if it has one, and else of the head's."""


def fit_model(
    collection: Collection,
    config: Config,
    encoder: Encoder[Backbone],
    checkpoint: Checkpoint | None = None,
) -> Trained:
    """Train on the train split; calibrate on the val split and on folds of the train split."""
    recipe = _paper if config.recipe == "paper" else _finetune if config.tunes_backbone else _frozen
    job = _Job(collection.split("train"), collection.split("val"), config, checkpoint)
    encoder, (fitted, calibration, exemplars), history = recipe(job, encoder)
    model = Model(collection.tree, config, encoder, fitted.head, calibration, exemplars)
    return Trained(model, history)


def head_fitter(photos: Collection, encoder: Encoder[Backbone], config: HeadSettings) -> HeadFitter:
    """The photos' features and labels, with the settings that fit a head to them."""
    features, labels = embed(encoder, photos.photos), torch.from_numpy(photos.nodes)
    settings = config.for_head(method_named(config.method).defaults)
    device = encoder.backbones[0].device
    return HeadFitter(photos.tree, features, labels, photos.complete, settings, device)


class _Job(NamedTuple):
    train: Collection
    val: Collection
    config: Config
    checkpoint: Checkpoint | None

    @property
    def groups(self) -> np.ndarray:
        return self.train.table["group"].to_numpy()

    def validation(self, encoder: Encoder[Backbone]) -> Labelled | None:
        """As many labelled photos of the val split as calibration can use."""
        labelled = np.flatnonzero(self.val.nodes != ROOT)
        rows = np.random.default_rng(self.config.seed).permutation(labelled)[: 4 * ENOUGH_HELD_OUT]
        if not len(val := self.val.select(np.sort(rows))):
            return None
        labels, groups = torch.from_numpy(val.nodes), val.table["group"].to_numpy()
        return Labelled(embed(encoder, val.photos), labels, groups)


_Outcome = tuple[Encoder[Backbone], Fit, History]


def _frozen(job: _Job, encoder: Encoder[Backbone]) -> _Outcome:
    photos = head_fitter(job.train, encoder, job.config)
    result = fit(photos, job.groups, job.validation(encoder), checkpoint=job.checkpoint)
    return encoder, result, result.fitted.history


def _finetune(job: _Job, encoder: Encoder[Backbone]) -> _Outcome:
    """A backbone is trained once, so it can spare only one small fold for calibration."""
    train, tree, folds = job.train, job.train.tree, []
    if tree.at_leaf(job.val.nodes).sum() < ENOUGH_HELD_OUT:
        parts = max(3, round(10 * tree.at_leaf(train.nodes).mean()))
        folds = held_out_folds(tree, train.nodes, job.groups, parts, 40, job.config.seed)[:1]
    rows = torch.from_numpy(np.setdiff1d(np.arange(len(train)), np.array(folds, int)))
    head, targets = _starting_head(job, encoder, rows)
    history = _tune(job, encoder, head, targets, rows, random_augmentation)
    photos = head_fitter(train, encoder, job.config)
    return encoder, fit(photos, job.groups, job.validation(encoder), folds=folds), history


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
    result = calibrated(FittedHead(head, targets, history), photos, [], job.validation(encoder))
    return encoder, result, history


def _starting_head(
    job: _Job, encoder: Encoder[Backbone], rows: Tensor
) -> tuple[Head, PseudoLabels]:
    """A head that already fits the pretrained features, which a random one would tear apart."""
    # Whitening magnifies faint directions, and their gradients would swamp the backbone's.
    untuned = HeadSettings().self_training_shrinkage
    config = replace(job.config, shrinkage=1, self_training_shrinkage=untuned)
    photos = head_fitter(job.train, encoder, config)
    targets = photos.pseudo_labels()
    head = photos.learn(targets.only(rows)).head
    head.method.config = job.config
    return head, targets


def _tune(
    job: _Job,
    encoder: Encoder[Backbone],
    head: Head,
    targets: PseudoLabels,
    rows: Tensor,
    augmentation: Callable[[Tensor, int], Tensor],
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
            current = head_fitter(train, replace(encoder, cached=False), config).pseudo_labels()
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
