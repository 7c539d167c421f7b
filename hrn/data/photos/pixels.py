"""From any colour mode or array to the 8-bit sRGB that a viewer shows."""

from functools import lru_cache
from io import BytesIO

import numpy as np
from PIL import Image, ImageCms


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
