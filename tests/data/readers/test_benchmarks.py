import io
import json
import shutil
from itertools import product
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy.io import savemat

from hrn.data.read import read_collection, read_for_scoring
from hrn.data.readers import benchmarks
from hrn.data.readers.taxonomies import read_taxonomy
from hrn.data.relabel import relabel
from hrn.errors import HrnError
from hrn.files import data_dir
from hrn.taxonomy import Taxonomy


@pytest.fixture
def jpeg(picture):
    def encode(seed):
        picture(seed, (40, 60)).save(content := io.BytesIO(), "JPEG")
        return content.getvalue()

    return encode


@pytest.fixture
def cub(server, jpeg, monkeypatch):
    """Two species, numbered unlike the original. The test photos are copies of the others."""
    files = {
        "classes.txt": b"1 007.Red_legged_Kittiwake\n2 009.Blue_Jay\n",
        "images.txt": b"1 k/1.jpg\n2 j/2.jpg\n3 k/3.jpg\n4 j/4.jpg\n",
        "image_class_labels.txt": b"1 1\n2 2\n3 1\n4 2\n",
        "train_test_split.txt": b"1 1\n2 1\n3 0\n4 0\n",
        **{f"images/{'jk'[n % 2]}/{n}.jpg": jpeg(n % 2) for n in range(1, 5)},
    }
    members = {f"CUB_200_2011/{name}": content for name, content in files.items()}
    monkeypatch.setattr(benchmarks, "CUB", server.offer_archive("cub.tgz", members))
    return data_dir() / "CUB_200_2011"


def names(collection):
    return [collection.tree.name(node) for node in collection.nodes]


def test_a_part_of_cub_is_pruned_but_never_thinned(cub, caplog):
    caplog.set_level("INFO", "hrn")
    collection = read_collection(dataset="cub", taxonomy="cub-paper", test_fraction=0)
    assert (collection.name, collection.complete) == ("cub-2", True)
    assert "2 of its 200 classes" in caplog.text
    assert collection.tree.paths[0] == ("Coraciiformes",)
    assert names(collection) == ["Red legged Kittiwake", "Blue Jay"] * 2
    assert collection.table["split"].tolist() == ["train", "train", "test", "test"]


def test_scoring_finds_a_benchmarks_leaves_in_another_tree(cub):
    collection, unknown = read_for_scoring(read_taxonomy("cub-paper"), dataset="cub")
    assert (names(collection), unknown) == (["Red legged Kittiwake", "Blue Jay"], 0)
    crows = Taxonomy("123", [("Passeriformes", "Corvidae", "Fish Crow")])
    collection, unknown = read_for_scoring(crows, dataset="cub")
    assert (names(collection), unknown) == (["", "Corvidae"], 2)


@pytest.mark.parametrize(
    ("lost", "message"), [("images/j/2.jpg", "no such file"), ("images.txt", "not a whole copy")]
)
def test_a_damaged_copy(lost, message, cub):
    read_collection(dataset="cub")
    (cub / lost).unlink()
    with pytest.raises(HrnError, match=message):
        read_collection(dataset="cub")


def test_an_unknown_data_set():
    with pytest.raises(HrnError, match="Did you mean 'cars'"):
        read_collection(dataset="car")


def test_aircraft(server, jpeg, monkeypatch):
    files = {
        "images_variant_trainval.txt": b"0747566 A380\n0000002 F/A-18\n",
        "images_variant_test.txt": b"0000003 Cessna 172\n",
        **{f"images/{n:07}.jpg": jpeg(n) for n in (747566, 2, 3)},
    }
    members = {f"fgvc-aircraft-2013b/data/{name}": content for name, content in files.items()}
    monkeypatch.setattr(benchmarks, "AIRCRAFT", server.offer_archive("a.tar.gz", members))
    collection = read_collection(dataset="aircraft")
    assert names(collection) == ["A380", "F/A-18", "Cessna 172"]
    assert collection.tree.level[collection.nodes].tolist() == [2, 2, 2]
    assert collection.photos[0].open().size == (40, 40)


