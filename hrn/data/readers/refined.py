"""A table that `hrn refine` wrote. A proposal becomes a label once a person has checked it."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from hrn.data.problems import Problems
from hrn.data.readers.columns import header_key
from hrn.errors import HrnError
from hrn.taxonomy import name_key

ADDED_COLUMNS = ("proposed", "confidence", "source")
MODEL_LABELLED = "model-labelled"
CHECKED = "checked"
"""The `source` by which a person adopts a row's proposal."""


def checked_proposals(table: pd.DataFrame) -> pd.Series:
    """Each row's `proposed` path where it is checked, and else a blank."""
    if not _is_refined(table):
        return pd.Series("", table.index, dtype=object)
    return table["proposed"].where(table["source"].map(name_key) == CHECKED, "")


def report_unchecked(table: pd.DataFrame, levels: Sequence[str], problems: Problems) -> None:
    """Guesses are never labels: they would be scored as the truth, and add nothing to training."""
    if not _is_refined(table):
        return
    fix = f"To adopt a proposal that you have checked, change its source to '{CHECKED}'."
    guesses = np.flatnonzero(table["source"] == MODEL_LABELLED)
    if len(guesses) and "proposed" in map(header_key, levels):
        raise HrnError(
            f"{problems.file}: 'proposed' holds a model's guesses, and none of the given labels. "
            f"Name the original levels. {fix}"
        )
    if len(guesses):
        message = f"These proposals are not read, as training infers leaves itself. {fix}"
        problems.warn("unchecked-proposal", message, guesses)


def _is_refined(table: pd.DataFrame) -> bool:
    return all(list(table.columns).count(name) == 1 for name in ADDED_COLUMNS)
