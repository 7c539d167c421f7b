"""MegaDetector's JSON."""

import json
from pathlib import Path

import pandas as pd

from hrn.data.exports.export import BOX

THRESHOLD = 0.2


def read_boxes(path: Path) -> pd.DataFrame:
    """A row per detection of at least `THRESHOLD`, and one for each frame that has none."""
    found = json.loads(path.read_text(encoding="utf-8-sig"))
    names, rows = found["detection_categories"], []
    for frame in found["images"]:
        kept = [box for box in frame.get("detections") or [] if box["conf"] >= THRESHOLD]
        rows += [(frame["file"], names[box["category"]], box["conf"], *box["bbox"]) for box in kept]
        if not kept:
            rows.append((frame["file"], "failure" if frame.get("failure") else "blank"))
    columns = ["image", "category", "conf", *BOX]
    return pd.DataFrame([dict(zip(columns, row, strict=False)) for row in rows], columns=columns)
