"""Writing `predict`'s answers as MegaDetector's JSON and as a Camtrap DP package."""

import hashlib
import json
import mimetypes
import posixpath
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

import numpy as np
import pandas as pd

import hrn
from hrn.data.exports import camtrap_dp, megadetector, open_source
from hrn.data.exports.camtrap_dp import BBOX, DESCRIPTOR, Package
from hrn.data.exports.export import BOX, FRAME_TYPES, RANKS, Export, Sheet, clipped
from hrn.data.sheets.writing import write_csv
from hrn.errors import HrnError, printable
from hrn.files import replacing, user_path
from hrn.images.finding import file_key, is_photo_name
from hrn.progress import log
from hrn.taxonomy import ROOT, Taxonomy

_CLASSIFIER = f"hrn {hrn.__version__}"
_SPECIFICATION = "https://raw.githubusercontent.com/tdwg/camtrap-dp/1.0.2"
_FIELDS = {
    "deployments": """deploymentID locationID locationName latitude longitude coordinateUncertainty
        deploymentStart deploymentEnd setupBy cameraID cameraModel cameraDelay cameraHeight
        cameraDepth cameraTilt cameraHeading detectionDistance timestampIssues baitUse featureType
        habitat deploymentGroups deploymentTags deploymentComments""",
    "media": """mediaID deploymentID captureMethod timestamp filePath filePublic fileName
        fileMediatype exifData favorite mediaComments""",
    "observations": """observationID deploymentID mediaID eventID eventStart eventEnd
        observationLevel observationType cameraSetupType scientificName count lifeStage sex behavior
        individualID individualPositionRadius individualPositionAngle individualSpeed bboxX bboxY
        bboxWidth bboxHeight classificationMethod classifiedBy classificationTimestamp
        classificationProbability observationTags observationComments""",
}
"""Camtrap DP's validator wants every field of a table, in this order."""
_NEEDED = ["deploymentID", "timestamp", "latitude", "longitude"]
_SAME_BOX = 1e-3


def require_replaceable(path: Path) -> None:
    """Refuse a file other than one that `replacing_own` wrote and nobody has changed since."""
    seal = _seal(path)
    if path.exists() and not (
        path.is_file() and seal.is_file() and _digest(path) in seal.read_text()
    ):
        raise HrnError(f"{path} exists, and is not as hrn left it. Move it away, or change --out.")


@contextmanager
def replacing_own(path: Path) -> Iterator[Path]:
    """As `replacing`, but never over a user's file or edits. A hidden file keeps the checksum."""
    require_replaceable(path)
    with replacing(path) as partial:
        yield partial
        with _seal(path).open("a") as seal:
            seal.write(_digest(partial) + "\n")


def write_table(table: pd.DataFrame, path: Path) -> None:
    starts = range(0, len(table) or 1, 20_000)
    with replacing_own(path) as partial:
        write_csv((table.iloc[start : start + starts.step] for start in starts), partial)


def _seal(path: Path) -> Path:
    return path.with_name(f".{path.name}.sha256")


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class _Answer(NamedTuple):
    image: str
    box: list[float] | None
    path: tuple[str, ...]
    """Empty where the model is unsure."""
    level: str
    confidence: float | None
    error: str

    @property
    def type(self) -> str:
        """`animal`, `blank`, `human` or `vehicle`."""
        names = (name.lower().replace("_", " ") for name in self.path)
        return next(filter(None, map(FRAME_TYPES.get, names)), "animal")


