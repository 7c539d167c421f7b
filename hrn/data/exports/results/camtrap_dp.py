"""Answers as the machine observations of a Camtrap DP 1.0 package."""

import hashlib
import json
import mimetypes
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from uuid import uuid4

import pandas as pd

from hrn.data.exports import open_source
from hrn.data.exports.camtrap_dp import BBOX, DESCRIPTOR, Package, seconds, stays_inside
from hrn.data.exports.export import RANKS, Export, Sheet
from hrn.data.exports.results.answers import CLASSIFIER, Answer, read_answers
from hrn.data.outputs import replacing_own, require_replaceable, write_table
from hrn.errors import HrnError, printable
from hrn.files import user_path
from hrn.progress import log
from hrn.taxonomy import Taxonomy

type _Tables = dict[str, pd.DataFrame]

_SPECIFICATION = "https://raw.githubusercontent.com/tdwg/camtrap-dp/1.0.1"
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


def write_camtrap_dp(
    answers: Iterable[pd.DataFrame], tree: Taxonomy, out: str | Path, *, source: str | Path | None
) -> None:
    """Write `predict`'s answers for the photos at `source` as a package in the folder `out`.

    A Camtrap DP `source` keeps all that it has, and gains a machine observation per answer. A
    table must say where and when each photo was taken. The photos are not copied.
    """
    folder = user_path(out)
    folder = folder.parent if folder.name == DESCRIPTOR else folder
    if folder.is_file() or folder.suffix.lower() in (".csv", ".json", ".zip"):
        raise HrnError(f"A Camtrap DP package is a folder, which {folder} is not. Change --out.")
    for name in (DESCRIPTOR, *(f"{table}.csv" for table in _FIELDS)):
        require_replaceable(folder / name)
    photos = _photos(source)
    package = Package.around(photos)
    if package.descriptor and photos.has("mediaID"):
        descriptor, tables, media = _from_package(package, photos)
        package.copy(folder, leaving_out=_FIELDS)
    else:
        descriptor, tables, media = _from_table(photos)

    now = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
    found = pd.DataFrame(map(_observation, read_answers(answers, tree)))
    found = found.join(media[["mediaID", "deploymentID", "timestamp"]], on="image")
    found = found.assign(eventStart=found["timestamp"], eventEnd=found["timestamp"])
    descriptor = _updated(descriptor, found, list(tables)) | {"created": now}
    found = found.assign(classificationTimestamp=now).filter(_FIELDS["observations"].split())
    tables["observations"] = pd.concat([tables["observations"], found])

    for name, table in tables.items():
        fields = list(dict.fromkeys([*_FIELDS[name].split(), *table]))
        write_table(table.reindex(columns=fields), folder / f"{name}.csv", encoding="utf-8")
    with replacing_own(folder / DESCRIPTOR) as partial:
        partial.write_text(json.dumps(descriptor, indent=2) + "\n", encoding="ascii")


def _photos(source: str | Path | None) -> Sheet:
    """The input's own columns, with a row per photo, which `image` names as the answers do."""
    found = None if source is None else open_source(user_path(source))
    if found is None:
        raise _lacking(_NEEDED)
    if isinstance(found, Export):
        cells = found.columns.assign(image=found.table["image"].array)
    else:
        cells = found.cells.assign(image=found.photos())
    first = ~cells["image"].duplicated() & (cells["image"] != "")
    return Sheet(cells[first.to_numpy()], found.file, found.base)


def _lacking(columns: list[str]) -> HrnError:
    return HrnError(
        f"Camtrap DP needs each photo's {', '.join(columns)}, which the input does not give. "
        "Predict on a Camtrap DP package, or on a table with these columns and 'image'."
    )


def _observation(answer: Answer) -> dict[str, Any]:
    kind = "unclassified" if answer.error else answer.type if answer.path else "unknown"
    named = kind == "animal" and answer.path[-1].lower() != "animal"
    return dict(zip(BBOX, answer.box or [], strict=False)) | {
        "image": answer.image,
        "observationID": uuid4().hex,
        "observationLevel": "media",
        "observationType": kind,
        "scientificName": answer.path[-1] if named else "",
        "taxonRank": answer.level.lower() if answer.level.lower() in RANKS else "",
        "count": "1" if answer.box and kind == "animal" else "",
        "classificationMethod": "machine",
        "classifiedBy": CLASSIFIER,
        "classificationProbability": answer.confidence,
        "observationComments": answer.error,
    }


def _updated(descriptor: dict[str, Any], found: pd.DataFrame, tables: list[str]) -> dict[str, Any]:
    """The descriptor with the tables as they are written, and the names that were `found`."""
    own = {resource["name"]: resource for resource in descriptor.get("resources", [])}
    resources = own | {
        name: {
            "name": name,
            "path": f"{name}.csv",
            "profile": "tabular-data-resource",
            "format": "csv",
            "mediatype": "text/csv",
            "encoding": "utf-8",
            "schema": own.get(name, {}).get("schema", f"{_SPECIFICATION}/{name}-table-schema.json"),
        }
        for name in tables
    }
    taxa = descriptor.get("taxonomic") or []
    known = {"", *(taxon.get("scientificName") for taxon in taxa)}
    taxa = taxa + [
        {"scientificName": name} | ({"taxonRank": rank} if rank else {})
        for name, rank in dict(
            zip(found["scientificName"], found["taxonRank"], strict=True)
        ).items()
        if name not in known
    ]
    changed: dict[str, Any] = {"resources": list(resources.values()), "taxonomic": taxa}
    if isinstance(project := descriptor.get("project"), dict):
        levels = dict.fromkeys([*project.get("observationLevel", []), "media"])
        changed["project"] = project | {"observationLevel": list(levels)}
    return {"profile": f"{_SPECIFICATION}/camtrap-dp-profile.json"} | descriptor | changed


