"""`hrn.fewshot`: train on episodes of some leaves, and test on leaves that training never saw."""

from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hrn import devices
from hrn.config import Config, flag
from hrn.data.collection import Collection
from hrn.data.read import Data
from hrn.encoders.backbone import Backbone
from hrn.encoders.embedding import embed
from hrn.encoders.encoder import Encoder
from hrn.encoders.pretrained import pretrained_encoder
from hrn.errors import HrnError, unknown
from hrn.files import all_or_none, replacing, user_path, write_json
from hrn.fitting.loop import FeatureSource, Source
from hrn.fitting.self_training import fit_whitening
from hrn.fitting.whitening import PCA, shape_neck
from hrn.graphs.fewshot.config import CONV4, FewShotConfig
from hrn.graphs.fewshot.edge_picture import edge_picture
from hrn.graphs.fewshot.episodes import (
    ClassSplit,
    Sampler,
    most_sibling_ways,
    split_leaves,
    split_parents,
)
from hrn.graphs.fewshot.learner import (
    CONV4_VIEW,
    FILE_NAME,
    Features,
    Learner,
    column_scales,
    save_learner,
    score,
    train_episodes,
)
from hrn.images.augmentation import paper_augmentation
from hrn.models.head import Neck
from hrn.models.pseudo_labels import PseudoLabels
from hrn.progress import log
from hrn.runs import Run, refuse_existing
from hrn.taxonomy import Taxonomy
from hrn.training.selection import select
from hrn.training.setup import read_photos, refuse_ignored, resolve, without_objects
from hrn.training.sources import PhotoSource

_READING = ("dataset", "data", "taxonomy", "levels", "boxes", "keep_names", "skip_unreadable")
_VIEWS = ("letterbox", "averaging", "second_look")
_SHARED_WITH_TRAIN = (*_READING, "backbone", "image_size", *_VIEWS, "seed")


def fewshot(
    data: Data | None = None, *, out: str | Path | None = None, **settings: Any
) -> dict[str, Any]:
    """Train a few-shot method, score it beside the prototype baseline, and write a run folder.

    `settings` are the fields of `FewShotConfig`, and `train`'s for the photos, the backbone, the
    seed and the device. Returns the content of `metrics.json`, with the folder as `run`.
    """
    if out is not None:
        refuse_existing(user_path(out))
    settings, in_memory = without_objects(settings | {"data": data})
    config, common, device = _resolve(settings)
    collection = _leaf_photos(read_photos(common, **in_memory))
    config, split = _deal(collection, config, common.seed)
    train, val = (Sampler(collection.nodes, pools, config.shape()) for pools in split[:2])
    test = Sampler(collection.nodes, split.test, config.shape(testing=True))
    seen, encoder = np.isin(collection.nodes, np.concatenate(split.train)), None
    if settings.get("backbone") != CONV4:
        with devices.explaining_memory(), devices.seeded(common.seed, device):
            offered = pretrained_encoder(common, device)
            common, encoder, _ = select(collection.select(seen), common, offered)
    with devices.explaining_memory(), devices.seeded(common.seed, device):
        learner, source = _untrained(collection, seen, config, encoder, device)
        kept = train_episodes(learner, source, train, val, common.seed)
        # Test episodes have their own stream, so that every method meets the same ones.
        rng = np.random.default_rng([common.seed, 1])
        tests = [test.draw(config.episodes, rng, uneven) for uneven in (False, True)]
        even, uneven = (score(learner, source, drawn).summary() for drawn in tests)
        picture = edge_picture(learner, source, tests[0].part(slice(1)), collection)
    metrics = even | {"uneven": uneven, "method": config.method, **test.shape._asdict()}
    metrics |= {"episodes": config.episodes, "step": kept, "data": collection.name}
    metrics |= {"classes": _class_names(collection.tree, split)}
    run = Run.create(out, f"fewshot-{config.method}")
    with all_or_none(run.folder):
        shared = {name: getattr(common, name) for name in _SHARED_WITH_TRAIN}
        conv4 = {} if encoder else {"backbone": CONV4, "image_size": CONV4_VIEW.size}
        write_json(run.config, shared | conv4 | config.to_dict())
        save_learner(learner, run.folder / FILE_NAME)
        with replacing(run.folder / "edges.png") as partial:
            picture.save(partial, compress_level=1)
        write_json(run.metrics, metrics)
    log.info(f"Saved the network and a picture of its edges in {run.folder}.")
    return metrics | {"run": str(run.folder)}


