"""`hrn.extend`: a new run that knows one more leaf, from photos, attributes or its name."""

from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path

import numpy as np
import pandas as pd

from hrn import devices
from hrn.data.collection import BOX_COLUMNS, Collection
from hrn.data.samples import Photos, list_samples
from hrn.data.sheets.reading import read_sheet
from hrn.data.sheets.writing import write_csv
from hrn.encoders.embedding import embed
from hrn.errors import HrnError, unknown
from hrn.files import all_or_none, user_path, write_json
from hrn.graphs.class_graph import FROM_ATTRIBUTES
from hrn.images.photo import Photo
from hrn.inference.assessment import assess
from hrn.inference.classifier import Classifier, load
from hrn.inference.saved_split import split_table
from hrn.labelling.extend.by_name import graft_name
from hrn.labelling.extend.graft import NewLeaf, anchors_of, graft
from hrn.labelling.extend.prototypes import described_prototypes, prototype_from_photos
from hrn.models.model import Model
from hrn.models.model_file import save_model
from hrn.progress import log
from hrn.reports.attended import read_thumbnails, save_thumbnails
from hrn.runs import Run, read_json, refuse_existing
from hrn.taxonomy import SEPARATOR, NodePath, Taxonomy

_FROM_PHOTOS = ("prototype", "gnn", "egnn")


def extend(
    photos: Photos = (),
    *,
    leaf: str | Sequence[str],
    model: str | Path | Classifier | None = None,
    attributes: str | Path | pd.DataFrame | None = None,
    method: str | Path | None = None,
    boxes: str | Path | None = None,
    out: str | Path | None = None,
    device: str | None = None,
) -> Classifier:
    """Add `leaf`, a whole path such as `Order > Family > Species`. The old run is not touched.

    From `photos` alone, `method` is `prototype` (the default), or a few-shot network to learn
    from: its run folder, or `gnn` or `egnn` for the newest. With `attributes` it is
    `learned-graph` (the default), `fixed-graph` or `ridge`, and the photos are optional. With
    neither, a text tower reads the leaf's name.
    """
    if out is not None:
        refuse_existing(user_path(out))
    shown = _distinct(photos, boxes)
    method = _checked_method(method, bool(shown), attributes is not None)
    old = model if isinstance(model, Classifier) else load(model, device)
    path = new_path(old.tree, leaf if isinstance(leaf, str) else SEPARATOR.join(leaf))
    with devices.explaining_memory():
        grown = _grown(old.model, path, shown, attributes, method)
    run = _save(grown, _collection(grown.tree, path, shown), old, out)
    log.info(f"Saved the run in {run.folder}.")
    return Classifier(grown, Run(run.folder.absolute()))


def _grown(
    model: Model,
    path: NodePath,
    photos: list[Photo],
    attributes: str | Path | pd.DataFrame | None,
    method: str,
) -> Model:
    if not photos and attributes is None:
        log.warning("The new leaf is known by its name alone, so its accuracy is unknown.")
        return graft_name(model, path)
    features = embed(model.encoder, photos)
    if attributes is None:
        prototype = prototype_from_photos(model, features, method)
    else:
        [prototype] = described_prototypes(model, [path], [features], attributes, method)
    if not photos:
        log.warning(
            "A leaf that is only described loses most close calls to leaves with photos, and may "
            "seldom be the answer. Even one photo helps much."
        )
    return graft(model, [NewLeaf(path, prototype, features)])


def new_path(tree: Taxonomy, leaf: str) -> NodePath:
    """The path that `leaf` spells, if it can be added. Its new parents are named in the log."""
    path = tuple(part.strip() for part in leaf.split(SEPARATOR.strip()))
    like = f"Give its whole path, such as '{tree.full_name(tree.leaves[-1])}'."
    if not all(path):
        raise HrnError(f"--leaf '{leaf}' has an empty name in it. {like}")
    if not tree.level[tree.leaves].min() < len(path) <= len(tree.levels):
        levels = SEPARATOR.join(tree.levels)
        raise HrnError(f"--leaf '{leaf}' does not fit the model's levels, {levels}. {like}")
    if tree.index(path) is not None:
        raise HrnError(f"The model already knows '{leaf}'. To add photos to it, train anew.")
    for depth in range(1, len(path)):
        if (node := tree.index(path[:depth])) is None:
            _announce(tree, path[:depth])
        elif tree.is_leaf[node]:
            raise HrnError(
                f"'{tree.full_name(node)}' is a leaf, and its photos would be left without one. "
                "Put the new leaf beside it, or train anew with finer labels."
            )
    for twin in tree.matches(path[-1:]):
        log.warning(f"The model has another '{path[-1]}', as '{tree.full_name(twin)}'.")
    return path