def _read_answers(tables: Iterable[pd.DataFrame], tree: Taxonomy) -> Iterator[_Answer]:
    @cache
    def path(label: str, level: str, *names: str) -> tuple[str, ...]:
        depth = tree.levels.index(level) + 1 if level in tree.levels else 0
        node = tree.index(names[:depth])
        return (label,) * bool(label) if node in (None, ROOT) else tree.paths[node]

    for table in tables:
        if "image" not in table:
            raise HrnError("This format has an answer per photo. Leave out --per observation.")
        cells = table.reindex(columns=BOX).apply(pd.to_numeric, errors="coerce")
        boxes = clipped(cells.to_numpy(float)).tolist()
        rows = table[["image", "error", "confidence", "label", "level", *tree.levels]]
        for box, (image, error, p, label, level, *names) in zip(
            boxes, rows.to_numpy(), strict=True
        ):
            yield _Answer(
                image=str(image),
                box=None if np.isnan(box[0]) else box,
                path=path(label, level, *names),
                level=level,
                confidence=None if pd.isna(p) else round(float(p), 4),
                error=error,
            )


def write_megadetector(
    answers: Iterable[pd.DataFrame],
    tree: Taxonomy,
    out: str | Path,
    *,
    source: str | Path | None = None,
    boxes: str | Path | None = None,
) -> None:
    """Write `predict`'s answers for the photos at `source` as Timelapse and AddaxAI read them.

    Every frame and detection of the file `boxes` is kept, and its animals gain `classifications`.
    Any other photo gets a detection of confidence 1 for each answer that is not blank.
    """
    out, source = user_path(out), None if source is None else user_path(source)
    if out.suffix.lower() != ".json":
        raise HrnError(f"Cannot write MegaDetector's format to {out}. End its name in .json.")
    require_replaceable(out)
    results = _Results(None if boxes is None else user_path(boxes), source)
    for answer in _read_answers(answers, tree):
        results.add(answer)
    with replacing_own(out) as partial, partial.open("w", encoding="ascii") as file:
        json.dump(results.document(), file, indent=1)


class _Results:
    """A detector's results, or none, to which answers are added."""

    def __init__(self, boxes: Path | None, source: Path | None) -> None:
        # Answers name a plain folder's photos from the working folder, and a table's from its own.
        self._root: Path | None = None
        self._base = Path()
        if source and source.is_dir():
            export = open_source(source)
            self._root, self._base = (None, export.base) if export else (source, Path())
        elif source and not is_photo_name(source.name):
            self._base = source.parent
        self._nodes: dict[tuple[str, ...], str] = {}
        self._added: dict[str, dict[str, Any]] = {}
        self._detected: dict[str, dict[str, Any]] = {}
        self._document = megadetector.read_results(boxes) if boxes else {"images": []}
        self._categories: dict[str, str] = self._document.setdefault(
            "detection_categories", {"1": "animal", "2": "person", "3": "vehicle"}
        )
        if boxes is None:
            return
        checked = megadetector.frames(self._document, boxes)
        for valid, frame in zip(checked, self._document["images"], strict=True):
            for box, typed in zip(
                frame.get("detections") or [], valid.get("detections") or [], strict=True
            ):
                box.update(typed)
                box.pop("classifications", None)  # Another classifier's, with its own numbers.
            file = _path_key(valid["file"])
            self._detected[file] = frame
            self._detected.setdefault(_path_key(boxes.absolute().parent / file), frame)

    def add(self, answer: _Answer) -> None:
        if (frame := self._find(answer.image)) is not None:
            self._classify_detections(frame, answer)
            return
        file = self._relative(answer.image)
        frame = self._added.setdefault(file, {"file": file, "detections": []})
        if answer.error:
            frame.update(failure=answer.error, detections=None)
        elif answer.type != "blank" and frame["detections"] is not None:
            category = self._category("person" if answer.type == "human" else answer.type)
            box = {"category": category, "conf": 1.0, "bbox": answer.box or [0.0, 0.0, 1.0, 1.0]}
            frame["detections"].append(box | self._classification(answer))

    def _classify_detections(self, frame: dict[str, Any], answer: _Answer) -> None:
        if answer.box is None:
            return
        for box in frame.get("detections") or []:
            name = str(self._categories.get(box["category"])).lower()
            apart = np.abs(clipped(np.array([box["bbox"]])) - answer.box).max()
            if apart < _SAME_BOX and name not in FRAME_TYPES:
                box.update(self._classification(answer))

    def _classification(self, answer: _Answer) -> dict[str, Any]:
        if not answer.path or answer.confidence is None:
            return {}
        node = self._nodes.setdefault(answer.path, str(len(self._nodes)))
        return {"classifications": [[node, answer.confidence]]}

    def _category(self, name: str) -> str:
        if name not in self._categories.values():
            numbers = map(int, filter(str.isdecimal, self._categories))
            self._categories[str(max(numbers, default=0) + 1)] = name
        return next(key for key, value in self._categories.items() if value == name)

    def _find(self, image: str) -> dict[str, Any] | None:
        """The detector's frame for a photo, whichever folder the detector's paths start from."""
        steps = _path_key((self._base / image.replace("\\", "/")).absolute()).split("/")
        # The longest match comes first: every camera has an IMG_0001.JPG.
        inside = self._relative(image).count("/") if self._root else 0
        tails = ("/".join(steps[start:]) for start in range(len(steps) - inside))
        return next(filter(None, map(self._detected.get, tails)), None)

    def _relative(self, image: str) -> str:
        """Timelapse wants paths from the folder that it has open."""
        path = Path(image.replace("\\", "/"))
        if self._root and path.absolute().is_relative_to(self._root.absolute()):
            path = path.absolute().relative_to(self._root.absolute())
        return path.as_posix()

    def document(self) -> dict[str, Any]:
        info = self._document.get("info")
        info = {"format_version": "1.4"} | (info if isinstance(info, dict) else {})
        info |= {
            "classifier": _CLASSIFIER,
            "classification_completion_time": f"{datetime.now():%Y-%m-%d %H:%M:%S}",
            # Each answer has already passed hrn's own threshold.
            "classifier_metadata": {"typical_classification_threshold": 0.0},
        }
        nodes = self._nodes.items()
        head = {
            "info": info,
            "detection_categories": self._categories,
            "classification_categories": {key: path[-1] for path, key in nodes},
            "classification_category_descriptions": {key: ";".join(path) for path, key in nodes},
            "images": [*self._document["images"], *self._added.values()],
        }
        return head | {key: value for key, value in self._document.items() if key not in head}


