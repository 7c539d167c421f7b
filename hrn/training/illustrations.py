"""The pictures in a run's report that need the model."""

import numpy as np

from hrn.data.collection import Collection
from hrn.inference.explanation import explain
from hrn.models.attending import Attending
from hrn.models.model import Model
from hrn.runs import Run
from hrn.scoring.paths import Paths
from hrn.scoring.report import Pictures


def illustrations(
    model: Model, collection: Collection, paths: Paths, run: Run
) -> dict[str, Pictures]:
    """Sections of the report, by heading. `paths` are predicted for the test split."""
    sections = {"Where the model looked": _heat_maps(model, collection, paths, run)}
    if isinstance(method := model.network.head.method, Attending):
        from hrn.training.attention_plots import attention_pictures  # t-SNE is slow to import

        sections["What the model attends to"] = attention_pictures(model, method, collection)
    return sections


def _heat_maps(model: Model, collection: Collection, paths: Paths, run: Run) -> Pictures:
    """Two random right answers and two wrong ones, or training photos where none is held out."""
    shown, rng = collection.split("test"), np.random.default_rng(model.config.seed)
    if len(shown):
        right = model.tree.contains(shown.nodes, paths.leaves)
        picks = [rng.permutation(np.flatnonzero(mask))[:2] for mask in (right, ~right)]
        shown = shown.select(np.concatenate(picks))
    else:
        shown = collection.select(rng.permutation(len(collection))[:3])
    return [
        (f"Label: {model.tree.full_name(node) or 'none'}", explain(model, photo, run=run).figure)
        for node, photo in zip(shown.nodes, shown.photos, strict=True)
    ]
