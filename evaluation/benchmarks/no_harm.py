"""The default against the flat baseline, on collections that are less tidy than a benchmark."""

from dataclasses import replace
from itertools import product

from hrn.encoders.embedding import embed
from hrn.inference.assessment import assess

from .common import arguments, frozen_model, photos, show
from .scenarios import hardest_coarse, long_tail, small, unlisted_leaves


def main() -> None:
    asked, rows = arguments(__doc__, any_encoder=False).parse_args(), []
    for data, seed in product(asked.data, range(asked.seeds)):
        # No user's tree is known to be complete.
        full = replace(photos(data, seed, asked.validate), complete=False)
        features = embed(frozen_model(full, method="flat").encoder, full.photos)
        scenarios = {
            "long tail": long_tail(full, seed),
            "unlisted leaves": unlisted_leaves(full, seed),
            "hardest coarse": hardest_coarse(full, features),
            "small": small(full, seed),
        }
        for (scenario, collection), method in product(scenarios.items(), ("flat", "hrn")):
            model = frozen_model(collection, method=method, seed=seed)
            levels = assess(model, collection.split("test")).metrics["levels"]
            names = zip(("leaf", "parent", "grandparent"), reversed(levels), strict=False)
            cell = {"data": full.name, "scenario": scenario, "method": method}
            rows.append(cell | {name: 100 * level["oa"] for name, level in names})
    show(rows, by=["data", "scenario", "method"])


if __name__ == "__main__":
    main()