def _resolve(settings: dict[str, Any]) -> tuple[FewShotConfig, Config, torch.device]:
    """The few-shot settings, and those shared with `train`. One without effect is an error."""
    own = [field.name for field in fields(FewShotConfig)]
    for name in settings.keys() - (known := [*own, *_SHARED_WITH_TRAIN, "device"]):
        raise unknown("setting", name, known)
    config = FewShotConfig(**{name: value for name, value in settings.items() if name in own})
    shared = {name: value for name, value in settings.items() if name not in own}
    if end_to_end := shared.get("backbone") == CONV4:
        del shared["backbone"]
    if ignored := [name for name in config.ignored(end_to_end) if name in settings]:
        raise HrnError(
            f"{', '.join(map(flag, ignored))} would have no effect with --method {config.method} "
            "on this backbone. Leave it out."
        )
    refuse_ignored(shared := shared | {"recipe": "frozen"})
    # Classes are held out and not photos, so the data's own split has no part to play.
    return config, *resolve(**shared, test_fraction=None if "dataset" in shared else 0.0)


def _leaf_photos(collection: Collection) -> Collection:
    """One photo of each group, so that no query is a near copy of a support."""
    at_leaf = collection.select(collection.tree.at_leaf(collection.nodes))
    return at_leaf.select(~at_leaf.table["group"].duplicated())


def _deal(
    collection: Collection, config: FewShotConfig, seed: int
) -> tuple[FewShotConfig, ClassSplit]:
    """Split the leaves that have enough photos. Among siblings, the ways may have to be fewer."""
    tree, (leaves, counts) = collection.tree, np.unique(collection.nodes, return_counts=True)
    shapes = config.shape(), config.shape(testing=True)
    ways, needed = max(s.ways for s in shapes), max(s.photos_per_leaf for s in shapes)
    leaves = leaves[counts >= needed]
    if config.siblings and (most := most_sibling_ways(tree, leaves)) < ways:
        log.warning(f"No three parents have {ways} leaves each, so episodes have at most {most}.")
        test_ways = config.test_ways and min(config.test_ways, most)
        fewer = replace(config, ways=min(config.ways, most), test_ways=test_ways)
        return _deal(collection, fewer, seed)
    if left_out := len(tree.leaves) - len(leaves):
        log.warning(f"{left_out:,} leaves are left out: each has under {needed} distinct photos.")
    if config.siblings:
        return config, split_parents(tree, leaves, ways, seed)
    return config, split_leaves(leaves, ways, seed)


def _untrained(
    collection: Collection,
    seen: np.ndarray,
    config: FewShotConfig,
    encoder: Encoder[Backbone] | None,
    device: torch.device,
) -> tuple[Learner, Source]:
    """A network and its inputs; without `encoder`, Conv-4. Only `seen` [P] photos shape a neck."""
    if encoder is None:
        source = PhotoSource(collection.photos, CONV4_VIEW, paper_augmentation, device)
        return Learner(config, None).to(device), source
    features = embed(replace(encoder, scales=()), collection.photos)
    if config.method == "prototype":
        config = replace(config, steps=0)  # on fixed features it has nothing to learn
    learner, scales = Learner(config, Features.of(encoder)), column_scales(encoder)
    pca, leaves = PCA.of(features[seen] * scales), torch.from_numpy(collection.nodes[seen])
    whitening = fit_whitening(collection.tree, pca.points, PseudoLabels.as_given(leaves))
    assert isinstance(learner.encoder, Neck)
    # The neck takes the scales in, so that the network suits a model with other ones.
    unscaled = pca._replace(centre=pca.centre / scales, axes=pca.axes * scales[:, None])
    shape_neck(learner.encoder, unscaled, whitening)
    return learner.to(device), FeatureSource(features, device)


def _class_names(tree: Taxonomy, split: ClassSplit) -> dict[str, list[str]]:
    return {
        part: [tree.full_name(leaf) for leaf in np.sort(np.concatenate(pools))]
        for part, pools in split._asdict().items()
    }
