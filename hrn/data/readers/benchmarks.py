"""The three benchmarks' official lists: a photo, the name of its leaf, and its split."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hrn.data.problems import Problems
from hrn.data.readers.download import Remote, building, fetch, fetch_folder
from hrn.data.readers.labels import Labels
from hrn.data.readers.listing import Listing, label_table
from hrn.errors import HrnError, unknown
from hrn.files import cache_dir, data_dir
from hrn.progress import track
from hrn.taxonomy import Taxonomy

Entries = list[tuple[str, str, str]]
"""A photo's path within a folder, its leaf and its split."""

CUB = Remote(
    "https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz",
    "sha256",
    "0c685df5597a8b24909f6a7c9db6d11e008733779a671760afef78feb49bf081",
)
AIRCRAFT = Remote(
    "https://www.robots.ox.ac.uk/~vgg/data/fgvc-aircraft/archives/fgvc-aircraft-2013b.tar.gz",
    "md5",
    "d4acdd33327262359767eeaa97a4f732",
)
CARS = [
    Remote(
        "https://huggingface.co/datasets/tanganke/stanford_cars/resolve/"
        f"9abf6cf7d6dfa7b95152a0d6e791ea9435b47a40/data/{shard}-of-00002.parquet",
        "sha256",
        checksum,
    )
    for shard, checksum in {
        "train-00000": "b35f21fdeda40973f3b3e1d17bd7a0d2baf8ef249777fc0a0ea7c33c63fa718e",
        "train-00001": "b8fc512aac709672c09f17a1b5ee7ae47585894ca52be753cd4e3af726fdef77",
        "test-00000": "ddb15e6a44573203cc1be170be2f05d1e34b22532d37579a6d53cfd05c21485a",
        "test-00001": "22c54046e4beaeb01d4a6daa72a39c5af50feda6850dbf2b0f784cabf865ccaa",
    }.items()
]


def _read_pairs(path: Path) -> dict[str, str]:
    """A list whose lines hold an identifier, a space and a value."""
    lines = path.read_text(encoding="utf-8").splitlines()
    return dict(line.strip().split(" ", 1) for line in lines if line.strip())


def _list_cub(folder: Path) -> tuple[Path, Entries]:
    fetch_folder(CUB, folder)
    images, classes, labels, is_train = (
        _read_pairs(folder / f"{name}.txt")
        for name in ("images", "classes", "image_class_labels", "train_test_split")
    )
    species = {number: name.split(".", 1)[1] for number, name in classes.items()}
    return folder / "images", [
        (image, species[labels[key]], "train" if is_train[key] == "1" else "test")
        for key, image in images.items()
    ]


def _list_aircraft(folder: Path) -> tuple[Path, Entries]:
    fetch_folder(AIRCRAFT, folder)
    return folder / "data" / "images", [
        (f"{key}.jpg", model, split)
        for split, part in [("train", "trainval"), ("test", "test")]
        for key, model in _read_pairs(folder / "data" / f"images_variant_{part}.txt").items()
    ]


def _list_cars(folder: Path) -> tuple[Path, Entries]:
    if (folder / "devkit").is_dir():
        return folder, list(_list_cars_devkit(folder))
    photos = cache_dir() / folder.name
    if not photos.exists():
        shards = [fetch(remote, folder / "data") for remote in CARS]
        with building(photos) as scratch:
            if scratch:
                entries = [entry for shard in shards for entry in _unpack_shard(shard, scratch)]
                (scratch / "list.json").write_text(json.dumps(entries), encoding="utf-8")
    return photos, json.loads((photos / "list.json").read_bytes())


def _list_cars_devkit(folder: Path) -> Iterator[tuple[str, str, str]]:
    """The original layout, which torchvision also expects."""
    from scipy.io import loadmat

    def load(name: str, variable: str) -> np.ndarray:
        with (folder / name).open("rb") as file:
            return loadmat(file, squeeze_me=True)[variable]

    models = load("devkit/cars_meta.mat", "class_names")
    lists = {"train": "devkit/cars_train_annos.mat", "test": "cars_test_annos_withlabels.mat"}
    for split, name in lists.items():
        photos = f"cars_{split}"
        if (folder / photos / photos).is_dir():  # as Kaggle's copy unpacks
            photos = f"{photos}/{photos}"
        for entry in load(name, "annotations"):
            yield f"{photos}/{entry['fname']}", str(models[entry["class"] - 1]), split


def _unpack_shard(shard: Path, folder: Path) -> Iterator[tuple[str, str, str]]:
    """Write a Parquet file's photos into `folder`. The file's own names decode its labels."""
    from pyarrow.parquet import ParquetFile

    split, part, *_ = shard.stem.split("-")
    with ParquetFile(shard) as file:
        features = json.loads(file.schema_arrow.metadata[b"huggingface"])["info"]["features"]
        rows = (row for batch in file.iter_batches(batch_size=64) for row in batch.to_pylist())
        for number, row in enumerate(
            track(rows, f"Unpacking {shard.name}", file.metadata.num_rows)
        ):
            image = f"{split}-{part}-{number:05}.jpg"
            (folder / image).write_bytes(row["image"]["bytes"])
            yield image, features["label"]["names"][row["label"]], split


@dataclass(frozen=True)
class Benchmark:
    name: str
    """Also the name of its built-in taxonomy."""
    folder: str
    read: Callable[[Path], tuple[Path, Entries]]
    banner: int = 0

    def list(self, tree: Taxonomy) -> Listing:
        """The official photos and split, downloaded if they are missing.

        Copies number their classes differently, so labels are leaves' names, to find in `tree`.
        """
        folder = data_dir().absolute() / self.folder
        try:
            photos, entries = self.read(folder)
            images, leaves, splits = np.array(entries, dtype=object).T
        except (FileNotFoundError, LookupError, ValueError) as error:
            raise HrnError(
                f"{folder} is not a whole copy of {self.name} ({type(error).__name__}: {error}). "
                "Put one there, or remove the folder to download it again."
            ) from error
        above = ("",) * (len(tree.levels) - 1)
        labels = Labels.from_paths([(*above, leaf) for leaf in leaves], tree.levels)
        sources = f"{photos}/" + images
        table = label_table(images, labels, splits)
        problems = Problems(str(folder), sources)
        return Listing.of_files(self.name, table, sources, labels, problems, splits)


BENCHMARKS = {
    benchmark.name: benchmark
    for benchmark in [
        Benchmark("cub", "CUB_200_2011", _list_cub),
        Benchmark("aircraft", "fgvc-aircraft-2013b", _list_aircraft, banner=20),
        Benchmark("cars", "stanford_cars", _list_cars),
    ]
}


def find_benchmark(name: str) -> Benchmark:
    if name.lower() not in BENCHMARKS:
        raise HrnError(f"{unknown('data set', name, BENCHMARKS)} Your own photos go in --data.")
    return BENCHMARKS[name.lower()]
