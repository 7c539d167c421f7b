"""`lookup`: a taxonomy for scientific names, from GBIF's backbone."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import urlencode

import pandas as pd
from pydantic import BaseModel, ValidationError

from hrn.data.exports import announce, open_source
from hrn.data.exports.export import FRAME_TYPES, RANKS, Export, Sheet
from hrn.data.network import Client, NetworkError
from hrn.data.readers.taxonomies import LOOKUP_COLUMNS, read_names
from hrn.errors import HrnError, printable
from hrn.files import cache_dir, user_path, write_text
from hrn.progress import log, track

GBIF = "https://api.gbif.org"
MOST_NAMES = 50_000

_NAME_HEADERS = [
    "scientific_name",
    "sci_name",
    "latin_name",
    *RANKS[::-1],
    "taxon",
    "name",
    "label",
]
_MOST_SHOWN = 50


class _Taxon(BaseModel):
    name: str
    rank: str
    canonicalName: str = ""
    status: str = ""

    def __str__(self) -> str:
        return self.canonicalName or self.name


class _Diagnostics(BaseModel):
    matchType: str
    note: str = ""


class _Match(BaseModel):
    """GBIF's answer, as far as it is used."""

    diagnostics: _Diagnostics
    usage: _Taxon | None = None
    acceptedUsage: _Taxon | None = None
    synonym: bool = False
    classification: list[_Taxon] = []


def lookup(names: str | Path | Iterable[str], *, kingdom: str | None = None) -> pd.DataFrame:
    """Place scientific names, given as a list or in a text file, a table or an export.

    Returns a row per name: a column per rank, then `query`, GBIF's `match` and its `gbif_name`.
    Only exact matches are placed, and a synonym keeps its spelling so that labels still fit. The
    others have blank ranks, and are logged as warnings. `kingdom` tells homonyms apart.
    """
    queries, typed = _read_queries(names)
    if not queries:
        raise HrnError("There is no name to look up. List scientific names, one on each line.")
    if len(queries) > MOST_NAMES:
        raise HrnError(f"hrn looks up at most {MOST_NAMES:,} names, not {len(queries):,}.")
    frames = [name for name in queries if name.lower() in FRAME_TYPES and " " not in name]
    taxa = [name for name in queries if name not in frames]
    kingdom = kingdom or ("Animalia" if typed else None)
    with Client(allow_private=True) as client:
        matches = client.map(lambda name: _match(client, name, kingdom), taxa)
        rows = list(map(_place, track(matches, "Looking up", len(taxa)), taxa))

    table = pd.DataFrame(rows, columns=[*RANKS, *LOOKUP_COLUMNS], dtype="str").fillna("")
    _report(table)
    levels = [rank for rank in RANKS if (table[rank] != "").any()]
    if not levels:
        raise HrnError("GBIF placed none of the names. It knows only scientific ones.")
    if typed:  # as Camtrap DP's labels start
        table["type"] = (table[levels] != "").any(axis=1).map({True: "animal", False: ""})
        levels.insert(0, "type")
    others = pd.DataFrame({levels[0]: frames, "query": frames, "match": "no taxon"}, dtype="str")
    return pd.concat([table, others], ignore_index=True)[[*levels, *LOOKUP_COLUMNS]].fillna("")


def _read_queries(names: str | Path | Iterable[str]) -> tuple[list[str], bool]:
    """The distinct names, and whether they stand under a level `type`."""
    typed = False
    if isinstance(names, str | Path):
        path = user_path(names)
        source = read_names(path) or open_source(path)
        if isinstance(source, Export):
            announce(source, path)
            typed = source.levels[0] == "type"
            labels = Sheet(source.table, source.file, source.base)
            names = labels.first(*source.levels[::-1]).replace("animal", "").unique()
        elif isinstance(source, Sheet):
            headers = list(filter(source.has, _NAME_HEADERS))
            if not headers and source.cells.shape[1] > 1:
                raise HrnError(f"{path} has no column of names. Head it 'scientific_name'.")
            names = source.first(*headers or source.cells.columns).unique()
        else:
            names = source or [entry.name for entry in sorted(path.glob("[!.]*")) if entry.is_dir()]
    assert isinstance(names, Iterable)
    tidy = (" ".join(name.replace("_", " ").split()) for name in names if isinstance(name, str))
    return list(dict.fromkeys(filter(None, tidy))), typed


