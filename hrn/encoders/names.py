"""Photos and the names of nodes as vectors in one space, where an encoder has a text tower."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from hrn.encoders import clip
from hrn.encoders.encoder import Encoder
from hrn.taxonomy import Taxonomy, is_stand_in

_ROWS_AT_ONCE = 16_384
_DECOYS = ["thing", "object", "photo", "class 1", "species 23", "type b", "sample 456", "n0789"]


class TextTower(NamedTuple):
    """The other half of one of an encoder's backbones."""

    name: str
    columns: slice
    """Where that backbone's features lie among the encoder's."""

    @classmethod
    def of(cls, encoder: Encoder, backbone: str) -> Self | None:
        """`backbone` is the setting that names the encoder's backbones."""
        start = 0
        for name, one in zip(backbone.split("+"), encoder.backbones, strict=False):
            if clip.is_clip(name):
                return cls(name, slice(start, start + one.width))
            start += one.width
        return None

    def projection(self, width: int) -> Tensor:
        """[width, D] from all the encoder's features to the texts' space."""
        own = clip.projection(self.name, self.columns.stop - self.columns.start)
        return F.pad(own, (0, 0, self.columns.start, width - self.columns.stop))

    def photos(self, features: Tensor) -> Tensor:
        """[P, D] float16 unit vectors, from the encoder's `features` [P, F]."""
        matrix = self.projection(features.shape[1])[self.columns]
        parts = features[:, self.columns].split(_ROWS_AT_ONCE)
        return torch.cat([F.normalize(part.float() @ matrix).half() for part in parts])

    def nodes(self, tree: Taxonomy, nodes: Sequence[int], device: torch.device) -> Tensor:
        """[n, D] unit vectors of the nodes' names."""
        return clip.embed_texts(self.name, [prompt(tree, node) for node in nodes], device)

    def decoys(self, device: torch.device) -> Tensor:
        """[K, D] unit vectors of texts that describe no photo."""
        return clip.embed_texts(self.name, _DECOYS, device)


def prompt(tree: Taxonomy, node: int) -> str:
    """The bare name, which beats captions such as `a photo of a NAME` on birds and cars."""
    return [name for name in tree.paths[node] if not is_stand_in(name)][-1].replace("_", " ")
