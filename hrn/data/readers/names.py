"""Names that do not mean what they seem to: placeholders, bare epithets and SpeciesNet's labels.

Each function takes distinct labels and returns as many, in the same order.
"""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache

from hrn.taxonomy import NodePath, name_key

_RANKS = "domain kingdom phylum division class order family tribe genus species"
RANKS = [prefix + rank for rank in _RANKS.split() for prefix in ("super", "", "sub", "infra")]
"""Coarse to fine."""

_BLANK = re.compile(r"#?n ?a|<na>|nan|null|none|nil|#\w+[!?]|\\n")
"""What programs write for an empty cell."""
_UNIDENTIFIED = (
    r"unk|unkn|unknown|unid|unident|unidentified|unidentifiable|undetermined|undet|indet"
    r"|indeterminate|unclassified|unassigned|unspecified|unlabell?ed|unsorted|unsure|uncertain"
)
_PLACEHOLDER = re.compile(
    rf"{_BLANK.pattern}|tb[acd]|to ?do|spp?\.?|no (cv result|id|label)|.*\?"
    r"|not (classified|identified|determined|assigned|known|sure|available|applicable)"
    rf"|({_UNIDENTIFIED})\b.*"  # unidentified crow
    rf"|.+ \(?({_UNIDENTIFIED})\.?( species)?\)?"  # Corvidae indet.
    r"|\D+ \(?(spp?\.?|spec\.)\)?"  # Corvus sp., but not 747-SP
    r"|(.+ )?cf[. ]+[^\W\d]{3}.*"  # Corvus cf. corax, but not CF-18
)
_HIGHER_TAXON = re.compile(r"\w+(idae|inae|oidea|aceae|ales|iformes|ptera)")
_BINOMIAL = re.compile(r"([A-Z][a-z]+) [a-z][a-z.-]+( .*)?")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_SCIENTIFIC_HEADERS = {"scientificname", "latinname", "latin", "binomial", "taxon", "taxonname"}


def is_placeholder(name: str) -> bool:
    """Whether a name says that the photo was not identified: `NA`, `unknown`, `Corvus sp.`."""
    return bool(_PLACEHOLDER.fullmatch(name_key(name)))


def is_higher_taxon(name: str) -> bool:
    """Whether a name ends as those of families and orders do."""
    return bool(_HIGHER_TAXON.fullmatch(name_key(name)))


def trim(path: Sequence[str]) -> NodePath:
    """A path without the blanks at its end."""
    return tuple(path[: max((at + 1 for at, name in enumerate(path) if name), default=0)])


def _rank(level: str) -> str:
    """`genus`, for `Genus` and `taxon_genus_name` alike."""
    return name_key(level).replace(" ", "").removeprefix("taxon").removesuffix("name")


def from_speciesnet(paths: list[NodePath]) -> tuple[list[NodePath], list[str]] | None:
    """The paths and levels in `id;class;order;family;genus;epithet;common name`, if all are so."""
    named = [path for path in paths if path and not is_placeholder(path[0])]
    if not named or not all(len(path) == 7 and _UUID.fullmatch(path[0]) for path in named):
        return None
    # With no rank, the common name is a class such as `blank`. `animal` would rival every other.
    lineages = [trim(path[1:6]) or trim(path[6:]) for path in paths]
    levels = ["class", "order", "family", "genus", "species"]
    return [() if path == ("animal",) else path for path in lineages], levels


def with_binomials(paths: list[NodePath], levels: Sequence[str]) -> list[NodePath]:
    """Put the genus before each species, if that level holds bare epithets such as `major`."""
    ranks = list(map(_rank, levels))
    at = next((at for at, rank in enumerate(ranks) if rank in ("species", "specificepithet")), 0)
    if "genus" not in ranks[:at]:
        return paths
    genus = ranks.index("genus")
    named = [path for path in paths if any(path[at : at + 1]) and not is_placeholder(path[at])]
    bare = [path for path in named if path[at].islower() and path[genus]]
    bare = [path for path in bare if not path[at].startswith(f"{path[genus].lower()} ")]
    if 2 * sum(len(name_key(path[at]).split()) == 1 for path in bare) <= len(named):
        return paths
    joined = {path: (*path[:at], f"{path[genus]} {path[at]}", *path[at + 1 :]) for path in bare}
    return [joined.get(path, path) for path in paths]


