"""Decoding a photo into the picture that a viewer shows."""

import os
from dataclasses import dataclass
from pathlib import Path
from threading import Lock
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from hrn.data.limits import LIMITS, enforce
from hrn.data.photos.digests import digest, file_digest
from hrn.data.photos.pixels import from_array, to_rgb
from hrn.errors import HrnError

Source = str | Path | Image.Image | np.ndarray

IN_MEMORY = ("<image>", "<array>")
"""The names of a PIL image without a file, and of an array."""

# Pillow knows many more formats, and starts another program for some.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "AVIF")
_DEGRADATION = 4

# Pillow's own limit would refuse a phone's 200-megapixel photos.
Image.MAX_IMAGE_PIXELS = LIMITS["pixels"]

# A caller's PIL image may still have to read its file, which only one thread can do.
_loading = Lock()


class _EmptyFileError(Exception):
    pass


@dataclass(frozen=True, eq=False)
class Photo:
    """A photo that has not been decoded yet."""

    source: Source
    banner: int = 0
    """Pixels to cut from the bottom."""
    degraded: bool = False
    """Shrink to a quarter of each side, nearest-neighbour, as the paper's experiment does."""
    alias: str | None = None
    """What a table calls the photo."""

    @property
    def name(self) -> str:
        """What messages and tables call the photo."""
        if self.alias is not None:
            return self.alias
        if isinstance(self.source, str | Path):
            return str(self.source)
        if isinstance(self.source, Image.Image):
            return str(getattr(self.source, "filename", "") or IN_MEMORY[0])
        return IN_MEMORY[1]

    def open(self, size: int | None = None) -> Image.Image:
        """The upright RGB picture; a large file is reduced, but no side to less than `size`."""
        # Degradation samples the original pixels, which a reduced decode would have averaged.
        least = size + self.banner if size and not self.degraded else None
        try:
            image, scale = self._decode(least)
            ImageOps.exif_transpose(image, in_place=True)
            image = to_rgb(image)
        except (HrnError, MemoryError):
            raise
        except Exception as error:  # Damaged files make decoders raise nearly anything.
            raise self._unreadable(error) from error
        if self.banner:
            height = max(1, image.height - round(self.banner / scale))
            image = image.crop((0, 0, image.width, height))
        if self.degraded:
            width, height = (max(1, side // _DEGRADATION) for side in image.size)
            image = image.resize((width, height), Image.Resampling.NEAREST)
        if size and (factor := min(image.size) // size) > 1:
            image = image.reduce(factor)
        return image

    def fingerprint(self) -> bytes:
        """16 bytes that change whenever the picture does, and not when its file moves."""
        if isinstance(self.source, str | Path):
            try:
                content = file_digest(self.source)
            except (OSError, ValueError) as error:
                raise self._unreadable(error) from error
        else:
            image = Photo(self.source).open()
            content = digest(f"{image.size}".encode() + image.tobytes())
        if self.banner or self.degraded:
            return digest(content + f"{self.banner} {bool(self.degraded)}".encode())
        return content

    def _decode(self, least: int | None) -> tuple[Image.Image, float]:
        """Pixels that are ours to change, and how many original ones each stands for in a row."""
        if isinstance(self.source, Image.Image):
            with _loading:
                return self.source.copy(), 1
        if not isinstance(self.source, str | Path):
            return from_array(np.asarray(self.source)), 1
        with Path(self.source).open("rb") as file:
            image = _identify(file)
            enforce("pixels", image.width * image.height, self.name)
            longest = max(image.size)
            if least and image.format in ("JPEG", "MPO"):
                image.draft(None, (least, least))
            image.load()
        return image, longest / max(image.size)

    def _unreadable(self, error: Exception) -> HrnError:
        if not self.name:
            return HrnError("No photo is named. Fill in its path, or remove the row.")
        if isinstance(error, FileNotFoundError):
            cause = "there is no such file. Check the path"
        elif isinstance(error, Image.DecompressionBombError):
            cause = f"it has more than {LIMITS['pixels']:,} pixels. Make it smaller"
        elif isinstance(error, UnidentifiedImageError):
            cause = "it is not a photo in a format that hrn reads. Save it as JPEG or PNG"
        elif isinstance(error, _EmptyFileError):
            cause = "the file is empty. Copy it again, or leave it out"
        elif isinstance(error, OSError) and error.strerror:
            cause = error.strerror.lower()
        elif isinstance(self.source, str | Path):
            cause = f"it is damaged ({str(error).strip()}). Copy it again, or leave it out"
        else:
            cause = str(error)
        return HrnError(f"Cannot read {self.name}: {cause}.")


def _identify(file: BinaryIO) -> Image.Image:
    """Read a photo's header. Its content decides the format, not its name."""
    try:
        return Image.open(file, formats=_FORMATS)
    except UnidentifiedImageError:
        if not file.seek(0, os.SEEK_END):
            raise _EmptyFileError from None
        import pillow_heif

        pillow_heif.register_heif_opener()
        return Image.open(file, formats=["HEIF"])
