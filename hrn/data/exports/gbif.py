"""GBIF's downloads: `occurrence.txt`, joined on `gbifID` to the photos in `multimedia.txt`."""

from dataclasses import replace

import pandas as pd

from hrn.data.exports.export import RANKS, Export, Sheet, assemble
from hrn.data.sheets.reading import read_sheet
from hrn.errors import HrnError

OCCURRENCES, MULTIMEDIA = "occurrence.txt", "multimedia.txt"


def adapt(sheet: Sheet) -> Export | None:
    """Labels are GBIF's accepted names; `scientificName` has authors and synonyms."""
    if not sheet.has("gbifID"):
        return None
    if sheet.file.name == MULTIMEDIA and (other := sheet.file.with_name(OCCURRENCES)).is_file():
        sheet = replace(sheet, cells=read_sheet(other), file=other)
    if not any(map(sheet.has, RANKS)):
        return None
    # Darwin Core's `group` is a layer of rock. A renamed copy would keep the cells in memory.
    sheet.cells.columns = sheet.cells.columns.str.replace("^group$", "geological_group", regex=True)
    sheet = replace(sheet)  # which finds the headers again
    samples = pd.DataFrame({rank: sheet[rank] for rank in RANKS})
    samples["observation"] = _ids(sheet)
    joined = sheet.file.name == OCCURRENCES and not sheet.has("image")
    if not joined and ((photos := _photos(sheet))["image"] != "").any():
        samples = samples.join(photos)
    elif (path := sheet.file.with_name(MULTIMEDIA)).is_file():
        media = replace(sheet, cells=read_sheet(path), file=path)
        media.require("gbifID", "identifier")
        samples = samples.join(_photos(media).set_axis(_ids(media)), on="observation")
        # An occurrence with a photo and a sound does not lack a photo.
        samples = samples.fillna("")
        samples = samples[(samples["image"] != "") | ~samples.index.duplicated(keep=False)]
    else:
        raise HrnError(
            f"{sheet.file} is a GBIF download with no photos: there is no {MULTIMEDIA} beside "
            "it. Download the 'Darwin Core Archive', or add a column 'image' of paths."
        )
    return assemble("a GBIF download", sheet, samples, RANKS)


def _ids(sheet: Sheet) -> pd.Series:
    """pandas writes `12.0` in a column that has a blank."""
    return sheet["gbifID"].str.removesuffix(".0")


def _photos(media: Sheet) -> pd.DataFrame:
    """Each row's photo and its credits. A sound or a film has a blank `image`."""
    image = media.photos("identifier")
    if image.name != "image" and media.has("identifier", "type"):
        untyped = (media["type"] == "") & media["format"].str.match("image/|$")
        image = image.where(untyped | (media["type"].str.lower() == "stillimage"), "")
    author = media.first("creator", "rightsHolder", "recordedBy")
    return pd.DataFrame({"image": image, "license": media["license"], "author": author})
