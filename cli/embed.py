"""`hrn embed`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from . import options
from .predict import Photos, Tally


def embed(
    photos: Photos,
    out: Annotated[Path, Option(help="The file to write.", metavar="FILE.parquet")],
    model: Annotated[
        Path | None, Option(help="Use this run's or exported model's encoder.", metavar="RUN")
    ] = None,
    backbone: Annotated[
        str | None, Option(help="Or a pretrained one (default: DINOv2 ViT-S).", metavar="NAME")
    ] = None,
    image_size: options.ImageSize = None,
    boxes: options.Boxes = None,
    device: options.Device = None,
) -> None:
    """Write each photo's features to Parquet, for your own clustering and search.

    Example: hrn embed photos/ --out features.parquet
    """
    from hrn.inference.embedding import choose_encoder, write_embeddings

    encoder, tally = choose_encoder(model, backbone, image_size, device), Tally()
    write_embeddings(encoder, photos if photos[1:] else photos[0], out, boxes, tally.add)
    tally.conclude(out)
