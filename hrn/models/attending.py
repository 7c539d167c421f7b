"""What a method offers so that `explain` and the report can show what it attended to."""

from typing import NamedTuple

from torch import Tensor

from hrn.models.method import Method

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