def _path_key(path: str | Path) -> str:
    return file_key(posixpath.normpath(str(path).replace("\\", "/")))


def write_camtrap_dp(
    answers: Iterable[pd.DataFrame], tree: Taxonomy, out: str | Path, *, source: str | Path | None
) -> None:
    """Write `predict`'s answers for the photos at `source` as a package in the folder `out`.

    A Camtrap DP `source` keeps all that it has, and gains a machine observation per answer. A
    table must say where and when each photo was taken.
    """
    folder = user_path(out)
    folder = folder.parent if folder.name == DESCRIPTOR else folder
    if folder.is_file() or folder.suffix.lower() in (".csv", ".json", ".zip"):
        raise HrnError(f"A Camtrap DP package is a folder, which {folder} is not. Change --out.")
    for name in (DESCRIPTOR, *(f"{table}.csv" for table in _FIELDS)):
        require_replaceable(folder / name)
    found = None if source is None else open_source(user_path(source))
    if isinstance(found, Export) and found.format == camtrap_dp.FORMAT:
        descriptor, tables, frames = _kept(found, folder)
    else:
        descriptor, tables, frames = _described(found)

    now = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
    rows, taxa = [], {}
    for answer in _read_answers(answers, tree):
        rows.append(_observation(answer))
        if name := rows[-1]["scientificName"]:
            rank = {"taxonRank": answer.level} if answer.level in RANKS else {}
            taxa[name] = {"scientificName": name} | rank
    new = pd.DataFrame(rows).join(frames, on="image")
    new = new.assign(eventStart=new["timestamp"], eventEnd=new["timestamp"])
    new = new.assign(classificationTimestamp=now).reindex(columns=_FIELDS["observations"].split())
    tables["observations"] = pd.concat([new[:0], tables.get("observations"), new])

    listed = descriptor.get("taxonomic") or []
    known = {entry.get("scientificName") for entry in listed}
    descriptor["taxonomic"] = listed + [taxon for name, taxon in taxa.items() if name not in known]
    project = descriptor.get("project")
    if isinstance(project, dict) and "media" not in project.get("observationLevel", []):
        project["observationLevel"] = [*project.get("observationLevel", []), "media"]
    for name, table in tables.items():
        write_table(table, folder / f"{name}.csv")
    with replacing_own(folder / DESCRIPTOR) as partial:
        text = json.dumps(descriptor | {"created": now}, indent=2, ensure_ascii=False)
        partial.write_text(text + "\n", encoding="utf-8")


