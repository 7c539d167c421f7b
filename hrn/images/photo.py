"""Decoding a photo, or a box in one, into the picture that a viewer shows."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import lru_cache
from io import BytesIO
from math import ceil
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from hrn.errors import HrnError
from hrn.images.digests import digest, file_digest
from hrn.limits import LIMITS, enforce

Source = str | Path | bytes | Image.Image | np.ndarray
Box = tuple[float, float, float, float]
"""x, y, width and height, in fractions of the upright photo, from its top left."""

IN_MEMORY = ("<image>", "<array>", "<bytes>")
"""The names of a PIL image without a file, of an array, and of a file's content."""

# Pillow knows many more formats, and starts another program for some.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "AVIF")
_DEGRADATION = 4
_GREY = 128
_APPLIED = ("exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp", "icc_profile")
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""What undoes each EXIF orientation. Those from 5 on swap width and height."""

# A caller's PIL image may still have to read its file, which only one thread can do.
_loading = Lock()
_parsing = Lock()


class Decoded(NamedTuple):
    image: Image.Image
    exif: dict[int, Any]
    """The tags that could be parsed, by number."""
    truncated: bool
    """Whether the file ends early. What is missing shows as grey."""


@dataclass(frozen=True, eq=False)
class Photo:
    """A photo, or a box in one, that has not been decoded yet."""

    source: Source
    banner: int = 0
    """Pixels to cut from the bottom."""
    degraded: bool = False
    """Shrink to a quarter of each side, nearest-neighbour, as the paper's experiment does."""
    alias: str | None = None
    """What a table calls the photo."""
    box: Box | None = None

    @property
    def name(self) -> str:
        """What messages and tables call the photo; always valid Unicode."""
        if self.alias is not None:
            return self.alias
        if isinstance(self.source, str | Path):
            return valid_unicode(str(self.source))
        if isinstance(self.source, Image.Image):
            return valid_unicode(str(getattr(self.source, "filename", "") or IN_MEMORY[0]))
        return IN_MEMORY[2 if isinstance(self.source, bytes) else 1]

    def open(self, size: int | None = None) -> Image.Image:
        """The upright RGB picture or box; a large one is reduced, but no side below `size`."""
        return self.decode(size).image

    def decode(self, size: int | None = None) -> Decoded:
        """What `open` returns, with the facts that the file gives about it."""
        # Degradation samples the original pixels, which a reduced decode would have averaged.
        least = size + self.banner if size and not self.degraded else None
        try:
            (image, exif, truncated), scale = self._load(least)
            if (turn := _UPRIGHT.get(_orientation(exif))) is not None:
                image = image.transpose(turn)
            image = to_rgb(image)
        except (HrnError, MemoryError):
            raise
        except Exception as error:  # Damaged files make decoders raise nearly anything.
            raise self._unreadable(error) from error
        # Whoever opens this picture must not turn it, or convert its colours, again.
        image.info = {key: value for key, value in image.info.items() if key not in _APPLIED}
        if self.banner:
            height = max(1, image.height - round(self.banner / scale))
            image = image.crop((0, 0, image.width, height))
        if self.box:
            image = _crop(image, self.box)
        if self.degraded:
            width, height = (max(1, side // _DEGRADATION) for side in image.size)
            image = image.resize((width, height), Image.Resampling.NEAREST)
        if size and (factor := min(image.size) // size) > 1:
            image = image.reduce(factor)
        return Decoded(image, exif, truncated)

    def fingerprint(self) -> bytes:
        """16 bytes that change whenever the picture does, and not when its file moves."""
        if isinstance(self.source, str | Path):
            try:
                content = file_digest(self.source)
            except (OSError, ValueError) as error:
                raise self._unreadable(error) from error
        elif isinstance(self.source, bytes):
            content = digest(self.source)
        else:
            image = Photo(self.source).open()
            content = digest(f"{image.size}".encode() + image.tobytes())
        if self.banner or self.degraded:
            content = digest(content + f"{self.banner} {bool(self.degraded)}".encode())
        return digest(content + box_text(self.box).encode()) if self.box else content

    def _load(self, least: int | None) -> tuple[Decoded, float]:
        """Stored pixels that are ours to change, and by what factor they were reduced."""
        if isinstance(self.source, Image.Image):
            with _loading:
                return Decoded(self.source.copy(), _read_exif(self.source), False), 1
        if not isinstance(self.source, str | Path | bytes):
            return Decoded(from_array(np.asarray(self.source)), {}, False), 1
        content = self.source if isinstance(self.source, bytes) else Path(self.source).read_bytes()
        if not content:
            raise EOFError("the file is empty")
        try:
            return self._load_file(content, least)
        except (OSError, ValueError):
            if content.startswith(b"\x89PNG"):
                return self._load_file(_without_png_metadata(content), least)
            if not content.startswith(b"\xff\xd8"):
                raise
        # Given an end marker, libjpeg fills what is missing with grey, as viewers do.
        decoded, scale = self._load_file(content + b"\xff\xd9", least)
        lower_half = np.asarray(decoded.image.convert("L"))[decoded.image.height // 2 :]
        if (lower_half == _GREY).mean() > 0.9:
            raise ValueError("truncated: about half of the picture or more is missing")
        return decoded._replace(truncated=True), scale

    def _load_file(self, content: bytes, least: int | None) -> tuple[Decoded, float]:
        """The content decides the format, not the file's name."""
        try:
            with _our_pixel_limit():
                image = Image.open(BytesIO(content), formats=_FORMATS)
        except UnidentifiedImageError:
            import pillow_heif

            if not pillow_heif.is_supported(content):
                raise
            heif = pillow_heif.open_heif(content)
            enforce("pixels", heif.size[0] * heif.size[1], self.name)
            upright = heif.to_pillow()  # libheif has turned it
            return Decoded(upright, _read_exif(upright) | {ExifTags.Base.Orientation: 1}, False), 1
        enforce("pixels", pixels := image.width * image.height, self.name)
        longest = max(image.size)
        if least and image.format in ("JPEG", "MPO"):
            width, height = (ceil(least / side) for side in (self.box or (0, 0, 1, 1))[2:])
            swapped = _orientation(_read_exif(image)) > 4
            image.draft(None, (height, width) if swapped else (width, height))
        checks_again = image.format == "TIFF" and pixels > (Image.MAX_IMAGE_PIXELS or pixels)
        with _our_pixel_limit() if checks_again else nullcontext():
            image.load()
        return Decoded(image, _read_exif(image), False), longest / max(image.size)

    def _unreadable(self, error: Exception) -> HrnError:
        if not self.name:
            return HrnError("No photo is named. Fill in its path, or remove the row.")
        if isinstance(error, FileNotFoundError):
            cause = "there is no such file. Check the path"
        elif isinstance(error, Image.DecompressionBombError):
            cause = f"it has more than {LIMITS['pixels']:,} pixels. Make it smaller"
        elif isinstance(error, UnidentifiedImageError):
            cause = "it is not a photo in a format that hrn reads. Save it as JPEG or PNG"
        elif isinstance(error, EOFError):
            cause = f"{error}. Copy it again, or leave it out"
        elif isinstance(error, OSError) and error.strerror:
            cause = error.strerror.lower()
        elif isinstance(self.source, str | Path | bytes):
            cause = f"it is damaged ({str(error).strip()}). Copy it again, or leave it out"
        else:
            cause = str(error)
        return HrnError(f"Cannot read {self.name}: {cause}.")


def valid_unicode(name: str) -> str:
    """A file name with each byte that is not UTF-8 spelled out, as in `caf\\udce9.jpg`."""
    return name if name.isascii() else name.encode(errors="backslashreplace").decode()


def box_text(box: Box) -> str:
    """A box as `x,y,width,height`, to the precision that tells boxes apart."""
    return ",".join(f"{round(side, 6):g}" for side in box)


@contextmanager
def _our_pixel_limit() -> Iterator[None]:
    """Parse a header under hrn's limit, and without warnings about its metadata.

    Pillow's limit would refuse a phone's 200-megapixel photos. It has no limit per call, so the
    caller's is put back at once.
    """
    with _parsing, warnings.catch_warnings(action="ignore"):
        theirs, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, LIMITS["pixels"]
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = theirs


def _read_exif(image: Image.Image) -> dict[int, Any]:
    """The EXIF tags, as far as they can be parsed: a viewer shows the photo regardless."""
    tags: dict[int, Any] = {}
    with _parsing, warnings.catch_warnings(action="ignore"), suppress(Exception):
        exif = image.getexif()
        tags[ExifTags.Base.Orientation] = exif.get(ExifTags.Base.Orientation)
        tags.update(exif)
        tags.update(exif.get_ifd(ExifTags.IFD.Exif))
    return tags


def _orientation(exif: dict[int, Any]) -> int:
    return next((tag for tag in _UPRIGHT if tag == exif.get(ExifTags.Base.Orientation)), 1)


def _without_png_metadata(content: bytes) -> bytes:
    """A PNG without the optional chunks that Pillow refuses when they are large or damaged."""
    chunks, start = [content[:8]], 8
    while start < len(content):
        end = start + 12 + int.from_bytes(content[start : start + 4])
        kind = content[start + 4 : start + 8]
        if kind[:1].isupper() or kind in (b"tRNS", b"eXIf"):
            chunks.append(content[start:end])
        start = end
    return b"".join(chunks)


def _crop(image: Image.Image, box: Box) -> Image.Image:
    """The box's pixels, and at least one."""
    x, y, width, height = box
    left = min(max(round(x * image.width), 0), image.width - 1)
    top = min(max(round(y * image.height), 0), image.height - 1)
    right = min(max(round((x + width) * image.width), left + 1), image.width)
    bottom = min(max(round((y + height) * image.height), top + 1), image.height)
    return image.reduce(1, (left, top, right, bottom))  # `crop` would apply Pillow's pixel limit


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
