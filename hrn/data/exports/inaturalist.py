"""iNaturalist's CSV export: a row per observation, with the address of its first photo."""

import pandas as pd

from hrn.data.exports.export import RANKS, Export, Sheet, assemble

_BINOMIAL = r"^([A-Z][a-z]+ [a-z][a-z-]+)( [a-z][a-z.-]+)*$"
_OWN_COLUMNS = ["taxon_id", "quality_grade", "user_login"]


def adapt(sheet: Sheet) -> Export | None:
    """Labels are the principal ranks. Others, such as tribe, are blank in most lineages."""
    ranks = [rank for rank in RANKS if sheet.has(f"taxon_{rank}_name")]
    signs = [sheet.has("image_url"), sheet.has("scientific_name"), bool(ranks)]
    if sum(signs) < 2 or not (ranks or any(map(sheet.has, _OWN_COLUMNS))):
        return None
    name = sheet["scientific_name"]
    species = name.str.replace(_BINOMIAL, r"\1", regex=True)
    if set(ranks) - {"species"}:
        labels = pd.DataFrame({rank: sheet[f"taxon_{rank}_name"] for rank in RANKS})
        # The user ticks each rank's column, but the name itself gives the last two.
        binomial = species.where(name.str.match(_BINOMIAL), "")
        if "species" not in ranks:
            labels["species"] = binomial
        if "genus" not in ranks and "species" not in ranks:
            genus = binomial.str.replace(" .*", "", regex=True)
            labels["genus"] = genus.mask(name.isin(genus.unique()), name)
    else:
        labels = species.to_frame("scientific_name")
    samples = labels.assign(
        image=sheet.photos("image_url"),
        observation=sheet["id"],
        license=sheet["license"],
        author=sheet.first("user_name", "user_login"),
    )
    return assemble("an iNaturalist export", sheet, samples, list(labels))
