"""Drawing photos and heat maps as titled panels. Pillow does it in a tenth of pyplot's time."""

import textwrap
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import matplotlib
import numpy as np
from PIL import ExifTags, Image, ImageDraw, ImageFont, ImageOps

from hrn.errors import HrnError
from hrn.files import replacing
from hrn.images.photo import Box

PANEL_SIDE = 420

_MARK = "hrn heat maps"
_GAP = 14
_HEADER = 58
_INK, _FAINT, _ACCENT = "#1c2430", "#66717f", "#c2410c"


class Panel(NamedTuple):
    picture: Image.Image
    caption: str
    """A small line above the title, such as the level."""
    title: str
    probability: float | None = None
    guess: bool = False
    """Whether the title is no part of the model's answer. The caption then says so."""


def outlined(picture: Image.Image, box: Box) -> Image.Image:
    """The picture with a frame around `box`."""
    fitted = ImageOps.contain(picture, (PANEL_SIDE, PANEL_SIDE)).copy()
    x, y, width, height = np.multiply(box, fitted.size * 2)
    for colour, line in (("white", 5), (_ACCENT, 3)):
        ImageDraw.Draw(fitted).rectangle((x, y, x + width, y + height), None, colour, line)
    return fitted


def overlay(picture: Image.Image, heat: np.ndarray, guess: bool = False) -> Image.Image:
    """The picture, dimmed where `heat` [H, W] is 0 and glowing where it is 1; a `guess` in blue."""
    fitted = ImageOps.contain(picture, (PANEL_SIDE, PANEL_SIDE))
    stretched = Image.fromarray(heat).resize(fitted.size, Image.Resampling.BICUBIC)
    strength = np.asarray(stretched).clip(0, 1)[..., None]
    colours = matplotlib.colormaps["Blues_r" if guess else "inferno"]
    colour = 255 * colours(0.25 + 0.72 * strength[..., 0])[..., :3]
    opacity = 0.8 * strength**0.7
    dimmed = 0.65 * np.asarray(Image.blend(fitted, fitted.convert("L").convert("RGB"), 0.4))
    return Image.fromarray((dimmed * (1 - opacity) + colour * opacity).astype(np.uint8))


def side_by_side(panels: Sequence[Panel], columns: int = 5, side: int = PANEL_SIDE) -> Image.Image:
    """The panels in rows of `columns`, each picture within a square of `side` pixels."""
    pictures = [ImageOps.contain(panel.picture, (side, side)) for panel in panels]
    width = max(2 * side // 3, *(picture.width for picture in pictures))
    step_x, step_y = width + _GAP, max(picture.height for picture in pictures) + _HEADER + _GAP
    columns = min(columns, len(panels))
    size = columns * step_x + _GAP, -(-len(panels) // columns) * step_y
    sheet = Image.new("RGB", size, "white")
    draw = ImageDraw.Draw(sheet)
    for number, (panel, picture) in enumerate(zip(panels, pictures, strict=True)):
        left, top = _GAP + number % columns * step_x, number // columns * step_y
        sheet.paste(picture, (left, top + _HEADER))
        caption = f"only a guess: {panel.caption}" if panel.guess else panel.caption
        ink, accent = (_FAINT, _FAINT) if panel.guess else (_INK, _ACCENT)
        _write(draw, (left, top + 26), caption, 14, width - 60, _FAINT)
        _write(draw, (left, top + 49), panel.title, 19, width, ink)
        if panel.probability is not None:
            figure = f"{panel.probability:.2f}"
            draw.text((left + width, top + 26), figure, accent, _font(17, "-Bold"), anchor="rs")
    return sheet


def paragraph(text: str, width: int) -> Image.Image:
    """`text`, wrapped to a strip of `width` pixels."""
    lines = textwrap.wrap(text, (width - 2 * _GAP) // 10, max_lines=6)
    strip = Image.new("RGB", (width, _GAP + 24 * len(lines)), "white")
    for number, line in enumerate(lines, 1):
        _write(ImageDraw.Draw(strip), (_GAP, 8 + 24 * number), line, 17, width - 2 * _GAP, _INK)
    return strip


def stacked(rows: Sequence[Image.Image]) -> Image.Image:
    """Figures one below another."""
    size = max(row.width for row in rows), sum(row.height for row in rows)
    sheet, top = Image.new("RGB", size, "white"), 0
    for row in rows:
        sheet.paste(row, (0, top))
        top += row.height
    return sheet


def require_figure_file(path: Path) -> None:
    """A figure may replace an earlier figure, but never a photo."""
    if path.suffix.lower() not in (".png", ".jpg", ".jpeg", ".webp", ".pdf"):
        raise HrnError(f"Cannot write a picture as {path}. End its name in .png or .jpg.")
    if path.exists() and path.stat().st_size and not _is_figure(path):
        raise HrnError(f"{path} exists and is no figure that hrn drew. Choose another --out.")


def save_figure(figure: Image.Image, path: Path) -> None:
    require_figure_file(path)
    exif = Image.Exif()
    exif[ExifTags.Base.Software] = _MARK
    with replacing(path) as partial:
        figure.save(partial, compress_level=3, exif=exif, creator=_MARK)


def _is_figure(path: Path) -> bool:
    content = path.read_bytes()
    return any(_MARK.encode(encoding) in content for encoding in ("ascii", "utf-16-be"))  # or PDF


def _write(
    draw: ImageDraw.ImageDraw, at: tuple[int, int], text: str, size: int, room: int, colour: str
) -> None:
    """One line, made smaller and then shorter until it fits."""
    text = " ".join(text[:300].split())
    size = max(11, min(size, int(size * room / max(1, _font(size).getlength(text)))))
    while len(text) > 1 and _font(size).getlength(text) > room:
        text = text[:-2] + "…"
    draw.text(at, text, colour, _font(size), anchor="ls")


@cache
def _font(size: int, weight: str = "") -> ImageFont.FreeTypeFont:
    fonts = Path(matplotlib.get_data_path()) / "fonts" / "ttf"
    return ImageFont.truetype(fonts / f"DejaVuSans{weight}.ttf", size)
