"""Decoding a photo into the picture that a viewer shows."""

import os
from dataclasses import dataclass
from functools import lru_cache
from io import BytesIO
from pathlib import Path
from threading import Lock
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from hrn.errors import HrnError
from hrn.images.digests import digest, file_digest
from hrn.limits import LIMITS, enforce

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
        import pi_heif

        pi_heif.register_heif_opener()
        return Image.open(file, formats=["HEIF"])


def to_rgb(image: Image.Image) -> Image.Image:
    """Scale deep pixels, apply the colour profile and lay transparency on white."""
    if image.mode.startswith(("I", "F")):
        image = from_array(np.asarray(image))
    profile = image.info.get("icc_profile")
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    if profile and (transform := _to_srgb(profile, image.mode)):
        return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


def from_array(array: np.ndarray) -> Image.Image:
    """The picture in a [H, W] or [H, W, channels] array of 0-1 floats, 8-bit or 16-bit values."""
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    if not array.size or not (array.ndim == 2 or array.shape[2:] in [(3,), (4,)]):
        raise ValueError(f"its shape is {array.shape}, not height x width x 1, 3 or 4 channels")
    if array.dtype != np.uint8:
        array = np.rint(array * np.float32(255 / _white(array))).astype(np.uint8)
    return Image.fromarray(array)


def _white(array: np.ndarray) -> int:
    """The value that stands for full brightness."""
    if array.dtype.kind == "u" and array.itemsize == 2:
        return 65535
    low, high = array.min(), array.max()
    if not 0 <= low <= high <= 65535:
        raise ValueError(f"its values run from {low} to {high}, not within 0-1, 0-255 or 0-65535")
    if array.dtype.kind in "bf" and high <= 1:
        return 1
    return 255 if high <= 255 else 65535


@lru_cache(maxsize=32)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    if mode not in ("RGB", "CMYK"):
        return None
    try:
        source = ImageCms.getOpenProfile(BytesIO(profile))
        if "sRGB" in ImageCms.getProfileDescription(source):
            return None
        # Threads share the transform, so it must not remember its last pixel.
        return ImageCms.buildTransform(
            source, ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE
        )
    except ImageCms.PyCMSError:
        return None  # Viewers, too, ignore a profile that is broken or made for another mode.
