"""The table that `predict` writes: a row per photo."""

from collections.abc import Iterable, Iterator
from itertools import batched, tee
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from hrn.encoders.encoder import Encoded
from hrn.errors import HrnError
from hrn.images.photo import Photo
from hrn.inference.decisions import HeldOutPaths, Thresholds, answers
from hrn.metrics.paths import Paths, best_paths
from hrn.models.model import Model
from hrn.progress import log, track
from hrn.taxonomy import ROOT, Taxonomy

_ROWS_AT_ONCE = 256
_DECIMALS = 6


def require_answers_file(out: Path) -> None:
    """Answers may replace earlier answers, but never a label table or a photo."""
    if out.suffix.lower() != ".csv":
        raise HrnError(f"Cannot write answers to {out}. End its name in .csv.")
    if out.exists() and out.stat().st_size:
        with out.open("rb") as file:
            header = file.readline(10_000).strip()
        if not (b"image,label,level,confidence," in header and header.endswith(b",error")):
            raise HrnError(f"{out} exists and holds something other than answers. Change --out.")


def held_out_paths(model: Model) -> HeldOutPaths:
    return HeldOutPaths(
        model.calibration.held_out_scores.cpu().numpy(),
        model.calibration.held_out_right.cpu().numpy(),
    )


def thresholds_for(model: Model, accuracy: float) -> Thresholds:
    """The thresholds for `accuracy`, with a warning where they have to be cautious."""
    trials = held_out_paths(model)
    thresholds = trials.thresholds(accuracy)
    if not trials.suffice_for(accuracy):
        log.warning(
            f"This model had {len(trials.scores)} held-out leaf labels, too few to calibrate "
            f"answers that are {accuracy:.1%} right. It is more cautious instead: every answer "
            f"needs a probability of {thresholds.deeper:g}."
        )
    return thresholds


def probability_blocks(
    model: Model, photos: Iterable[Photo]
) -> Iterator[tuple[list[str], np.ndarray, list[str]]]:
    """Blocks of names, probabilities [B, N] and errors. An unreadable photo's row is NaN."""
    photos, again = tee(photos)
    results = zip(again, model.encoder.stream(photos), strict=True)
    for block in batched(track(results, "Predicting", None), _ROWS_AT_ONCE):
        errors = [str(result) if isinstance(result, HrnError) else "" for _, result in block]
        probabilities = np.full((len(block), len(model.tree)), np.nan, dtype=np.float32)
        if readable := [result.features for _, result in block if isinstance(result, Encoded)]:
            features = torch.from_numpy(np.stack(readable))
            probabilities[np.array(errors) == ""] = np.concatenate(list(model.blocks(features)))
        yield [photo.name for photo, _ in block], probabilities, errors


def answer_blocks(model: Model, photos: Iterable[Photo], accuracy: float) -> Iterator[pd.DataFrame]:
    """The table in pieces, so that any number of photos takes bounded memory."""
    thresholds = thresholds_for(model, accuracy)
    for names, probabilities, errors in probability_blocks(model, photos):
        paths = best_paths(model.tree, np.nan_to_num(probabilities))
        paths.nodes[np.isnan(probabilities[:, 0])] = ROOT
        yield answer_table(model.tree, names, paths, thresholds).assign(error=errors)


def answer_table(
    tree: Taxonomy, images: list[str], paths: Paths, thresholds: Thresholds
) -> pd.DataFrame:
    """Where there is no node, names are empty and probabilities are NaN."""
    given = answers(paths, thresholds)
    depth = tree.depth(given)
    scores = np.where(paths.nodes == ROOT, np.nan, paths.scores.astype(float).round(_DECIMALS))
    columns = {
        "image": images,
        "label": [tree.name(node) for node in given],
        "level": [("", *tree.levels)[reach] for reach in depth],
        "confidence": np.where(given == ROOT, np.nan, scores[np.arange(len(given)), depth - 1]),
    }
    for level, name in enumerate(tree.levels):
        columns[name] = [tree.name(node) for node in paths.nodes[:, level]]
        columns[f"{name}_p"] = scores[:, level]
    return pd.DataFrame(columns | {"error": [""] * len(images)})
