"""`hrn.refine`: a label table again, with a leaf proposed for each photo that lacks one."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from hrn import devices
from hrn.config import Config
from hrn.data.collection import BOX_COLUMNS, Collection
from hrn.data.read import Data, Levels, TreeSource
from hrn.data.readers.columns import find_column, header_key
from hrn.data.readers.listing import (
    ADDED_COLUMNS,
    CHECKED,
    NOT_A_SUBJECT,
    SPLITS,
    checked_proposals,
)
from hrn.data.relabel import relabel as hide_leaves
from hrn.data.sheets.writing import write_csv
from hrn.data.splits import scored_as_test
from hrn.encoders.pretrained import pretrained_encoder
from hrn.errors import HrnError, unknown
from hrn.files import all_or_none, user_path
from hrn.images.finding import locate
from hrn.labelling.contact_sheet import SHEET_SIZE, write_contact_sheet
from hrn.labelling.proposals import METHODS, Proposals, propose, score_proposals
from hrn.labelling.suspects import Suspects, find_suspects
from hrn.progress import log
from hrn.taxonomy import ROOT, Taxonomy, name_key
from hrn.training.recipes import head_fitter
from hrn.training.selection import select
from hrn.training.setup import as_training_sees, read_photos, resolve


class _Files(NamedTuple):
    table: Path
    suspects: Path
    sheet: Path


def refine(
    data: Data | None = None,
    *,
    dataset: str | None = None,
    taxonomy: TreeSource | None = None,
    levels: Levels | None = None,
    boxes: str | Path | None = None,
    keep_names: str | Sequence[str] | None = None,
    skip_unreadable: bool = False,
    test_fraction: float | None = None,
    relabel: float = 0.0,
    degrade: bool = False,
    method: str = "self-training",
    backbone: str | None = None,
    image_size: int | None = None,
    seed: int = 0,
    device: str | None = None,
    out: str | Path | None = None,
    sheet_size: int = SHEET_SIZE,
) -> pd.DataFrame:
    """The input table with `proposed`, `confidence` and `source`; its `attrs` hold the counts.

    `out` also writes it as CSV, beside a list of the given labels that look wrong and a contact
    sheet of up to `sheet_size` photos a section. With `relabel`, `attrs` also say how many of the
    hidden leaves were found. Photos in a test split are left alone. With `boxes`, a frame has a
    row for each of its boxes.
    """
    if method not in METHODS:
        raise unknown("method", method, METHODS)
    if sheet_size < 0:
        raise HrnError(f"--sheet-size must be 0 or more, not {sheet_size}.")
    files = None if out is None else _new_files(user_path(out))
    config, chosen = resolve(
        recipe="frozen",
        dataset=dataset,
        levels=levels,
        boxes=boxes,
        keep_names=keep_names,
        skip_unreadable=skip_unreadable,
        test_fraction=test_fraction,
        relabel=relabel,
        degrade=degrade,
        backbone=backbone,
        image_size=image_size,
        seed=seed,
        device=device,
    )
    everything = _read(config, data, taxonomy, draws_split=test_fraction is not None)
    given, truth = (
        collection.split("train", "val")
        for collection in (hide_leaves(everything, relabel, seed, degrade), everything)
    )
    with devices.explaining_memory():
        seen = as_training_sees(everything, config).split("train", "val")
        config, encoder, _ = select(seen, config, pretrained_encoder(config, chosen))
        photos = head_fitter(seen, encoder, config)
        inferred = photos.pseudo_labels()
        suspects = find_suspects(photos, inferred)
        proposals = propose(photos, inferred, METHODS[method], given.nodes)
        proposals = proposals.doubting(suspects, photos.labels.numpy())

    table = _table(
        _input_by_sample(everything, boxed=boxes is not None), given, proposals, suspects
    )
    summary = _counts(given, proposals, suspects) | {"method": method}
    if relabel:
        summary |= score_proposals(given.tree, given.nodes, truth.nodes, proposals)
    if files:
        with all_or_none(*files):
            write_csv([table], files.table)
            write_csv([_suspect_table(given, suspects)], files.suspects)
            write_contact_sheet(files.sheet, given, photos, proposals, suspects, method, sheet_size)
        log.info(f"Saved {files.table} and {files.suspects}. Open {files.sheet} to check them.")
        _warn_of_moved_paths(given, files.table)
    rows = table.index.get_level_values("row")
    table.index = data.index[rows] if isinstance(data, pd.DataFrame) else pd.RangeIndex(len(rows))
    table.attrs = summary
    return table


def _new_files(out: Path) -> _Files:
    if out.suffix.lower() != ".csv":
        raise HrnError(f"Cannot write a table as {out}. End its name in .csv.")
    files = _Files(out, out.with_stem(f"{out.stem}-suspects"), out.with_suffix(".html"))
    if taken := next(filter(os.path.lexists, files), None):
        raise HrnError(f"{taken} already exists, and is never overwritten. Choose another --out.")
    return files


def _warn_of_moved_paths(given: Collection, table: Path) -> None:
    image, source = given.table.iloc[0][["image", "source"]]
    if isinstance(source, str) and not Path(locate([image], table.absolute().parent)[0]).exists():
        log.warning(f"To train on {table}, move it to the folder that its photo paths start from.")


def _read(
    config: Config, data: Data | None, taxonomy: TreeSource | None, draws_split: bool
) -> Collection:
    """Unless asked to, hold no photo out but those that the input itself names as a test split."""
    if draws_split or config.dataset:
        return read_photos(config, data=data, taxonomy=taxonomy)
    whole = read_photos(replace(config, test_fraction=0), data=data, taxonomy=taxonomy)
    assert whole.input_table is not None
    column = find_column(whole.input_table, "split", whole.name)
    if column is None or "split" in whole.tree.levels:
        return whole
    named = whole.input_table[column].iloc[whole.table["row"]]
    splits = np.array([SPLITS.get(name_key(name), "train") for name in named], dtype=object)
    return replace(whole, table=whole.table.assign(split=scored_as_test(splits)))


def _input_by_sample(photos: Collection, boxed: bool) -> pd.DataFrame:
    """The input table by `row` and sample `id`. A row of no sample stays, with a blank id."""
    assert photos.input_table is not None
    rows = pd.DataFrame({"row": range(len(photos.input_table))})
    samples = rows.merge(photos.table, "left", on="row").fillna({"id": ""})
    table = photos.input_table.iloc[samples["row"]]
    table = table.set_axis(pd.MultiIndex.from_frame(samples[["row", "id"]]))
    for name in BOX_COLUMNS if boxed else ():
        column = find_column(table, name, photos.name) or name
        found = samples[name].round(6).astype("str").set_axis(table.index)
        table[column] = found.fillna(table.get(column, ""))
    return table


def _table(
    by_sample: pd.DataFrame, given: Collection, proposals: Proposals, suspects: Suspects
) -> pd.DataFrame:
    proposed = proposals.leaves != ROOT
    source = np.where(given.tree.at_leaf(given.nodes), "given", "no leaf fits").astype(object)
    source[suspects.rows] = "suspect"
    source[proposed] = "model-labelled"
    confidence = np.where(proposed, proposals.confidence.astype(float).round(4), np.nan)
    columns = _names(given.tree, proposals.leaves), confidence, source
    samples = pd.MultiIndex.from_frame(given.table[["row", "id"]])
    added = pd.DataFrame(dict(zip(ADDED_COLUMNS, columns, strict=True)), samples)
    added = added.reindex(by_sample.index)
    added = added.fillna({"proposed": "", "source": "held out"})
    if column := find_column(by_sample, "source", given.name):
        aside = by_sample[column].map(name_key) == NOT_A_SUBJECT
        added.loc[aside & (by_sample.index.get_level_values("id") == ""), "source"] = NOT_A_SUBJECT
    checked = checked_proposals(by_sample)
    adopted = pd.DataFrame({"proposed": checked, "confidence": np.nan, "source": CHECKED})
    added = added.where(checked == "", adopted, axis=0)
    return pd.concat([_making_room(by_sample), added], axis=1)


def _making_room(table: pd.DataFrame) -> pd.DataFrame:
    """The table with another name for each of its columns that is named like an added one."""
    renamed = {}
    for column in (column for column in table if header_key(column) in ADDED_COLUMNS):
        renamed[column] = f"input_{column}"
        while renamed[column] in table:
            renamed[column] = f"input_{renamed[column]}"
        log.warning(f"The input's column '{column}' is kept as '{renamed[column]}'.")
    return table.rename(columns=renamed)


def _suspect_table(given: Collection, suspects: Suspects) -> pd.DataFrame:
    doubted = given.select(suspects.rows)
    return pd.DataFrame(
        {
            "image": doubted.table["image"],
            "label": _names(given.tree, doubted.nodes),
            "looks_like": _names(given.tree, suspects.looks_like),
            "doubt": suspects.doubt.astype(float).round(4),
        }
    )


def _counts(given: Collection, proposals: Proposals, suspects: Suspects) -> dict[str, Any]:
    with_leaf = int(given.tree.at_leaf(given.nodes).sum())
    proposed = int((proposals.leaves != ROOT).sum())
    return {
        "data": given.name,
        "photos": len(given),
        "with_leaf": with_leaf,
        "proposed": proposed,
        "no_leaf_fits": len(given) - with_leaf - proposed,
        "suspects": len(suspects.rows),
    }


def _names(tree: Taxonomy, nodes: np.ndarray) -> list[str]:
    return [tree.full_name(node) for node in nodes]