def _from_package(package: Package, photos: Sheet) -> tuple[dict[str, Any], _Tables, pd.DataFrame]:
    """The descriptor, the tables without hrn's earlier answers, and the media by `image`."""
    if "camtrap-dp/0." in str(package.descriptor.get("profile")):
        raise HrnError(
            f"{package.file} is older than Camtrap DP 1.0, which hrn writes. Convert it."
        )
    media, observations = package.sheet("media"), package.sheet("observations")
    media.require("timestamp")
    ours = observations["classifiedBy"].str.match(r"hrn \d")
    ours &= observations["classificationMethod"] == "machine"
    tables = {
        "media": media.cells.assign(filePublic=media["filePublic"].replace("", "false")),
        "observations": observations.cells[~ours],
    }
    lacking = ["contributors", "project", "spatial", "temporal"]
    lacking = [key for key in lacking if key not in package.descriptor]
    if package.path("deployments").is_file():
        tables["deployments"] = package.sheet("deployments").cells
    else:
        lacking.append("deployments.csv")
    if lacking:
        message = f"{package.file} has no {', '.join(lacking)}: neither it nor the result is valid."
        log.warning("%s", printable(message))

    rows = pd.Index(media["mediaID"]).get_indexer(photos["mediaID"])
    photos.refuse(rows < 0, "mediaID", f"is not in {media.file.name}. Correct it.")
    frames = pd.DataFrame({name: media[name] for name in ("mediaID", "deploymentID", "timestamp")})
    return package.descriptor, tables, frames.iloc[rows].set_axis(photos["image"])


def _from_table(photos: Sheet) -> tuple[dict[str, Any], _Tables, pd.DataFrame]:
    """As `_from_package`, for a table that says where and when its photos were taken."""
    _check_table(photos)
    paths = photos["image"].str.replace("\\", "/").str.removeprefix("./")
    allowed = paths.map(stays_inside) & ~paths.str.contains(r"^[.~]|\.\.")
    reason = "is no path down from the table's folder, as Camtrap DP needs. Move the table up."
    photos.refuse(~allowed, "image", reason)
    times = [pd.Timestamp(text).replace(microsecond=0) for text in photos["timestamp"]]
    media = pd.DataFrame(
        {
            "mediaID": [hashlib.sha256(path.encode()).hexdigest()[:16] for path in paths],
            "deploymentID": photos["deploymentID"],
            "timestamp": [time.isoformat() for time in times],
            "filePath": paths,
            "filePublic": "false",
            "fileMediatype": [mimetypes.guess_type(path)[0] or "image/jpeg" for path in paths],
        }
    )
    placed = media.assign(**{name: photos.numbers(name) for name in ("latitude", "longitude")})
    in_order = placed.iloc[seconds(photos, "timestamp").argsort()]
    deployments = in_order.groupby("deploymentID", as_index=False).agg(
        latitude=("latitude", "first"),
        longitude=("longitude", "first"),
        deploymentStart=("timestamp", "first"),
        deploymentEnd=("timestamp", "last"),
    )
    log.warning(
        "A table does not say who ran the project or how. The package's contributors and project "
        "are stand-ins, and each deployment runs from its first photo to its last: correct them "
        "before you publish it or compute trap effort."
    )
    (south, north), (west, east) = (
        placed[name].agg(["min", "max"]).tolist() for name in ("latitude", "longitude")
    )
    ring = [[west, south], [east, south], [east, north], [west, north], [west, south]]
    descriptor = {
        "contributors": [{"title": CLASSIFIER, "role": "contributor"}],
        "project": {
            "title": photos.file.stem,
            "samplingDesign": "opportunistic",
            "captureMethod": ["activityDetection"],
            "individualAnimals": False,
        },
        "spatial": {"type": "Polygon", "coordinates": [ring]},
        "temporal": {"start": f"{min(times):%Y-%m-%d}", "end": f"{max(times):%Y-%m-%d}"},
    }
    tables = {"deployments": deployments, "media": media, "observations": pd.DataFrame()}
    return descriptor, tables, media.set_axis(photos["image"])


def _check_table(photos: Sheet) -> None:
    if lacking := [name for name in _NEEDED if not photos.has(name)]:
        raise _lacking(lacking)
    if photos.cells.empty:
        raise _lacking(["path"])
    photos.refuse(
        photos["deploymentID"] == "", "deploymentID", "is blank. Name the camera's place."
    )
    zoned = photos["timestamp"].str.contains(r":\d\d(?:\.\d+)? ?(?:Z|[+-]\d\d:?\d\d)$")
    reason = "has no time zone, which Camtrap DP needs. Write it as 2024-05-01T10:00:00+02:00."
    photos.refuse(~zoned, "timestamp", reason)
    seconds(photos, "timestamp")
    for name, most in (("latitude", 90), ("longitude", 180)):
        photos.refuse(~(photos.numbers(name).abs() <= most), name, "is not in degrees. Correct it.")