def test_cars_from_parquet_are_joined_by_name(server, jpeg, monkeypatch):
    models = ["Ram C/V Cargo Van Minivan 2012", "Acura RL Sedan 2012"]
    about = json.dumps({"info": {"features": {"label": {"names": models}}}})
    remotes = []
    for seed, split in enumerate(["train", "test"]):
        rows = [{"image": {"bytes": jpeg(2 * seed + n), "path": None}, "label": n} for n in (0, 1)]
        shard = pa.Table.from_pylist(rows, metadata={"huggingface": about})
        pq.write_table(shard, content := io.BytesIO())
        remotes.append(server.offer(f"{split}-00000-of-00001.parquet", content.getvalue()))
    monkeypatch.setattr(benchmarks, "CARS", remotes)
    for _ in range(2):
        collection = read_collection(dataset="cars")
        assert names(collection) == models * 2
        assert collection.table["split"].tolist() == ["train", "train", "test", "test"]
    assert [Path(path).read_bytes() for path in collection.table["source"]] == [
        *map(jpeg, range(4))
    ]
    assert len(server.starts) == 2


@pytest.mark.parametrize("nested", [False, True])
def test_cars_in_the_original_layout(nested, save):
    folder, models = data_dir() / "stanford_cars", ["Acura RL Sedan 2012", "BMW M3 Coupe 2012"]
    (folder / "devkit").mkdir(parents=True)
    savemat(folder / "devkit/cars_meta.mat", {"class_names": np.array(models, object)})
    entries = np.array([("1.jpg", 2), ("2.jpg", 1)], [("fname", object), ("class", object)])
    for name in ["devkit/cars_train_annos.mat", "cars_test_annos_withlabels.mat"]:
        savemat(folder / name, {"annotations": entries})
    for seed, (part, name) in enumerate(product(["cars_train", "cars_test"], entries["fname"])):
        save(folder / part / (part * nested) / name, seed)
    assert names(read_collection(dataset="cars")) == models[::-1] * 2


@pytest.mark.parametrize(
    ("name", "sizes", "kept"),
    [
        ("cub", [5994, 5794], [4200, 3000, 1800, 600]),
        pytest.param("aircraft", [6667, 3333], [4700, 3367, 2067, 700], marks=pytest.mark.slow),
        pytest.param("cars", [8144, 8041], [5796, 4123, 2531, 917], marks=pytest.mark.slow),
    ],
)
def test_official_lists(name, sizes, kept, real_data, jpeg):
    benchmark, tree = benchmarks.BENCHMARKS[name], read_taxonomy(name)
    lists, folder = real_data / "metadata" / benchmark.folder, data_dir() / benchmark.folder
    for file in filter(Path.is_file, lists.rglob("*")):
        (copy := folder / file.relative_to(lists)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
    # Links, because tens of thousands of files with blocks of their own are slow to clear away.
    (stand_in := Path("stand-in.jpg")).write_bytes(jpeg(0))
    for source in map(Path, benchmark.list(tree).sources):
        source.parent.mkdir(exist_ok=True, parents=True)
        source.hardlink_to(stand_in)

    collection = read_collection(dataset=name)
    assert (collection.name, collection.tree) == (name, tree)
    assert [len(collection.split(split)) for split in ("train", "test")] == sizes
    assert tree.at_leaf(collection.nodes).all()
    relabelled = [relabel(collection, r, 0).split("train").nodes for r in (0.3, 0.5, 0.7, 0.9)]
    assert [tree.at_leaf(nodes).sum() for nodes in relabelled] == kept


def test_real_photos(real_data, monkeypatch):
    monkeypatch.setenv("HRN_DATA_DIR", str(real_data))
    collection = read_collection(dataset="cub")
    assert (collection.name, collection.tree.sizes) == ("cub-50", [9, 20, 50])
    assert collection.table["split"].value_counts().to_dict() == {"train": 1500, "test": 1389}
