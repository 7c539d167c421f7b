"""Camtrap DP: a data package of camera deployments, their media, and observations of those."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath
from typing import Any, NotRequired, Self, TypedDict

import numpy as np
import pandas as pd

from hrn.data.exports.containers import entries, plain_fields, read_json
from hrn.data.exports.export import BOX, RANKS, Export, Sheet, assemble, box_cells
from hrn.data.exports.megadetector import THRESHOLD
from hrn.data.problems import some
from hrn.data.sheets.reading import read_sheet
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
        where = f"{self.file}, resources"
        resources = entries(self.descriptor.get("resources", []), _Resource, where)
        path = next((entry.get("path") for entry in resources if entry["name"] == name), None)
        path = path or f"{name}.csv"
        if not isinstance(path, str) or not stays_inside(path):
            raise HrnError(
                f"{where}: the path of '{name}' is not one file inside the package, but '{path}'. "
                "Put the table in the package's folder, and give its name there."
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
    """A sample per box, or per photo that has none, under `animal`, `blank`, `human` or `vehicle`.

    A person's word on a frame outranks their word on its event. A box that only a machine has
    judged takes the frame's label.
    """
    media.require("mediaID", "deploymentID", *[] if media.has("image") else ["filePath"])
    observations.require("observationType")
    media.refuse(media["mediaID"].duplicated(), "mediaID", "is also an earlier row's. Correct it.")
    kind = observations["observationType"].str.lower()
    known = [*_IDENTIFIED, "unknown", "unclassified", ""]
    reason = f"is none of {', '.join(known[:-1])}. Correct it."
    observations.refuse(~kind.isin(known), "observationType", reason)
    machine = observations["classificationMethod"].str.lower() == "machine"
    name = observations["scientificName"].where(~machine & (kind == "animal"), "")
    lineages = _lineages(name.unique(), package.records("taxonomic"))

    rows = lineages.loc[name].set_axis(name.index)
    rows["type"] = kind.where(kind.isin(_IDENTIFIED) & ~machine, "")
    rows["guess"] = machine & kind.isin(_IDENTIFIED)
    boxes = np.column_stack([observations.numbers(side) for side in BBOX])
    for side, beyond in zip(BBOX, (boxes > 2).T, strict=True):
        observations.refuse(pd.Series(beyond), side, "is no fraction of the frame. Convert it.")
    rows[BOX] = box_cells(boxes, rows.index)
    faint = machine & (observations.numbers("classificationProbability") < THRESHOLD)
    settled = (rows["type"] != "") & ((kind != "animal") | (name != ""))
    rows["open"] = ~settled & (rows[BOX[0]] != "") & (kind == "animal") & ~faint
    rows["event"] = observations.first("eventID", "sequenceID")
    # Of the rows that cover a frame, only those of the best precedence count.
    of_frame = observations["mediaID"] != ""
    of_frame &= observations["observationLevel"].str.lower() != "event"
    ranked = [settled & (rows[BOX[0]] != ""), settled & of_frame, settled, rows["type"] != ""]
    rows["precedence"] = np.select(ranked, range(len(ranked)), len(ranked))
    rows.loc[rows["precedence"] > 0, "open"] &= of_frame

    row, frame = _coverage(media, observations, of_frame)
    rows = rows.iloc[row].set_axis(media.cells.index[frame])
    events = rows["event"][rows["event"] != ""]
    best = rows[rows["precedence"] == rows["precedence"].groupby(level=0).transform("min")].copy()
    best.loc[best["precedence"] > 0, BOX] = ""
    free = (best["precedence"] > 0) & best["type"].isin(["animal", ""])
    detected = rows.loc[rows["open"], BOX]
    free &= best.index.isin(detected.index)
    found = pd.concat([best[~free], best[free].drop(columns=BOX).join(detected)])

    licenses = package.records("licenses")
    contributors = package.records("contributors")
    terms = licenses.first("name", "path")[licenses["scope"] == "media"]
    holders = contributors["title"][contributors["role"] == "rightsHolder"]
    still = media["fileMediatype"].str.lower().str.match("image|$")
    photos = pd.DataFrame(
        {
            "image": media.photos("filePath").where(still, ""),
            "observation": events[~events.index.duplicated()],
            "group": media["deploymentID"],
            "license": "; ".join(terms),
            "author": "; ".join(holders),
        },
        media.cells.index,
    )
    samples = photos.join(found[[*_LEVELS, *BOX, "guess"]])
    samples = samples.assign(guess=samples["guess"].eq(True)).fillna("")
    return assemble(FORMAT, media, samples, _LEVELS, notes=_unplaced(lineages))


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


def seconds(sheet: Sheet, column: str) -> np.ndarray:
    """A column of ISO 8601 times as seconds since 1970. A time with no zone counts as UTC."""
    sheet.require(column)
    times = pd.to_datetime(sheet[column], format="ISO8601", utc=True, errors="coerce")
    sheet.refuse(times.isna(), column, "is not a time such as 2024-05-01T10:00:00Z. Correct it.")
    return (times - pd.Timestamp(0, tz="UTC")).dt.total_seconds().to_numpy()


def _lineages(names: Iterable[str], taxa: Sheet) -> pd.DataFrame:
    """Each name at its rank, under the parents that the package or the name itself gives."""
    listed = pd.DataFrame({key: taxa[key] for key in ("taxonRank", *RANKS[:-1])})
    listed = dict(zip(taxa["scientificName"], listed.to_dict("records"), strict=True))
    lineages = {}
    for name in names:
        lineage = listed.get(name, {})
        rank = lineage.get("taxonRank", "").lower()
        if rank not in RANKS:
            # A subspecies stays apart from its species, as dogs must from wolves.
            rank = "species" if " " in name else "genus"
        if rank == "species":
            lineage = lineage | {"genus": lineage.get("genus") or name.split()[0]}
        above = RANKS[: RANKS.index(rank)]
        lineages[name] = {parent: lineage.get(parent, "") for parent in above} | {rank: name}
    table = pd.DataFrame(lineages.values(), list(lineages), RANKS)
    return table.astype("str").fillna("")


def _unplaced(lineages: pd.DataFrame) -> list[str]:
    """A note on the higher taxa that may hold genera which the package does not place."""
    higher = lineages.index[(lineages["genus"] == "") & (lineages.index != "")]
    if higher.empty or not (lineages[RANKS[:-2]] == "").all(axis=1).drop("", errors="ignore").any():
        return []
    return [
        f"The package does not say which species belong to {some(list(higher))}, so these count "
        "as classes of their own. `hrn tree --lookup` makes a --taxonomy that joins them up."
    ]
