"""Camtrap DP: a data package of camera deployments, their media, and observations of those."""

import shutil
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath
from typing import Any, NotRequired, Self, TypedDict

import numpy as np
import pandas as pd

from hrn.data.exports.containers import entries, plain_fields, read_json
from hrn.data.exports.export import BOX, RANKS, Export, Sheet, assemble, box_cells
from hrn.data.exports.megadetector import THRESHOLD
from hrn.data.outputs import replacing_own
from hrn.data.problems import some
from hrn.data.sheets.reading import read_sheet
from hrn.data.similarity import bursts
from hrn.errors import HrnError
from hrn.limits import enforce

FORMAT = "a Camtrap DP package"
DESCRIPTOR = "datapackage.json"
BBOX = ["bboxX", "bboxY", "bboxWidth", "bboxHeight"]

_IDENTIFIED = ["animal", "human", "vehicle", "blank"]
_LEVELS = ["type", *RANKS]


class _Resource(TypedDict):
    name: str
    path: NotRequired[str | list[str]]


@dataclass(frozen=True)
class Package:
    """A package's tables, which are read when asked for."""

    file: Path
    """The descriptor's, which need not exist."""
    base: Path
    descriptor: dict[str, Any]
    """Empty if there are only tables."""

    @classmethod
    def around(cls, sheet: Sheet) -> Self:
        """The package that one of its tables lies in."""
        file = sheet.file.with_name(DESCRIPTOR)
        descriptor = read_json(file) if file.is_file() else {}
        return cls(file, sheet.base, descriptor if recognises(descriptor) else {})

    @property
    def folder(self) -> Path:
        return self.file.parent

    def path(self, name: str) -> Path:
        """The file of a table."""
        paths = {entry["name"]: entry.get("path") for entry in self._resources()}
        path = paths.get(name) or f"{name}.csv"
        if not isinstance(path, str) or not stays_inside(path):
            raise HrnError(
                f"{self.file}: the path of '{name}' is not one file inside the package, but "
                f"'{path}'. Put the table in the package's folder, and give its name there."
            )
        return self.folder / path

    def sheet(self, name: str) -> Sheet:
        """A table. A package that nobody has looked at yet has no rows of observations."""
        path = self.path(name)
        if name == "observations" and _lacks_rows(path):
            return Sheet(pd.DataFrame({"observationType": []}, dtype="str"), path, self.base)
        return Sheet(read_sheet(path), path, self.base)

    def records(self, key: str) -> Sheet:
        """A list in the descriptor, such as `taxonomic`, as a table."""
        found = entries(self.descriptor.get(key) or [], dict[str, Any], f"{self.file}, {key}")
        return Sheet(plain_fields(list(found)), self.file, self.base)

    def copy(self, folder: Path, leaving_out: Collection[str] = ()) -> None:
        """Copy the resources' files to another folder, but for those of some names."""
        for resource in self._resources():
            path = resource.get("path")
            if resource["name"] in leaving_out or not isinstance(path, str):
                continue
            file = (self.folder / path).resolve()
            if stays_inside(path) and file.is_relative_to(self.folder.resolve()) and file.is_file():
                with replacing_own(folder / path) as partial:
                    shutil.copyfile(file, partial)

    def _resources(self) -> Iterable[_Resource]:
        return entries(self.descriptor.get("resources", []), _Resource, f"{self.file}, resources")


def _lacks_rows(path: Path) -> bool:
    if not path.is_file() or path.stat().st_size > 10_000:
        return False
    return len(path.read_bytes().strip().splitlines()) < 2


def stays_inside(path: str) -> bool:
    """Whether a path is relative and never leads upward, as a data package's must be."""
    parsed = PureWindowsPath(path)
    return not parsed.anchor and ".." not in parsed.parts and "://" not in path


def recognises(document: Any) -> bool:
    resources = document.get("resources") if isinstance(document, dict) else None
    return isinstance(resources, list) and any(
        isinstance(entry, dict) and entry.get("name") == "media" for entry in resources
    )


def adapt_json(document: Any, file: Path, base: Path) -> Export | None:
    if not recognises(document):
        return None
    package = Package(file, base, document)
    return _join(package, package.sheet("media"), package.sheet("observations"))


def adapt(sheet: Sheet) -> Export | None:
    """Either of the two tables stands for its package. They may also come joined."""
    observed, filed = sheet.has("observationType", "deploymentID"), sheet.has("filePath", "mediaID")
    if not observed and not (filed and sheet.has("deploymentID", "fileMediatype")):
        return None
    package = Package.around(sheet)
    if not observed:
        known = package.path("observations").is_file()
        return _join(package, sheet, package.sheet("observations")) if known else None
    if sheet.has("filePath") or sheet.has("image"):
        sheet = replace(sheet, cells=sheet.cells.assign(mediaID=sheet.photos("filePath")))
        return _join(package, sheet.select(~sheet["mediaID"].duplicated()), sheet)
    return _join(package, package.sheet("media"), sheet)


