"""New leaves' prototypes from their attributes, with a few photos or none."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional as F

from hrn.errors import HrnError
from hrn.graphs.class_graph import FROM_ATTRIBUTES, Classes
from hrn.labelling.extend.attributes import read_attributes
from hrn.labelling.extend.graft import after_neck, grown_tree, prototypes_in
from hrn.labelling.extend.inheritance import renumbering
from hrn.labelling.extend.teacher import mean_direction, own_prototype
from hrn.models.model import Model
from hrn.progress import log
from hrn.taxonomy import NodePath, Taxonomy

_FEWEST_SEEN = 3


def described_prototypes(
    model: Model,
    paths: Sequence[NodePath],
    photos: Sequence[Tensor],
    attributes: str | Path | pd.DataFrame,
    method: str,
) -> list[Tensor]:
    """[D] for each of `paths`, whose `photos` are features [K, F]. K is the same for all, or 0.

    With photos, the attributes' prototype counts for less beside theirs the more they are.
    """
    whole = grown_tree(model.tree, paths)
    described = read_attributes(attributes, whole)
    for path in paths:
        if whole.index(path) not in described:
            raise HrnError(f"The attributes have no row for '{path[-1]}'. Add one.")
    if missing := [leaf for leaf in whole.leaves if leaf not in described]:
        log.warning(
            f"{len(missing):,} leaves have no attributes, so nothing is learned from them, such "
            f"as '{whole.name(missing[0])}'."
        )
    tree = Taxonomy(whole.levels, [whole.paths[leaf] for leaf in described])
    nodes = renumbering(tree, whole)[tree.leaves]
    seen = torch.isin(nodes, renumbering(model.tree, whole)[model.exemplars.nodes])
    if seen.sum() < _FEWEST_SEEN:
        raise HrnError(
            f"The attributes describe {int(seen.sum())} leaves that the model has seen photos of, "
            f"and {_FEWEST_SEEN} are the least to learn from. Add rows for the model's leaves."
        )
    shots = len(photos[0])
    looks = _looks(model, whole, paths, photos)[nodes] if shots else None
    table = torch.from_numpy(np.stack([described[node] for node in nodes.tolist()]))
    torch.manual_seed(model.config.seed)
    made = FROM_ATTRIBUTES[method](
        Classes(tree, table, prototypes_in(whole, model)[nodes], seen, looks)
    )
    wanted = [made[nodes == whole.index(path)][0] for path in paths]
    if not shots:
        return wanted
    return [
        F.normalize(own_prototype(model, features) + prototype / shots, dim=0)
        for features, prototype in zip(photos, wanted, strict=True)
    ]


def _looks(
    model: Model, tree: Taxonomy, paths: Sequence[NodePath], photos: Sequence[Tensor]
) -> Tensor:
    """[N, D] the mean direction of as many photos of each leaf as the new ones have."""
    exemplars = after_neck(model, model.exemplars.features)
    owners = renumbering(model.tree, tree)[model.exemplars.nodes]
    looks = torch.zeros(len(tree), exemplars.shape[1])
    for leaf in owners.unique():
        looks[leaf] = mean_direction(exemplars[owners == leaf][: len(photos[0])])
    for path, features in zip(paths, photos, strict=True):
        looks[tree.index(path)] = mean_direction(after_neck(model, features))
    return looks
