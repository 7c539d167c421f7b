"""Other programs' exports, as they come: one adaptor per format."""

from pathlib import Path

import pandas as pd

from hrn.data.exports.export import Export


def read_export(path: Path) -> Export | None:
    return None


def adapt(table: pd.DataFrame, path: Path) -> Export | None:
    return None