def _observation(answer: _Answer) -> dict[str, Any]:
    kind = "unclassified" if answer.error else answer.type if answer.path else "unknown"
    named = kind == "animal" and answer.path[-1].lower() != "animal"
    return dict(zip(BBOX, answer.box or [], strict=False)) | {
        "image": answer.image,
        "observationID": uuid4().hex,
        "observationLevel": "media",
        "observationType": kind,
        "scientificName": answer.path[-1] if named else "",
        "count": "1" if answer.box and kind == "animal" else "",
        "classificationMethod": "machine",
        "classifiedBy": _CLASSIFIER,
        "classificationProbability": answer.confidence,
        "observationComments": answer.error,
    }


type _Parts = tuple[dict[str, Any], dict[str, pd.DataFrame], pd.DataFrame]
"""A package's descriptor and tables, and each photo's medium, indexed by `image`."""


def _kept(export: Export, folder: Path) -> _Parts:
    """The input package, without hrn's earlier answers."""
    package = Package.around(export.sheet)
    if not package.descriptor or not export.sheet.has("timestamp"):
        part = "timestamp for its media" if package.descriptor else DESCRIPTOR
        raise HrnError(f"The package in {package.folder} has no {part}. Add it.")
    descriptor = package.descriptor
    tables = {name: package.sheet(name) for name in _FIELDS if package.path(name).is_file()}
    if old := tables.get("observations"):
        ours = old["classifiedBy"].str.match(r"hrn \d") & (old["classificationMethod"] == "machine")
        tables["observations"] = old.select(~ours)
    for resource in descriptor["resources"]:
        if resource["name"] in _FIELDS:
            for key in ("bytes", "hash", "dialect", "compression"):
                resource.pop(key, None)
            resource.update(path=f"{resource['name']}.csv", encoding="utf-8")
        elif isinstance(path := resource.get("path"), str) and camtrap_dp.stays_inside(path):
            original = package.path(resource["name"])
            if original.resolve().is_relative_to(package.folder.resolve()):
                with replacing_own(folder / path) as partial:
                    shutil.copyfile(original, partial)
    required = ["profile", "contributors", "project", "spatial", "temporal"]
    lacking = [key for key in required if key not in descriptor]
    if lacking := lacking + ["deployments.csv"] * ("deployments" not in tables):
        message = f"{package.file} has no {', '.join(lacking)}: neither it nor the result is valid."
        log.warning("%s", printable(message))
    frames = _media_of(export, export.sheet, ["mediaID", "deploymentID", "timestamp"])
    return descriptor, {name: sheet.cells for name, sheet in tables.items()}, frames


def _media_of(source: Export | Sheet, sheet: Sheet, columns: list[str]) -> pd.DataFrame:
    """Some of the input's columns, with a row per photo, indexed by `image`."""
    table = pd.DataFrame({name: sheet[name] for name in columns})
    if isinstance(source, Export):
        table = table.iloc[source.samples.index].set_axis(source.samples["image"])
    else:
        table = table.set_axis(sheet.photos())
    return table[~table.index.duplicated() & (table.index != "")]


