"""The encoder: from photos to features, in order, in bounded memory, and each only once.

It needs no tree, no head and no torch. A runtime enters as an `Extractor`.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import batched, chain, product
from typing import NamedTuple, Protocol

import numpy as np
from PIL import Image

from hrn.encoders import second_look
from hrn.encoders.store import FeatureStore
from hrn.errors import HrnError
from hrn.images import preprocessing
from hrn.images.digests import digest
from hrn.images.loading import mapped_ahead
from hrn.images.photo import Box, Photo
from hrn.images.preprocessing import TRANSFORMS, Averaging, View, transformed

_SHARED_SIDE = 336
"""For a second look, a large photo is decoded once, with at least this side, for all its views."""
_MOST_ENLARGEMENT = 1.25
"""A crop that would be enlarged more than this is decoded again, in more detail."""


class Extraction(NamedTuple):
    features: np.ndarray
    """[B, F] float32."""
    attention: np.ndarray | None
    """[B, H, W] the class token's attention to the patches, if the network has one."""


class Schedule(NamedTuple):
    batch_size: int
    workers: int
    """Each takes a batch of its own from files to features."""


class Extractor(Protocol):
    """A backbone in some runtime."""

    @property
    def view(self) -> View: ...

    @property
    def width(self) -> int: ...

    @property
    def key(self) -> bytes:
        """Changes with the weights, the normalisation and the precision."""

    def resized(self, size: int) -> "Extractor":
        """The same network for pictures of another size. Only the second look asks for it."""

    def extract(self, pictures: Sequence[np.ndarray]) -> Extraction:
        """From [S, S, 3] uint8 pictures. Several threads call this at once."""

    def scheduled(self) -> AbstractContextManager[Schedule]:
        """How work is best divided, with the runtime's threads set up for that."""


@dataclass(frozen=True)
class Views:
    """What the backbones are shown of a photo."""

    letterbox: bool = False
    averaging: Averaging = "none"
    second_look: bool = False
    """Whether a glance finds the subject first, and the backbones see a crop of it."""
    glance: int = 112
    """The side of the picture in that glance."""


class Encoded(NamedTuple):
    features: np.ndarray
    """[F] float32."""
    subject: Photo
    """The photo, with the box that the second look cropped it to, if any."""


@dataclass(frozen=True, eq=False)
class Encoder[E: Extractor]:
    """Its features are those of its backbones, side by side. The first one finds the subject."""

    backbones: Sequence[E]
    views: Views = Views()
    scales: Sequence[float] = ()
    """A factor on each backbone's features, so that they weigh alike. By default 1."""
    cached: bool = True
    """False for weights that are still changing, whose features nobody will ask for again."""

    def __str__(self) -> str:
        sizes = " and ".join(str(backbone.view.size) for backbone in self.backbones)
        return f"{sizes} px, {self.views}"

    @property
    def width(self) -> int:
        return sum(backbone.width for backbone in self.backbones)

    @property
    def is_plain(self) -> bool:
        """Whether a photo's features are one backbone's output for one picture."""
        views = self.views
        return len(self.backbones) == 1 and views.averaging == "none" and not views.second_look

    @property
    def finder(self) -> Extractor | None:
        """The network that glances at a photo for its subject, if there is a second look."""
        return self.backbones[0].resized(self.views.glance) if self.views.second_look else None

    def cheapest(self) -> "Encoder":
        """One plain look by the first backbone, at the size of the glance if there is one."""
        finder = self.finder
        return _FirstGlance([finder], self.views) if finder else Encoder(self.backbones[:1])

    def view_of(self, backbone: Extractor) -> View:
        return replace(backbone.view, letterbox=self.views.letterbox)

    def stream(self, photos: Iterable[Photo]) -> Iterator[Encoded | HrnError]:
        """Each photo's features, or the reason that it cannot be read."""
        store = FeatureStore() if self.cached else None
        finder = self.finder
        networks: list[Extractor] = [*self.backbones, *filter(None, [finder])]
        keys = {id(one): one.key if store else b"%d" % at for at, one in enumerate(networks)}

        def work(batch: Sequence[Photo]) -> Sequence[Encoded | HrnError]:
            try:
                return self._encode(_Looks(batch, store, keys, finder))
            except HrnError as error:
                return [error] if len(batch) == 1 else [work([photo])[0] for photo in batch]

        with self.backbones[0].scheduled() as (size, workers):
            batches = batched(photos, size)
            yield from chain.from_iterable(mapped_ahead(work, batches, 2 * workers, workers))

    def encode(self, photo: Photo) -> Encoded:
        """One photo's features. Raises if it cannot be read."""
        (result,) = self.stream([photo])
        if isinstance(result, HrnError):
            raise result
        return result

    def subjects(self, photos: Sequence[Photo]) -> list[Photo]:
        """The photos as the second look crops them. An unreadable one stays as it is."""
        if not self.views.second_look:
            return list(photos)
        pairs = zip(photos, self.stream(photos), strict=True)
        return [found.subject if isinstance(found, Encoded) else photo for photo, found in pairs]

    def _encode(self, looks: "_Looks") -> list[Encoded]:
        rows = range(len(looks.photos))
        if looks.finder:
            _find_subjects(looks, looks.finder)
        parts = [
            looks.at(rows, backbone, self.view_of(backbone), self.views.averaging)[0] * scale
            for backbone, scale in zip(
                self.backbones, self.scales or [1] * len(self.backbones), strict=True
            )
        ]
        return list(map(Encoded, np.concatenate(parts, axis=1), map(looks.subject, rows)))


