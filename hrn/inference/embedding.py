"""`hrn embed`: photos' features as a table, for clustering and search."""

from collections.abc import Callable, Iterable, Iterator
from itertools import batched, chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from hrn import distributed
from hrn.data.collection import BOX_COLUMNS
from hrn.data.outputs import replacing_own, require_replaceable
from hrn.data.samples import Photos, list_samples
from hrn.encoders.encoder import Encoder
from hrn.errors import HrnError
from hrn.files import user_path
from hrn.inference.answers import with_samples
from hrn.inference.loading import load
from hrn.inference.outputs import aligned
from hrn.inference.predictor import Block, Results, sharded, shown

_ROWS_AT_ONCE = 2048
"""A row group of the Parquet file."""


def embed(
    photos: Photos,
    out: str | Path | None = None,
    *,
    model: str | Path | None = None,
    backbone: str | None = None,
    image_size: int | None = None,
    boxes: str | Path | None = None,
    device: str | None = None,
) -> pd.DataFrame:
    """A row per sample: `image`, `embedding` (float32), `error`, and the input's own columns.

    The features are those of a trained `model`'s encoder, or else of a pretrained `backbone`.
    `out` also writes the table as Parquet.
    """
    tables: list[pd.DataFrame] = []
    encoder = choose_encoder(model, backbone, image_size, device)
    write_embeddings(encoder, photos, out, boxes, tables.append)
    table = pd.concat(tables, ignore_index=True)
    by_row = isinstance(photos, pd.DataFrame) and len(photos) == len(table)
    return table.set_axis(photos.index) if by_row else table  # type: ignore[union-attr]


def choose_encoder(
    model: str | Path | None, backbone: str | None, image_size: int | None, device: str | None
) -> Encoder:
    if model is not None:
        if backbone or image_size:
            raise HrnError("A model has its own encoder. Leave out --backbone and --image-size.")
        return load(model, device).encoder
    from hrn import config, devices
    from hrn.encoders.backbone import pretrained_backbone, usable_size

    distributed.join(chosen := devices.pick_device(device))
    name = backbone or config.SMALL_VIT
    size = image_size or usable_size(name, config.Config().image_size)
    return Encoder([pretrained_backbone(name, size).to_device(chosen)])


def write_embeddings(
    encoder: Encoder,
    photos: Photos,
    out: str | Path | None,
    boxes: str | Path | None,
    each: Callable[[pd.DataFrame], object],
) -> None:
    """As `embed`, in bounded memory: `each` is shown the table in pieces, and none is kept."""
    tables = shown(_tables(encoder, photos, boxes), each)
    if out is None or distributed.rank() > 0:
        for _ in tables:
            pass
        return
    if (path := user_path(out)).suffix.lower() != ".parquet":
        raise HrnError(f"Cannot write features to {path}. End its name in .parquet.")
    require_replaceable(path)
    with aligned(tables, path.parent) as whole, replacing_own(path) as unfinished:
        _write_parquet(whole, unfinished, encoder.width)


def _tables(encoder: Encoder, photos: Photos, boxes: str | Path | None) -> Iterator[pd.DataFrame]:
    def cells(_: Block, results: Results) -> list[tuple[np.ndarray | None, str]]:
        return [
            (None, str(one)) if isinstance(one, HrnError) else (one.features.astype("f4"), "")
            for one in results
        ]

    blocks = batched(([sample] for sample in list_samples(photos, boxes)), _ROWS_AT_ONCE)
    for block, parts in sharded(encoder, blocks, cells):
        samples = [sample for (sample,) in block]
        table = pd.DataFrame(chain.from_iterable(parts), columns=["embedding", "error"])
        table.insert(0, "image", [sample.photo.name for sample in samples])
        yield with_samples(table, samples, boxes is not None)


def _write_parquet(tables: Iterable[pd.DataFrame], path: Path, width: int) -> None:
    """Boxes are numbers, and the user's columns text, as they were read."""
    kinds: dict[str, Any] = dict.fromkeys(BOX_COLUMNS, pa.float64())
    kinds["embedding"] = pa.list_(pa.float32(), width)

    def as_arrow(table: pd.DataFrame) -> pa.Table:
        return pa.table(
            {
                name: pa.array(cells if name in kinds else cells.astype("str"), kinds.get(name))
                for name, cells in table.items()
            }
        )

    parts = map(as_arrow, tables)
    with pq.ParquetWriter(path, (first := next(parts)).schema) as writer:
        for part in chain([first], parts):
            writer.write_table(part)
