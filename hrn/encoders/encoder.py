"""The encoder: from photos to features, in order, in bounded memory, and each only once.

It needs no tree, no head and no torch. A runtime enters as an `Extractor`.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import batched, chain, product
from typing import NamedTuple, Protocol

import numpy as np

from hrn.config import Averaging
from hrn.encoders import second_look
from hrn.encoders.store import FeatureStore
from hrn.errors import HrnError
from hrn.images import preprocessing
from hrn.images.digests import digest
from hrn.images.loading import mapped_ahead
from hrn.images.photo import Photo
from hrn.images.preprocessing import TRANSFORMS, View, transformed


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

    @property
    def width(self) -> int:
        return sum(backbone.width for backbone in self.backbones)

    @property
    def is_plain(self) -> bool:
        """Whether a photo's features are one backbone's output for one picture."""
        return len(self.backbones) == 1 and replace(self.views, letterbox=False) == Views()

    def view_of(self, backbone: Extractor) -> View:
        return replace(backbone.view, letterbox=self.views.letterbox)

    def stream(self, photos: Iterable[Photo]) -> Iterator[Encoded | HrnError]:
        """Each photo's features, or the reason that it cannot be read."""
        store = FeatureStore() if self.cached else None
        keys = {id(backbone): backbone.key if store else b"" for backbone in self.backbones}

        def work(batch: Sequence[Photo]) -> Sequence[Encoded | HrnError]:
            try:
                return self._encode(batch, _Looks(store, keys))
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

    def _encode(self, photos: Sequence[Photo], looks: "_Looks") -> list[Encoded]:
        subjects = self._cropped(photos, looks) if self.views.second_look else photos
        parts = [
            looks.at(subjects, backbone, self.view_of(backbone), self.views.averaging)[0] * scale
            for backbone, scale in zip(
                self.backbones, self.scales or [1] * len(self.backbones), strict=True
            )
        ]
        return list(map(Encoded, np.concatenate(parts, axis=1), subjects))

    def _cropped(self, photos: Sequence[Photo], looks: "_Looks") -> list[Photo]:
        """Each photo cropped to its subject, unless that fills it already."""
        finder, subjects, rows = self.backbones[0], list(photos), list(range(len(photos)))
        for most_area in second_look.WORTH_CROPPING:
            _, boxes = looks.at([subjects[row] for row in rows], finder, finder.view, "none")
            small = {
                row: box
                for row, box in zip(rows, boxes, strict=True)
                if box[2] * box[3] < most_area
            }
            for row, box in small.items():
                subjects[row] = replace(
                    subjects[row], box=second_look.within(subjects[row].box, box)
                )
            if not (rows := list(small)):
                break
        return subjects


class _Looks:
    """One batch's passes through the backbones. Each is kept as the features, then the box."""

    def __init__(self, store: FeatureStore | None, keys: dict[int, bytes]) -> None:
        self._store, self._keys = store, keys
        self._known: dict[bytes, np.ndarray] = {}

    def at(
        self, photos: Sequence[Photo], backbone: Extractor, view: View, averaging: Averaging
    ) -> tuple[np.ndarray, np.ndarray]:
        """The mean features [B, F] over the views, and the subject's box [B, 4] in the first."""
        transforms, weights = (
            TRANSFORMS[averaging],
            self._keys[id(backbone)] or b"%d" % id(backbone),
        )
        contents = [(photo, photo.fingerprint()) for photo in photos]
        asked = [
            (
                digest(f"{preprocessing.VERSION} {view} {how}".encode() + weights + content),
                photo,
                how,
            )
            for (photo, content), how in product(contents, transforms)
        ]
        if self._store and (unknown := [key for key, *_ in asked if key not in self._known]):
            self._known |= self._store.get(unknown)
        if missing := {key: rest for key, *rest in asked if key not in self._known}:
            fresh = dict(zip(missing, _extract(backbone, view, missing.values()), strict=True))
            self._known |= fresh
            if self._store:
                self._store.put(fresh)
        vectors = np.stack([self._known[key] for key, *_ in asked])
        vectors = vectors.reshape(len(photos), len(transforms), -1)
        return vectors[:, :, :-4].mean(axis=1), vectors[:, 0, -4:]


def _extract(backbone: Extractor, view: View, wanted: Iterable[Sequence]) -> np.ndarray:
    """[K, F + 4] the features and the subject's box, for pairs of a photo and a transform."""
    decoded: dict[Photo, tuple[np.ndarray, tuple[int, int]]] = {}
    pictures, sizes = [], []
    for photo, how in wanted:
        if photo not in decoded:
            picture = photo.open(view.resize)
            decoded[photo] = view.of(picture), picture.size
        pictures.append(transformed(decoded[photo][0], *how))
        sizes.append(decoded[photo][1])
    features, attention = backbone.extract(pictures)
    boxes = [second_look.WHOLE] * len(sizes)
    if attention is not None:
        boxes = list(map(second_look.subject_box, attention, sizes))
    return np.concatenate([features, boxes], axis=1)
