"""Training a whole network on photos: the finetune and paper recipes."""

from dataclasses import replace

import torch
from torch import Tensor

from hrn.config import Config
from hrn.data.collection import Collection
from hrn.fitting.head import HeadFitter
from hrn.fitting.loop import History, train_epochs
from hrn.inference.embedding import embed
from hrn.models.head import Head
from hrn.models.network import Network
from hrn.models.pseudo_labels import PseudoLabels
from hrn.training.checkpoint import Checkpoint
from hrn.training.sources import PhotoSource

_REVISIONS = 3
"""How many times leaves are inferred again, as the features improve."""
_FIRST_ADMITTED = 0.5
"""The share of inferred leaves that teach at first. The network would memorise wrong ones."""


def tune(
    network: Network, train: Collection, rows: Tensor, checkpoint: Checkpoint | None
) -> History:
    """Train `network` in place, with gradients only from the photos at `rows`."""
    config, photos, everything = network.config, train.photos, torch.arange(len(train))
    targets = PseudoLabels.as_given(torch.from_numpy(train.nodes))
    if not config.spatial:
        network.head, targets = _starting_head(network, train, rows)
    coarse = not train.tree.at_leaf(train.nodes).all()
    revising = config.self_training and coarse
    teaching = targets.teaching_rows(train.tree, network.head.method.leaves_only and not revising)
    teaching = teaching[torch.isin(teaching, rows)]
    schedule = _admitted_shares(config, len(teaching)) if revising else {}

    def revise(epoch: int, current: PseudoLabels) -> PseudoLabels:
        if epoch not in schedule:
            return current
        if epoch:
            features = embed(network, photos, cached=False)
            current = HeadFitter.of(train, features, config, network.device).targets(everything)
        return current.most_confident(schedule[epoch])

    torch.backends.cudnn.benchmark = True
    source = PhotoSource(photos, network.backbone.view, config.spatial, network.device)
    return train_epochs(
        network, source, teaching, targets, config, revise=revise, checkpoint=checkpoint
    )


def _starting_head(network: Network, train: Collection, rows: Tensor) -> tuple[Head, PseudoLabels]:
    """A head that already fits the pretrained features, which a random one would tear apart."""
    features = embed(network, train.photos, cached=True)
    config = replace(
        network.config.for_head(network.head.method.defaults),
        # Whitening magnifies faint directions, and their gradients would swamp the backbone's.
        shrinkage=1,
        self_training_shrinkage=Config.self_training_shrinkage,  # the features are not tuned yet
    )
    fitter = HeadFitter.of(train, features, config, network.device)
    targets = fitter.targets(torch.arange(len(train)))
    head = fitter.learn(targets.only(rows)).head
    head.method.config = network.config
    return head, targets


def _admitted_shares(config: Config, photos: int) -> dict[int, float]:
    """The epochs before which targets change, and the share of inferred leaves admitted then."""
    epochs = config.epochs_for(photos)
    shares = torch.linspace(_FIRST_ADMITTED, 1, _REVISIONS + 1).tolist()
    return {epochs * turn // (_REVISIONS + 1): share for turn, share in enumerate(shares)}