def _described(source: Export | Sheet | None) -> _Parts:
    """A new package for a table that says where and when its photos were taken."""
    sheet = source.sheet if isinstance(source, Export) else source
    lacking = [name for name in _NEEDED if sheet is None or not sheet.has(name)]
    if source is None or sheet is None or lacking:
        raise HrnError(
            f"Camtrap DP needs each photo's {', '.join(lacking)}, which the input does not give. "
            "Predict on a Camtrap DP package, or on a table with these columns and 'image'."
        )
    sheet.refuse(sheet["deploymentID"] == "", "deploymentID", "is blank. Name the camera's place.")
    zoned = sheet["timestamp"].str.contains(r":\d\d(?:\.\d+)? ?(?:Z|[+-]\d\d:?\d\d)$")
    reason = "has no time zone, which Camtrap DP needs. Write it as 2024-05-01T10:00:00+02:00."
    sheet.refuse(~zoned, "timestamp", reason)
    camtrap_dp.seconds(sheet, "timestamp")
    for name, most in (("latitude", 90), ("longitude", 180)):
        sheet.refuse(~(sheet.numbers(name).abs() <= most), name, "is not in degrees. Correct it.")

    frames = _media_of(source, sheet, _NEEDED)
    if frames.empty or not all(map(_is_file_path, frames.index)):
        raise HrnError(
            f"{sheet.file}: Camtrap DP needs photos' paths that start in the table's folder and "
            "hold no '..'. Move the table above the photos, and write their paths from there."
        )
    times = [datetime.fromisoformat(text).replace(microsecond=0) for text in frames["timestamp"]]
    frames["timestamp"] = [time.isoformat() for time in times]
    frames["mediaID"] = [hashlib.sha256(path.encode()).hexdigest()[:16] for path in frames.index]
    degrees = frames[["latitude", "longitude"]].replace(",", ".", regex=True).astype(float)
    in_order = frames.assign(**degrees).iloc[np.argsort([time.timestamp() for time in times])]
    deployments = in_order.groupby("deploymentID", as_index=False).agg(
        latitude=("latitude", "first"),
        longitude=("longitude", "first"),
        deploymentStart=("timestamp", "first"),
        deploymentEnd=("timestamp", "last"),
    )
    media = frames.assign(
        filePath=frames.index.str.replace("\\", "/"),
        filePublic="false",
        fileMediatype=[mimetypes.guess_type(path)[0] or "image/jpeg" for path in frames.index],
    )
    tables = {"deployments": deployments, "media": media}
    tables = {name: table.reindex(columns=_FIELDS[name].split()) for name, table in tables.items()}
    log.warning(
        "A table does not say who ran the project or how. The package's contributors and project "
        "are stand-ins, and each deployment runs from its first photo to its last: correct them "
        "before you publish it or compute trap effort."
    )
    return _descriptor(sheet.file.stem, degrees, min(times), max(times)), tables, frames


def _is_file_path(path: str) -> bool:
    return camtrap_dp.stays_inside(path) and ".." not in path and path[0] not in ".~"


def _descriptor(
    title: str, degrees: pd.DataFrame, start: datetime, end: datetime
) -> dict[str, Any]:
    (south, west), (north, east) = degrees.min().tolist(), degrees.max().tolist()
    ring = [[west, south], [east, south], [east, north], [west, north], [west, south]]
    return {
        "profile": f"{_SPECIFICATION}/camtrap-dp-profile.json",
        "resources": [
            {
                "name": name,
                "path": f"{name}.csv",
                "profile": "tabular-data-resource",
                "format": "csv",
                "mediatype": "text/csv",
                "encoding": "utf-8",
                "schema": f"{_SPECIFICATION}/{name}-table-schema.json",
            }
            for name in _FIELDS
        ],
        "contributors": [{"title": _CLASSIFIER, "role": "contributor"}],
        "project": {
            "title": title,
            "samplingDesign": "opportunistic",
            "captureMethod": ["activityDetection"],
            "individualAnimals": False,
            "observationLevel": ["media"],
        },
        "spatial": {"type": "Polygon", "coordinates": [ring]},
        "temporal": {"start": f"{start:%Y-%m-%d}", "end": f"{end:%Y-%m-%d}"},
    }