class _FirstGlance(Encoder):
    """The features that fall out of an encoder's search for the subject, which can reuse them."""

    def _encode(self, looks: "_Looks") -> list[Encoded]:
        (finder,) = self.backbones
        features, _ = looks.at(range(len(looks.photos)), finder, finder.view, "none")
        return list(map(Encoded, features, looks.photos))


def _find_subjects(looks: "_Looks", finder: Extractor) -> None:
    """Crop each photo to its subject, unless that fills it already.

    A subject fills its crop in the end. Where the box only keeps shrinking, there is none.
    """
    rows = np.arange(len(looks.photos))
    whole, found = looks.at(rows.tolist(), finder, finder.view, "none")
    last, shares, looked_again = whole.copy(), found[:, 4], np.zeros(len(rows), bool)
    for glance in range(1, second_look.MOST_GLANCES + 1):
        areas = found[:, 2] * found[:, 3]
        for row, box, area in zip(rows, found[:, :4], areas, strict=True):
            if area < second_look.WORTH_CROPPING:
                looks.crops[row] = second_look.within(looks.crops[row], box) if area else None
        rows = rows[(areas > 0) & (areas < second_look.WORTH_ANOTHER_GLANCE)]
        if not len(rows) or glance == second_look.MOST_GLANCES:
            break
        last[rows], found = looks.at(rows.tolist(), finder, finder.view, "none")
        looked_again[rows] = True
    for row in (*rows, *np.flatnonzero(looked_again & second_look.is_part(whole, last, shares))):
        looks.crops[row] = None


class _Looks:
    """One batch's passes through the backbones. Each is kept as features, then what it found."""

    def __init__(
        self,
        photos: Sequence[Photo],
        store: FeatureStore | None,
        keys: dict[int, bytes],
        finder: Extractor | None,
    ) -> None:
        self.photos = photos
        self.crops: list[Box | None] = [None] * len(photos)
        self.finder, self._store, self._keys = finder, store, keys
        self._contents = [photo.fingerprint() for photo in photos]
        self._decoded: dict[tuple, Image.Image] = {}

    def subject(self, row: int) -> Photo:
        photo, crop = self.photos[row], self.crops[row]
        return replace(photo, box=second_look.within(photo.box, np.array(crop))) if crop else photo

    def at(
        self, rows: Sequence[int], backbone: Extractor, view: View, averaging: Averaging
    ) -> tuple[np.ndarray, np.ndarray]:
        """The mean features [B, F] over the views, and what the first found [B, 5]."""
        asked = list(product(rows, TRANSFORMS[averaging]))
        role = "glance" if backbone is self.finder else "crop" if self.finder else "whole"
        steps = f"{preprocessing.VERSION} {view} {role}".encode()
        network = steps + self._keys[id(backbone)]
        keys = [
            digest(network + f"{how} {self.crops[row]}".encode() + self._contents[row])
            for row, how in asked
        ]
        known = self._store.get(keys) if self._store else {}
        if missing := {k: pair for k, pair in zip(keys, asked, strict=True) if k not in known}:
            fresh = dict(zip(missing, self._extract(backbone, view, missing.values()), strict=True))
            known |= fresh
            if self._store:
                self._store.put(fresh)
        vectors = np.stack([known[key] for key in keys])
        vectors = vectors.reshape(len(rows), len(TRANSFORMS[averaging]), -1)
        return vectors[:, :, :-5].mean(axis=1), vectors[:, 0, -5:]

    def _extract(
        self, backbone: Extractor, view: View, wanted: Collection[tuple[int, tuple[int, bool]]]
    ) -> np.ndarray:
        """[K, F + 5] for pairs of a row and a transform: the features, the subject's box, and its
        share of the attention."""
        pictures = {row: self._picture(row, view.resize) for row, _ in wanted}
        squares = {row: view.of(picture) for row, picture in pictures.items()}
        features, attention = backbone.extract([transformed(squares[r], *how) for r, how in wanted])
        boxes, shares = [second_look.WHOLE] * len(wanted), [1.0] * len(wanted)
        if attention is not None and backbone is self.finder:
            sizes = [pictures[row].size for row, _ in wanted]
            boxes = list(map(second_look.subject_box, attention, sizes))
            shares = list(map(second_look.share_inside, attention, boxes))
        return np.column_stack([features, boxes, shares]).astype(np.float32)

    def _picture(self, row: int, side: int) -> Image.Image:
        """A photo as it is cropped now, with enough detail for a view of `side` pixels."""
        if not self.finder:
            return self._open(row, None, side)
        whole = self._open(row, None, max(side, _SHARED_SIDE))
        if (crop := self.crops[row]) is None:
            return whole
        part = Photo(whole, box=crop).open()
        return part if min(part.size) * _MOST_ENLARGEMENT >= side else self._open(row, crop, side)

    def _open(self, row: int, crop: Box | None, side: int) -> Image.Image:
        if (key := (row, crop, side)) not in self._decoded:
            self._decoded[key] = (self.subject(row) if crop else self.photos[row]).open(side)
        return self._decoded[key]
