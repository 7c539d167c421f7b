"""What each part of the frozen recipe is worth: the encoder built up, then the fit taken apart."""

from contextlib import nullcontext
from itertools import product
from typing import Any
from unittest.mock import patch

from hrn.config import SIGLIP, SMALL_VIT
from hrn.encoders.names import TextTower
from hrn.fitting import self_training
from hrn.inference.assessment import assess

from .common import LIGHT, arguments, frozen_model, photos, show

_DINO = {"backbone": SMALL_VIT, "image_size": 224, "second_look": True}
_BOTH = _DINO | {"backbone": f"{SMALL_VIT}+{SIGLIP}"}

VARIANTS: dict[str, tuple[dict[str, Any], Any]] = {
    "DINOv2 at 168 px": (LIGHT | {"second_look": False}, nullcontext()),
    "and a second look": (LIGHT, nullcontext()),
    "at 224 px": (_DINO, nullcontext()),
    "and SigLIP 2": (_BOTH, patch.object(TextTower, "of", return_value=None)),
    "and names": (_BOTH, nullcontext()),
    "no self-training": (_BOTH | {"self_training": False}, nullcontext()),
    "no balance": (_BOTH, patch.object(self_training, "BALANCE", 0)),
    "no whitening": (_BOTH | {"shrinkage": 1, "self_training_shrinkage": 1}, nullcontext()),
}
"""Each variant's settings, and the patch under which it runs."""


def main() -> None:
    parser = arguments(__doc__, any_encoder=False)
    parser.add_argument("--relabel", type=float, nargs="+", default=[0, 0.9])
    asked, rows = parser.parse_args(), []
    for data, ratio, seed in product(asked.data, asked.relabel, range(asked.seeds)):
        collection = photos(data, seed, asked.validate)
        for name, (settings, change) in VARIANTS.items():
            with change:
                model = frozen_model(collection, relabel=ratio, seed=seed, **settings)
            accuracy = assess(model, collection.split("test")).metrics["leaf_accuracy"]
            rows.append({"variant": name, f"{collection.name}, r = {ratio}": 100 * accuracy})
    show(rows, by=["variant"])


if __name__ == "__main__":
    main()
