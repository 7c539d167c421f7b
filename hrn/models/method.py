"""What a method is, and the one dict that holds them all."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from hrn.config import HeadSettings
from hrn.encoders.backbone import Backbone
from hrn.models.prototypes import FeaturesOf
from hrn.models.pseudo_labels import PseudoLabels
from hrn.models.tree_index import TreeIndex
from hrn.taxonomy import Taxonomy


class Method(nn.Module):
    """A head that turns a photo's features into scores over the nodes.

    A subclass gives `forward`, `loss` and `scores`. These run inside a captured step, so they
    keep shapes fixed and never branch on a tensor's value. Labels are [B] int64 nodes at any
    level, or `ROOT` for none.
    """

    defaults: ClassVar[dict[str, Any]] = {}
    """Settings that suit this method better than the frozen recipe's, for fitting its head."""
    self_trains: ClassVar[bool] = True
    """Whether self-training is on unless the user says otherwise."""
    options: ClassVar[tuple[str, ...]] = ()
    """The fields of `MethodOptions` that it reads. Giving another is an error."""
    leaves_only: ClassVar[bool] = False
    """Whether a coarse label teaches it nothing, so that such photos can be left out."""

    def __init__(self, tree: Taxonomy, width: int, config: HeadSettings) -> None:
        """`width` is that of the features, or under `config.spatial` of the backbone's map."""
        super().__init__()
        self.index = TreeIndex(tree)
        self.config = config
        self.width = width
        """The width of the features that `forward` takes."""

    def forward(self, features: Tensor) -> Tensor:
        """[B, K] outputs of the method's own making, from `features` [B, F]."""
        raise NotImplementedError

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """The batch's loss, a scalar."""
        raise NotImplementedError

    def scores(self, outputs: Tensor) -> Tensor:
        """[B, N] in 0 to 1: the raw scores that the method's paper defines."""
        raise NotImplementedError

    def evidence(self, outputs: Tensor) -> Tensor:
        """[B, N] logits of where the photo belongs, from which probabilities are made.

        An inner node stands for a leaf under it that the tree does not list. By default each
        score is an independent verdict on its node, and only whole paths are legal.
        """
        return self.index.path_sum(torch.logit(self.scores(outputs), eps=1e-6))

    def pool(self, backbone: Backbone, feature_map: Tensor) -> Tensor:
        """[B, F] features from the backbone's map. Only the paper recipe asks a method for it."""
        return backbone.as_image(feature_map).mean(dim=(2, 3))

    def output_layer(self, inputs: int, outputs: int) -> nn.Linear:
        """A last layer. It starts at 0, as a short fit would not outgrow random weights."""
        layer = nn.Linear(inputs, outputs)
        if not self.config.spatial:
            nn.init.zeros_(layer.weight)
            nn.init.zeros_(layer.bias)
        return layer

    def prepare(self, features_of: FeaturesOf, targets: PseudoLabels) -> None:
        """Look at the training photos once, before the first step on fixed features.

        `features_of` takes positions in `targets`, where a held-out photo's label is `ROOT`.
        """

    def anchor_rows(self) -> Tensor:
        """[R] int64 positions of training photos that join the end of every batch."""
        return torch.zeros(0, dtype=torch.int64)


METHODS: dict[str, type[Method]] = {}


def method[M: type[Method]](name: str) -> Callable[[M], M]:
    """A class decorator that makes a `Method` available as `--method name`."""

    def register(head: M) -> M:
        METHODS[name] = head
        return head

    return register


NO_PHOTO = -1


class References(NamedTuple):
    """The R things that a method attends to."""

    vectors: Tensor
    """[R, F], among the features that the method takes."""
    leaves: Tensor
    """[R] int64 nodes."""
    photos: Tensor
    """[R] int64 positions among the training photos, or `NO_PHOTO` for a learned vector."""


class Attending(Method):
    """A method that scores a photo by its attention to training photos and learned vectors."""

    def references(self) -> References:
        raise NotImplementedError

    def attention(self, features: Tensor) -> Tensor:
        """[B, R] weights. A row sums to 1 over the photos, and again over the learned vectors."""
        raise NotImplementedError
