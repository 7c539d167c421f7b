"""Offline HTML pages: pictures, styles and scripts are embedded, and users' text is escaped."""

import base64
import hashlib
import io
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from PIL import Image

from hrn.files import write_text

STATIC = Path(__file__).with_name("static")


def write_page(path: Path, template: str, **content: Any) -> None:
    """Fill one of the templates beside this file."""
    pages = Environment(
        loader=PackageLoader("hrn.reports", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
    )
    pages.filters |= {
        "embedded": _embedded,
        "static": lambda name: Markup((STATIC / name).read_text(encoding="utf-8")),
        "sha256": lambda text: base64.b64encode(hashlib.sha256(text.encode()).digest()).decode(),
        "thousands": "{:,}".format,
        "percent": lambda share: "-" if share is None else f"{100 * share:.1f}",
        "decimal": lambda value: "-" if value is None else f"{value:.3f}",
        "about": _about,
    }
    write_text(path, pages.get_template(template).render(content))


def _embedded(picture: Image.Image) -> str:
    """Plots, which have an alpha channel, stay sharp as PNG. Photos become JPEG."""
    kind, encoded = "png" if picture.mode == "RGBA" else "jpeg", io.BytesIO()
    # A fresh image carries none of the photo's metadata.
    bare = Image.frombytes(picture.mode, picture.size, picture.tobytes())
    bare.save(encoded, kind, quality=85, compress_level=3)
    return f"data:image/{kind};base64,{base64.b64encode(encoded.getvalue()).decode()}"


def _about(share: float) -> str:
    """A whole percentage, unless that would round some to none or most to all."""
    percent = round(100 * share, 6)
    if 0 < percent < 1 or 99 < percent < 100:
        return f"{min(max(percent, 0.1), 99.9):.1f}"
    return f"{percent:.0f}"
