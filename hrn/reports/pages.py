"""Offline HTML pages: pictures are embedded, and users' text is escaped."""

import base64
import io
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from hrn.files import write_text


def write_page(path: Path, template: str, **content: Any) -> None:
    """Fill one of the templates beside this file."""
    pages = Environment(
        loader=PackageLoader("hrn.reports", "."), autoescape=True, undefined=StrictUndefined
    )
    pages.filters |= {"embedded": _embedded, "percent": _percent, "decimal": _decimal}
    write_text(path, pages.get_template(template).render(content))


def _embedded(picture: Image.Image) -> str:
    """Plots, which have an alpha channel, stay sharp as PNG. Photos become JPEG."""
    kind, encoded = "png" if picture.mode == "RGBA" else "jpeg", io.BytesIO()
    # A fresh image carries none of the photo's metadata.
    bare = Image.frombytes(picture.mode, picture.size, picture.tobytes())
    bare.save(encoded, kind, quality=85, compress_level=3)
    return f"data:image/{kind};base64,{base64.b64encode(encoded.getvalue()).decode()}"


def _percent(value: float | None) -> str:
    return "-" if value is None else f"{100 * value:.1f}"


def _decimal(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"
