"""MegaDetector's JSON: the boxes of the animals, people and vehicles in camera-trap frames."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import pandas as pd
from pydantic import with_config

from hrn.data.exports.containers import LENIENT, entries, read_json
from hrn.data.exports.export import BOX, clipped
from hrn.errors import HrnError

THRESHOLD = 0.2
"""The least confidence of a detection that counts, unless the file recommends another."""


@with_config(LENIENT)
class Detection(TypedDict):
    category: str
    conf: float
    bbox: tuple[float, float, float, float]


@with_config(LENIENT)
class Frame(TypedDict):
    file: str
    detections: NotRequired[list[Detection] | None]
    failure: NotRequired[str | None]


def recognises(document: Any) -> bool:
    return isinstance(document, dict) and isinstance(document.get("detection_categories"), dict)


def read_results(path: Path) -> dict[str, Any]:
    if not recognises(document := read_json(path)):
        raise HrnError(
            f"{path} is not MegaDetector's JSON: it has no detection_categories. Give the file "
            "that MegaDetector's batch script or AddaxAI wrote."
        )
    return document


def frames(document: dict[str, Any], path: Path) -> Iterator[Frame]:
    return entries(document.get("images"), Frame, f"{path}, images")


def read_boxes(path: Path) -> pd.DataFrame:
    """`image`, `category`, `conf` and `BOX` for each detection that counts.

    A frame with none has one row, with NaN for its box. Its category is `blank`, or `failure` if
    the detector could not read it.
    """
    return boxes_of(read_results(path), path)


def boxes_of(document: dict[str, Any], path: Path) -> pd.DataFrame:
    names, threshold = document["detection_categories"], _threshold(document)
    rows: list[tuple] = []
    for frame in frames(document, path):
        found = [
            (frame["file"], str(names[box["category"]]), box["conf"], *box["bbox"])
            for box in frame.get("detections") or []
            # The format has an unlisted category stand for no detection.
            if box["conf"] >= threshold and box["category"] in names and min(box["bbox"][2:]) > 0
        ]
        failed = frame.get("failure") or frame.get("detections") is None
        rows += found or [(frame["file"], "failure" if failed else "blank", *[None] * 5)]
    boxes = pd.DataFrame(rows, columns=["image", "category", "conf", *BOX])
    boxes = boxes.astype(dict.fromkeys(["conf", *BOX], float))
    if len(pixels := boxes["image"][(boxes[BOX] > 2).any(axis=1)]):
        raise HrnError(
            f"{path}: a bbox of '{pixels.iloc[0]}' is in pixels. MegaDetector's are x, y, width "
            "and height as fractions of the frame. Convert them."
        )
    boxes[BOX] = clipped(boxes[BOX].to_numpy())
    return boxes


def _threshold(document: dict[str, Any]) -> float:
    match document:
        case {"info": {"detector_metadata": {"typical_detection_threshold": float(threshold)}}}:
            return threshold
    return THRESHOLD


def no_labels(document: dict[str, Any], path: Path) -> HrnError:
    """The error for a detector's results given as labelled photos."""
    counts = boxes_of(document, path)["category"].replace("blank", "empty").value_counts(sort=False)
    held = ", ".join(f"{count:,} {category}" for category, count in counts.items())
    return HrnError(
        f"{path} is MegaDetector's JSON, which holds boxes and no species labels ({held}). Give "
        f"your photos or their label table in its place, and add --boxes {path}."
    )
