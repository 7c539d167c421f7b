"""What every adaptor yields."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd

BOX = ["box_x", "box_y", "box_width", "box_height"]


@dataclass(frozen=True, eq=False)
class Export:
    """Another program's export as a plain label table, with a row per sample."""

    format: str
    table: pd.DataFrame
    levels: list[str]
    base: Path
    columns: pd.DataFrame
    file: Path

    def with_levels(self, names: list[str]) -> "Export":
        return self