def _match(client: Client, name: str, kingdom: str | None) -> _Match:
    """GBIF's answer for a name, from the cache if it has been asked before."""
    query = urlencode({"scientificName": name} | ({"kingdom": kingdom} if kingdom else {}))
    service = os.environ.get("HRN_GBIF_URL", GBIF).rstrip("/")
    url = f"{service}/v2/species/match?{query}"
    cached = cache_dir() / "gbif" / f"{hashlib.sha256(url.encode()).hexdigest()[:32]}.json"
    try:
        return _Match.model_validate_json(cached.read_bytes())
    except (FileNotFoundError, ValidationError):
        pass
    try:
        match = _Match.model_validate_json(client.read(url, 10**6))
    except (NetworkError, ValidationError) as error:
        cause = error if isinstance(error, NetworkError) else "its answer is not a match"
        raise HrnError(
            f"Could not look up '{name}' at {service}: {cause}. Check the connection and run the "
            "command again; the answers so far are kept."
        ) from error
    write_text(cached, match.model_dump_json())
    return match


def _place(match: _Match, name: str) -> dict[str, str]:
    """A name's row of the table."""
    usage, kind = match.usage, match.diagnostics.matchType
    row = {"query": name, "gbif_name": str(usage or "")}
    if "multiple equal matches" in match.diagnostics.note.lower():
        return row | {"match": "ambiguous"}
    if usage is None or kind != "EXACT":
        word = "none" if usage is None else "higher rank" if kind == "HIGHERRANK" else "fuzzy"
        return row | {"match": word}
    lineage = {taxon.rank.lower(): str(taxon) for taxon in match.classification}
    rank = usage.rank.lower()
    rank = "species" if rank in ("subspecies", "variety", "form", "infraspecific_name") else rank
    if rank not in RANKS:
        parent = next(filter(None, map(lineage.get, RANKS[::-1])), "")
        above = {name: lineage.get(name, "") for name in RANKS}
        return row | above | {"match": "other rank", "gbif_name": parent}
    row["match"] = "doubtful" if usage.status == "DOUBTFUL" else "exact"
    if match.synonym:
        row |= {"match": "synonym", "gbif_name": str(match.acceptedUsage or lineage.get(rank, ""))}
        lineage["genus"] = str(usage).split()[0]
    above = {name: lineage.get(name, "") for name in RANKS[: RANKS.index(rank)]}
    return row | above | {rank: name}


def _report(table: pd.DataFrame) -> None:
    advice = {
        "synonym": "is a synonym of '{}', and is kept as you wrote it.",
        "doubtful": "is placed, but GBIF marks the name as doubtful.",
        "fuzzy": "is left out: GBIF has no such name. Did you mean '{}'?",
        "higher rank": "is left out: GBIF knows only '{}', above it.",
        "other rank": "has a rank that is no level of the tree, and stands for '{}' above it.",
        "ambiguous": "is left out: several taxa have this name. Try --kingdom.",
        "none": "is left out: GBIF has no such name.",
    }
    doubts = table[table["match"] != "exact"]
    for name, match, other in doubts[LOOKUP_COLUMNS].head(_MOST_SHOWN).itertuples(index=False):
        log.warning("%s", printable(f"'{name}' {advice[match].format(other)}"))
    if len(doubts) > _MOST_SHOWN:
        log.warning(
            "The table's column 'match' shows %d more such names.", len(doubts) - _MOST_SHOWN
        )