def _announce(tree: Taxonomy, parent: NodePath) -> None:
    """A mistyped parent would silently start a branch of its own."""
    level = len(parent) - 1
    names = [path[-1] for path in tree.paths[tree.slices[level]]]
    hint = "".join(
        f" The model has '{name}'." for name in get_close_matches(parent[-1], names, 1, 0.8)
    )
    log.warning(f"'{SEPARATOR.join(parent)}' is a new {tree.levels[level]}.{hint}")


def _distinct(photos: Photos, boxes: str | Path | None) -> list[Photo]:
    found = {sample.photo.fingerprint(): sample.photo for sample in list_samples(photos, boxes)}
    if boxes is not None and not found:
        raise HrnError("--boxes would have no effect without photos. Leave it out.")
    return list(found.values())


def _checked_method(method: str | Path | None, has_photos: bool, has_attributes: bool) -> str:
    if method and not has_photos and not has_attributes:
        raise HrnError(f"--method {method} needs photos of the new leaf, or --attributes.")
    name = str(method or ("learned-graph" if has_attributes else "prototype"))
    if name not in (names := [*_FROM_PHOTOS, *FROM_ATTRIBUTES]) and not user_path(name).exists():
        raise HrnError(f"{unknown('method', name, names)} A few-shot run's folder works too.")
    if has_attributes and name not in FROM_ATTRIBUTES:
        choices = ", ".join(FROM_ATTRIBUTES)
        raise HrnError(f"--method {name} does not read --attributes. Choose from: {choices}.")
    if not has_attributes and name in FROM_ATTRIBUTES:
        raise HrnError(f"--method {name} learns from a table. Give it with --attributes.")
    return name


def _collection(tree: Taxonomy, path: NodePath, photos: list[Photo]) -> Collection:
    sources = pd.Series([photo.source for photo in photos], dtype=object)
    sources = sources.map(lambda s: str(s.absolute()) if isinstance(s, Path) else s)
    boxes = pd.DataFrame([photo.box or [np.nan] * 4 for photo in photos], columns=BOX_COLUMNS)
    table = boxes.assign(image=sources, source=sources, split="train", degraded=False)
    return Collection(tree, table.assign(node=tree.index(path)), path[-1])


def _save(model: Model, learned: Collection, before: Classifier, out: str | Path | None) -> Run:
    """The new run keeps the old one's split, in which the new photos now count as learned."""
    old = before.run
    config = read_json(old.config) if old and old.config.is_file() else model.config.to_dict()
    if len(model.encoder.backbones) > len(before.encoder.backbones):
        config["backbone"] += "+" + model.config.backbone.split("+")[-1]
    split, name = split_table(learned), learned.name
    if old and old.split.is_file():
        earlier = read_sheet(old.split)
        spent = earlier["fingerprint"].isin(split["fingerprint"]) & (earlier["split"] == "test")
        split = pd.concat([earlier[~spent], split])
    if old and old.metrics.is_file():
        name = read_json(old.metrics)["data"]
    run = Run.create(out, f"{model.config.method}-extended")
    with all_or_none(run.folder):
        write_json(run.config, config)
        if len(split):
            write_csv([split], run.split)
        # Nothing is scored, as the old photos may be gone. `evaluate` scores them if they are not.
        write_json(run.metrics, assess(model, learned.split("test")).metrics | {"data": name})
        _carry_thumbnails(before, model, learned, run)
        save_model(model, run.model)  # last, as this file marks the run as finished
    return run


def _carry_thumbnails(old: Classifier, model: Model, learned: Collection, run: Run) -> None:
    """Write `model`'s thumbnails, from those of the `old` run and the newly `learned` photos.

    An extended model numbers its photos anew: first the old anchors, then the new leaf's photos.
    """
    anchors = anchors_of(old.model)
    if not len(anchors.photos):
        return
    if not (found := read_thumbnails(old.run, anchors, anchors.photos.tolist())):
        return
    for name, picture in zip(*found, strict=True):
        picture.filename = name  # type: ignore[attr-defined]
    earlier = pd.DataFrame({"source": pd.Series(found[1], dtype=object), "degraded": False})
    table = pd.concat([earlier, learned.table], ignore_index=True)
    save_thumbnails(model, Collection(model.tree, table, learned.name), run)
