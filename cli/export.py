"""`hrn export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from . import options
from .output import err


def export(
    out: Annotated[Path, Option(help="The file to write.", metavar="FILE.onnx")],
    model: options.Model = None,
    device: options.Device = None,
) -> None:
    """Write a model as one ONNX file, which runs without torch.

    Example: hrn export --model runs/birds --out birds.onnx
    """
    from hrn.inference.classifier import load

    err.print(f"Wrote {load(model, device or 'cpu').export(out)}.")
