"""Wildlife Insights' `images.csv`: a row per identification in a camera-trap frame."""

import pandas as pd

from hrn.data.exports.export import RANKS, Export, Sheet, assemble, binomials

_RANKS = RANKS[2:]
_UNIDENTIFIED = ["no cv result", "unknown"]


def adapt(sheet: Sheet) -> Export | None:
    """Blank frames and vehicles are classes at the top level."""
    if not (sheet.has("wi_taxon_id", "class") or sheet.has("is_blank", "class", "genus")):
        return None
    labels = pd.DataFrame({rank: sheet[rank] for rank in _RANKS})
    labels = labels.apply(lambda names: names.mask(names.str.lower().isin(_UNIDENTIFIED), ""))
    labels["species"] = binomials(labels["genus"], labels["species"])
    common = sheet["common_name"].str.lower()
    blank = sheet["is_blank"].str.lower().isin(["1", "1.0", "true"]) | (common == "blank")
    # An identification outranks the flag, which may be left from the machine's first pass.
    unranked = (labels == "").all(axis=1)
    labels.loc[unranked & blank, "class"] = "blank"
    labels.loc[unranked & (common == "vehicle"), "class"] = "vehicle"
    samples = labels.assign(
        image=_photos(sheet),
        observation=sheet["sequence_id"],
        group=sheet["deployment_id"],
        guess=sheet["identified_by"].str.lower() == "computer vision",
        license=sheet["license"],
    )
    return assemble("a Wildlife Insights export", sheet, samples, _RANKS)


def _photos(sheet: Sheet) -> pd.Series:
    """`filename` is the camera's name for a frame, which other cameras use too."""
    name, camera = sheet.photos("filename"), sheet["deployment_id"] + "/"
    stored = sheet["location"].str.replace(".*/", "", regex=True)
    layouts = [camera + name, stored, camera + stored, camera + sheet["image_id"] + ".jpg"]
    paths = sheet.layout(name, *layouts, *("images/" + paths for paths in (name, *layouts)))
    frames = pd.DataFrame({"path": paths, "id": sheet["image_id"], "camera": camera})
    sheet.refuse(
        (paths != "") & frames.duplicated("path") & ~frames.duplicated(),
        str(name.name),
        "is also another frame's. Put the frames in a folder per deployment_id beside the table, "
        "or add a column 'image' of their paths.",
    )
    return paths
