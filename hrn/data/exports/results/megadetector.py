"""Answers as MegaDetector's JSON, which Timelapse and AddaxAI read."""

import json
import posixpath
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hrn.data.exports.export import FRAME_TYPES, clipped
from hrn.data.exports.megadetector import frames, read_results
from hrn.data.exports.results.answers import CLASSIFIER, Answer, read_answers
from hrn.data.outputs import replacing_own, require_replaceable
from hrn.errors import HrnError
from hrn.files import user_path
from hrn.images.finding import file_key, is_photo_name
from hrn.taxonomy import Taxonomy

_VERSION = "1.4"
_CATEGORIES = {"1": "animal", "2": "person", "3": "vehicle"}
_SAME_BOX = 1e-3
_UNSURE = 0.5
"""The confidence of a detection with no answer: above the usual threshold, so someone looks."""


def write_megadetector(
    answers: Iterable[pd.DataFrame],
    tree: Taxonomy,
    out: str | Path,
    *,
    source: str | Path | None = None,
    boxes: str | Path | None = None,
) -> None:
    """Write `predict`'s answers for the photos at `source` to the file `out`.

    Every frame and detection of the file `boxes` is kept, and its animals gain `classifications`.
    Any other photo gets a detection for each answer that is not blank.
    """
    out = user_path(out)
    if out.suffix.lower() != ".json":
        raise HrnError(f"Cannot write MegaDetector's format to {out}. End its name in .json.")
    require_replaceable(out)
    results = _Results(user_path(source or "."))
    if boxes is not None:
        results.start_from(user_path(boxes))
    for answer in read_answers(answers, tree):
        results.add(answer)
    with replacing_own(out) as partial, partial.open("w", encoding="ascii") as file:
        json.dump(results.document(), file, indent=1)


class _Results:
    """A document to which answers are added."""

    def __init__(self, source: Path) -> None:
        self._folder = source.absolute() if source.is_dir() else None
        is_listing = not self._folder and not is_photo_name(source.name)
        self._base = self._folder or (source.absolute().parent if is_listing else Path.cwd())
        self._document: dict[str, Any] = {"detection_categories": dict(_CATEGORIES), "images": []}
        self._detected: dict[str, dict[str, Any]] = {}
        self._added: dict[str, dict[str, Any]] = {}
        self._classes: dict[tuple[str, ...], str] = {}

    def start_from(self, path: Path) -> None:
        """Take over a detector's results, without another classifier's."""
        self._document = read_results(path)
        for checked, frame in zip(
            frames(self._document, path), self._document["images"], strict=True
        ):
            for at, typed in enumerate(checked.get("detections") or []):
                frame["detections"][at].update(typed)
                frame["detections"][at].pop("classifications", None)
            file = _path_key(checked["file"])
            self._detected[file] = frame
            self._detected.setdefault(_path_key(path.absolute().parent / file), frame)

    def add(self, answer: Answer) -> None:
        file = self._relative(answer.image)
        if (frame := self._detectors_frame(file)) is None:
            frame = self._added.setdefault(file, {"file": file, "detections": []})
            if answer.error:
                frame.update(failure=answer.error, detections=None)
        elif answer.box is None:  # The detector found nothing, and its word stands.
            return
        if answer.error or frame.get("detections") is None:
            return
        found = [box for box in frame["detections"] if _is_same(box["bbox"], answer.box)]
        if not found and answer.type != "blank":
            category = self._category("person" if answer.type == "human" else answer.type)
            confidence = (answer.path and answer.confidence) or _UNSURE
            box = answer.box or [0.0, 0.0, 1.0, 1.0]
            found = [{"category": category, "conf": confidence, "bbox": box}]
            frame["detections"] += found
        names = self._document["detection_categories"]
        for detection in found:
            if answer.path and str(names.get(detection["category"])).lower() not in FRAME_TYPES:
                key = self._classes.setdefault(answer.path, str(len(self._classes)))
                detection["classifications"] = [[key, answer.confidence]]

    def _relative(self, image: str) -> str:
        """A photo's path from the folder or table that was given, as Timelapse wants it."""
        path = Path(image.replace("\\", "/"))
        if self._folder and path.absolute().is_relative_to(self._folder) and path.exists():
            path = path.absolute().relative_to(self._folder)
        return path.as_posix()

    def _detectors_frame(self, file: str) -> dict[str, Any] | None:
        """The frame whose path is the longest tail of a photo's: all cameras have an IMG_0001."""
        steps = _path_key(self._base / file).split("/")
        tails = ("/".join(steps[start:]) for start in range(len(steps)))
        return next(filter(None, map(self._detected.get, tails)), None)

    def _category(self, name: str) -> str:
        """The key of a detection category, which is added if it is new."""
        names = self._document["detection_categories"]
        if name not in names.values():
            names[str(max(map(int, filter(str.isdecimal, names)), default=0) + 1)] = name
        return next(key for key in names if names[key] == name)

    def document(self) -> dict[str, Any]:
        info = self._document.get("info")
        info = info if isinstance(info, dict) else {}
        classes = self._classes.items()
        ours = {
            "info": info
            | {
                "format_version": max(str(info.get("format_version", "")), _VERSION),
                "classifier": CLASSIFIER,
                "classification_completion_time": f"{datetime.now():%Y-%m-%d %H:%M:%S}",
                # Each answer has already passed hrn's own threshold.
                "classifier_metadata": {"typical_classification_threshold": 0.0},
            },
            "detection_categories": self._document["detection_categories"],
            "classification_categories": {key: path[-1] for path, key in classes},
            "classification_category_descriptions": {key: ";".join(path) for path, key in classes},
            "images": [*self._document["images"], *self._added.values()],
        }
        return ours | {key: value for key, value in self._document.items() if key not in ours}


def _is_same(detected: list[float], box: list[float] | None) -> bool:
    return box is not None and np.abs(clipped(np.array([detected])) - box).max() < _SAME_BOX


def _path_key(path: str | Path) -> str:
    return file_key(posixpath.normpath(str(path).replace("\\", "/")))