def _join(package: Package, media: Sheet, observations: Sheet) -> Export:
    """A sample per box, or per photo without one, under `animal`, `blank`, `human` or `vehicle`."""
    media.require("mediaID", "deploymentID", *[] if media.has("image") else ["filePath"])
    media.refuse(media["mediaID"].duplicated(), "mediaID", "is also an earlier row's. Correct it.")
    of_frame = observations["mediaID"] != ""
    of_frame &= observations["observationLevel"].str.lower() != "event"
    labels = _labels(observations, package.records("taxonomic"), of_frame)
    row, frame = _coverage(media, observations, of_frame)
    labels = labels.iloc[row].set_axis(media.cells.index[frame])
    events = labels["event"][labels["event"] != ""]
    unseen = media.select(~media.cells.index.isin(labels.index[labels["type"] != ""]))
    events = pd.concat([events, _bursts(unseen)])

    licenses, contributors = package.records("licenses"), package.records("contributors")
    still = media["fileMediatype"].str.lower().str.match("image|$")
    photos = pd.DataFrame(
        {
            "image": media.photos("filePath").where(still, ""),
            "observation": events[~events.index.duplicated()],
            "group": media["deploymentID"],
            "license": "; ".join(licenses.first("name", "path")[licenses["scope"] == "media"]),
            "author": "; ".join(contributors["title"][contributors["role"] == "rightsHolder"]),
        },
        media.cells.index,
    )
    samples = photos.join(_prevailing(labels)[[*_LEVELS, *BOX, "guess"]])
    return assemble(FORMAT, media, samples, _LEVELS, notes=_unplaced(labels))


def _labels(observations: Sheet, taxa: Sheet, of_frame: pd.Series) -> pd.DataFrame:
    """Each observation's label, box and event, and how it counts among a frame's others.

    The lowest `precedence` wins: a person's word on a box, then on the frame, then on its event.
    `unnamed` marks an animal's box that no person has named.
    """
    observations.require("observationType")
    kind = observations["observationType"].str.lower()
    known = [*_IDENTIFIED, "unknown", "unclassified"]
    reason = f"is none of {', '.join(known)}. Correct it."
    observations.refuse(~kind.isin([*known, ""]), "observationType", reason)
    boxes = np.column_stack([observations.numbers(side) for side in BBOX])
    for side, beyond in zip(BBOX, (boxes > 2).T, strict=True):
        observations.refuse(beyond, side, "is no fraction of the frame. Convert it.")
    for side, lacking in zip(BBOX, np.isnan(boxes).T, strict=True):
        reason = "is blank in a box. Fill in all four sides, or none."
        observations.refuse(lacking & ~np.isnan(boxes).all(axis=1), side, reason)
    machine = observations["classificationMethod"].str.lower() == "machine"
    name = observations["scientificName"].where(~machine & (kind == "animal"), "")

    labels = _lineages(name.unique(), taxa).loc[name].set_axis(name.index)
    labels["type"] = kind.where(kind.isin(_IDENTIFIED) & ~machine, "")
    labels["guess"] = machine & kind.isin(_IDENTIFIED)
    labels["event"] = observations.first("eventID", "sequenceID")
    labels[BOX] = box_cells(boxes, labels.index)
    typed, boxed = labels["type"] != "", labels[BOX[0]] != ""
    named = typed & ((kind != "animal") | (name != ""))
    ranked = [named & boxed, named & of_frame, named, typed]
    labels["precedence"] = np.select(ranked, range(len(ranked)), len(ranked))
    faint = machine & (observations.numbers("classificationProbability") < THRESHOLD)
    labels["unnamed"] = boxed & of_frame & (kind == "animal") & ~named & ~faint
    return labels


def _prevailing(labels: pd.DataFrame) -> pd.DataFrame:
    """The labels that count, of those indexed by frame. Unnamed boxes take their frame's."""
    best = labels[labels["precedence"] == labels["precedence"].groupby(level=0).transform("min")]
    whole = best["precedence"] > 0
    best.loc[whole, BOX] = ""
    detected = labels.loc[labels["unnamed"], BOX]
    passed_on = whole & best["type"].isin(["animal", ""]) & best.index.isin(detected.index)
    return pd.concat([best[~passed_on], best[passed_on].drop(columns=BOX).join(detected)])


