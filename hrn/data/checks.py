"""`check`: everything that training would find in a user's data, without training."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from hrn.data.collection import Collection
from hrn.data.problems import Problem
from hrn.data.read import Data, Levels, Names, TreeSource, inspect
from hrn.data.tree_checks import photos_under
from hrn.errors import HrnError
from hrn.taxonomy import is_stand_in


@dataclass(frozen=True)
class Findings:
    errors: list[Problem]
    """What would stop training."""
    warnings: list[Problem] = field(default_factory=list)
    collection: Collection | None = field(default=None, repr=False)
    """The photos as training would see them; None if the input could not be read at all."""

    @property
    def counts(self) -> np.ndarray:
        """[N] the number of photos at or under each node."""
        if self.collection is None:
            return np.zeros(0, np.int64)
        return photos_under(self.collection.tree, self.collection.nodes)

    @property
    def levels(self) -> list[dict[str, Any]]:
        """Each level's `name`, its named `nodes`, and the `photos` whose label reaches it."""
        if self.collection is None:
            return []
        tree, counts = self.collection.tree, self.counts
        named = [not is_stand_in(path[-1]) for path in tree.paths]
        return [
            {"name": name, "nodes": sum(named[nodes]), "photos": int(counts[nodes].sum())}
            for name, nodes in zip(tree.levels, tree.slices, strict=True)
        ]

    def to_dict(self) -> dict[str, Any]:
        """What `hrn check --json` prints."""
        return {
            "errors": list(map(asdict, self.errors)),
            "warnings": list(map(asdict, self.warnings)),
            "levels": self.levels,
        }


def check(
    data: Data,
    taxonomy: TreeSource | None = None,
    levels: Levels | None = None,
    *,
    boxes: str | Path | None = None,
    skip_unreadable: bool = False,
    keep_names: Names | None = None,
) -> Findings:
    """Read a label table, an export, a folder or a DataFrame, and return every problem in it."""
    try:
        collection, problems = inspect(
            data,
            taxonomy,
            levels,
            boxes=boxes,
            skip_unreadable=skip_unreadable,
            keep_names=keep_names,
        )
    except (HrnError, OSError) as error:
        file = str(data) if isinstance(data, str | Path) else ""
        return Findings([Problem("unreadable-input", str(error), file)])
    return Findings(problems.errors, problems.warnings, collection)