def with_genera(paths: list[NodePath], level: str) -> list[NodePath] | None:
    """Genus and species, if one column mixes the two ranks: `Ardea` beside `Ardea alba`.

    A `Fox` is no parent of the `Fox squirrel`, so the header or an `sp.` must show that the names
    are scientific.
    """
    names = {path[0] for path in paths if path}
    genus = {name: match[1] for name in names if (match := _BINOMIAL.fullmatch(name))}
    genus = {name: first for name, first in genus.items() if not is_placeholder(first)}
    coarse = {first for name, first in genus.items() if is_placeholder(name)}
    if name_key(level).replace(" ", "") in _SCIENTIFIC_HEADERS:
        coarse |= names
    if coarse.isdisjoint(first for name, first in genus.items() if not is_placeholder(name)):
        return None
    return [(genus[path[0]], *path) if path and path[0] in genus else path for path in paths]


def without_placeholders(
    paths: list[NodePath], levels: Sequence[str], is_class: Callable[[NodePath], bool]
) -> tuple[list[NodePath], list[list[str]]]:
    """The labels as far as they identify the photo, and the names that each one lost.

    A placeholder stays where `is_class` says so of the path to it, or named classes lie below it.
    """
    key, placeholder = cache(name_key), cache(is_placeholder)
    ranks = {at for at, level in enumerate(levels) if _rank(level) in RANKS[1:]}

    def keyed(path: NodePath) -> NodePath:
        return tuple(map(key, path))

    def doubtful(path: NodePath) -> bool:
        # A family's name given again as the species. An A380 is a real model of the family A380.
        repeated = key(path[-1]) in keyed(path[:-1]) and (
            {len(path) - 2, len(path) - 1} <= ranks or is_higher_taxon(path[-1])
        )
        return repeated or placeholder(path[-1])

    prefixes = {path[:depth] for path in paths for depth in range(1, len(path) + 1)}
    suspects = {path for path in prefixes if path[-1] and doubtful(path) and not is_class(path)}
    # `unknown sticks` and `unknown blobs` are classes of `unknown`; a lone `unknown crow` is not.
    kinds = {
        keyed(path)
        for path in suspects
        if len(path) > 1 and placeholder(path[-2]) and key(path[-1]).startswith(f"{key(path[-2])} ")
    }
    siblings = Counter(path[:-1] for path in kinds)
    suspects = {p for p in suspects if keyed(p) not in kinds or siblings[keyed(p[:-1])] == 1}
    named = {keyed(path) for path in prefixes - suspects if path[-1]}
    parents = {path[:depth] for path in named for depth in range(1, len(path))}
    dropped = {p for p in suspects if keyed(p) not in parents or _BLANK.fullmatch(key(p[-1]))}

    def replacement(path: NodePath) -> str:
        """A blank, or `Corvidae` for `Corvidae indet.` where that is a class in the same place."""
        *above, name = path
        stem = (*above, re.sub(r"[\s_]+(cf[. ].*|\S+)$", "", name))
        known = stem != path and not doubtful(stem) and (keyed(stem) in named or is_class(stem))
        return stem[-1] if known else ""

    cleaned, lost = [], []
    for path in paths:
        cut = {
            at: replacement(path[: at + 1]) for at in range(len(path)) if path[: at + 1] in dropped
        }
        cleaned.append(trim([cut.get(at, name) for at, name in enumerate(path)]))
        lost.append([path[at] for at in cut])
    return cleaned, lost