def _coverage(
    media: Sheet, observations: Sheet, of_frame: pd.Series
) -> tuple[np.ndarray, np.ndarray]:
    """The positions of each observation and of each medium that it covers, pair by pair."""
    frame = pd.Index(media["mediaID"]).get_indexer(observations["mediaID"])
    reason = f"is not in {media.file.name}. Correct or remove the row."
    observations.refuse(of_frame & (frame < 0), "mediaID", reason)
    pairs = [(np.flatnonzero(frame >= 0), frame[frame >= 0])]

    timed = ~of_frame & (observations["eventStart"] != "") & (observations["eventEnd"] != "")
    if timed.any():
        events = observations.select(timed)
        cameras, names = pd.factorize(media["deploymentID"])
        # One sorted key for deployment and time: complex numbers sort by their real part first.
        keys = cameras + 1j * seconds(media, "timestamp")
        order = np.argsort(keys, kind="stable")
        camera = names.get_indexer(events["deploymentID"])
        start = np.searchsorted(keys[order], camera + 1j * seconds(events, "eventStart"), "left")
        end = np.searchsorted(keys[order], camera + 1j * seconds(events, "eventEnd"), "right")
        counts = (end - start).clip(0)
        enforce("rows", int(counts.sum()), f"{observations.file}, with a row per frame,")
        within = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
        pairs.append((np.flatnonzero(timed).repeat(counts), order[start.repeat(counts) + within]))

    # An event with no times covers the frames that name it, or whose own observations do.
    event = observations.first("eventID", "sequenceID").array
    own = pd.Series(np.arange(len(media.cells)), media.first("eventID", "sequenceID").array)
    members = pd.concat([own, pd.Series(pairs[0][1], event[pairs[0][0]])])
    members = members[members.index != ""].drop_duplicates()
    untimed = np.flatnonzero(~of_frame & ~timed & (event != ""))
    named = pd.DataFrame({"row": untimed}, event[untimed]).join(
        members.rename("frame"), how="inner"
    )
    pairs.append((named["row"].to_numpy(), named["frame"].to_numpy()))
    rows, frames = map(np.concatenate, zip(*pairs, strict=True))
    return rows, frames


def _bursts(media: Sheet) -> pd.Series:
    """An event for frames that nobody has looked at yet: the `mediaID` that starts their burst."""
    first = bursts(pd.factorize(media["deploymentID"])[0], _seconds(media["timestamp"]))
    return ("burst " + media["mediaID"].iloc[first]).set_axis(media.cells.index)


def seconds(sheet: Sheet, column: str) -> np.ndarray:
    """A column of ISO 8601 times as seconds since 1970. A time with no zone counts as UTC."""
    sheet.require(column)
    times = _seconds(sheet[column])
    sheet.refuse(np.isnan(times), column, "is not a time such as 2024-05-01T10:00:00Z. Correct it.")
    return times


def _seconds(cells: pd.Series) -> np.ndarray:
    times = pd.to_datetime(cells, format="ISO8601", utc=True, errors="coerce")
    return (times - pd.Timestamp(0, tz="UTC")).dt.total_seconds().to_numpy()


def _lineages(names: Iterable[str], taxa: Sheet) -> pd.DataFrame:
    """Each name at its rank, under the parents that the package or the name itself gives."""
    listed = pd.DataFrame({key: taxa[key] for key in ("taxonRank", *RANKS[:-1])})
    listed = dict(zip(taxa["scientificName"], listed.to_dict("records"), strict=True))
    lineages = {}
    for name in names:
        lineage, words = listed.get(name, {}) if name else {}, name.split()
        rank = lineage.get("taxonRank", "").lower()
        if rank not in RANKS:
            # A subspecies stays apart from its species, as dogs must from wolves.
            rank = "species" if len(words) > 1 else "genus"
        if rank == "species":
            lineage = lineage | {"genus": lineage.get("genus") or words[0]}
        above = RANKS[: RANKS.index(rank)]
        lineages[name] = {parent: lineage.get(parent, "") for parent in above} | {rank: name}
    table = pd.DataFrame(lineages.values(), list(lineages), RANKS)
    return table.astype("str").fillna("")


def _unplaced(labels: pd.DataFrame) -> list[str]:
    """A note on the higher taxa that may hold genera which the package does not place."""
    lineages = labels[RANKS].drop_duplicates().to_numpy().tolist()
    higher = [[*filter(None, path)][-1] for path in lineages if any(path) and not any(path[-2:])]
    if not higher or not any(any(path[-2:]) and not any(path[:-2]) for path in lineages):
        return []
    return [
        f"The package does not say which species belong to {some(higher)}, so these count as "
        "classes of their own. `hrn tree --lookup` makes a --taxonomy that joins them up."
    ]
