"""What each idea in the frozen recipe is worth: leaf OA with that one idea taken out."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import product
from typing import Any
from unittest.mock import patch

import torch

from hrn.fitting import self_training
from hrn.inference.assessment import assess
from hrn.models.methods.hrn import HRN
from hrn.training import recipes

from .common import arguments, frozen_model, photos, show


@contextmanager
def _class_token_only() -> Iterator[None]:
    embed = recipes.embed

    def first_half(*arguments: Any, **keywords: Any) -> torch.Tensor:
        features = embed(*arguments, **keywords)
        features[:, features.shape[1] // 2 :] = 0
        return features

    with patch.object(recipes, "embed", first_half):
        yield


def _all_listed(pools: list[Any]) -> list[torch.Tensor]:
    return [torch.ones(len(pool.gaps)) for pool in pools]


def variants() -> dict[str, tuple[dict[str, Any], list[Any]]]:
    """Each variant's settings, and the patches under which it runs."""
    from_zero = patch.object(HRN, "prepare", lambda *_: None)
    return {
        "default": ({}, []),
        "no self-training": ({"self_training": False}, []),
        "one round": ({}, [patch.object(self_training, "ROUNDS", 1)]),
        "no balance": ({}, [patch.object(self_training, "BALANCE", 0)]),
        "no test for unlisted leaves": (
            {},
            [patch.object(self_training, "chance_listed", _all_listed)],
        ),
        "no whitening": ({"shrinkage": 1, "self_training_shrinkage": 1}, []),
        "no start at the prototypes": ({"learning_rate": 3e-3}, [from_zero]),
        "class token only": ({}, [_class_token_only()]),
    }


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--relabel", type=float, default=0.9)
    asked, rows = parser.parse_args(), []
    for data, seed in product(asked.data, range(asked.seeds)):
        collection = photos(data, seed, asked.validate)
        for name, (settings, patches) in variants().items():
            with ExitStack() as stack:
                for change in patches:
                    stack.enter_context(change)
                model = frozen_model(collection, relabel=asked.relabel, seed=seed, **settings)
            metrics = assess(model, collection.split("test")).metrics
            rows.append({"variant": name, collection.name: 100 * metrics["leaf_accuracy"]})
    show(rows, by=["variant"])


if __name__ == "__main__":
    main()
