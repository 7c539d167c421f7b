"""A table that `hrn refine` wrote. A proposal becomes a label once a person has checked it."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import pandas as pd

from hrn.data.problems import Problems
from hrn.data.readers.columns import header_key
from hrn.errors import HrnError
from hrn.taxonomy import name_key

ADDED_COLUMNS = ("proposed", "confidence", "source")
CHECKED = "checked"
"""The `source` by which a person adopts a row's proposal."""


def checked_proposals(table: pd.DataFrame) -> pd.Series:
    """Each row's `proposed` path where it is checked, and else a blank."""
    proposed, is_checked = _proposals(table)
    return proposed.where(is_checked, "")


def report_unchecked(table: pd.DataFrame, levels: Sequence[str], problems: Problems) -> None:
    """Guesses are never labels: they would be scored as the truth, and add nothing to training."""
    proposed, is_checked = _proposals(table)
    fix = f"To adopt a proposal that you have checked, change its source to '{CHECKED}'."
    guesses = np.flatnonzero((proposed != "") & ~is_checked)
    if len(guesses) and "proposed" in map(header_key, levels):
        raise HrnError(
            f"{problems.file}: 'proposed' holds a model's guesses, and none of the given labels. "
            f"Name the original levels. {fix}"
        )
    if len(guesses):
        message = f"These proposals are not read, as training infers leaves itself. {fix}"
        problems.warn("unchecked-proposal", message, guesses)


def _proposals(table: pd.DataFrame) -> tuple[pd.Series, pd.Series]:
    """The `proposed` column and which rows are checked; blanks for any other table."""
    places = {header_key(name): at for at, name in enumerate(table.columns)}
    if not {"proposed", "source"} <= places.keys():
        return pd.Series("", table.index, dtype=object), pd.Series(False, table.index)
    proposed, source = (table.iloc[:, places[name]] for name in ("proposed", "source"))
    return proposed, source.map(cache(name_key)) == CHECKED
