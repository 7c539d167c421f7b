"""A labelling job's files: what it starts from, what it writes, and what survives."""

import resource
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import pytest

import hrn
from hrn import HrnError
from hrn.data.read import read_collection
from hrn.data.synthetic import creature_tree


@pytest.fixture
def photos(save):
    for number in range(6):
        save(f"photos/{number}.jpg", number)
    return Path("photos")


def table(path="labels.csv"):
    return pd.read_csv(path, dtype=str, keep_default_na=False)


def labels(labeller):
    return [" > ".join(answer.label) for answer in labeller.journal.state.answers]


@contextmanager
def no_room_beyond(size):
    """Writing a file past `size` bytes fails, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_every_acknowledged_answer_survives_kill_9():
    pd.DataFrame({"image": [f"{row}.jpg" for row in range(2000)]}).to_csv("in.csv", index=False)
    program = (
        "import hrn\n"
        "labeller = hrn.labeller('in.csv')\n"
        "for row in range(2000):\n"
        "    labeller.tell({f'{row}.jpg': f'Kind {row % 7}'})\n"
        "    print(row, flush=True)\n"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as child:
        acknowledged = [child.stdout.readline() for _ in range(8)]
        child.kill()
        acknowledged += child.stdout.readlines()
    expected = [f"Kind {int(row) % 7}" for row in acknowledged]
    assert list(table()["level1"][: len(expected)]) == expected
    assert labels(hrn.labeller("in.csv"))[: len(expected)] == expected
    assert not list(Path().glob("*edited*"))


def test_a_full_disk_refuses_the_answer_and_loses_none(photos):
    labeller = hrn.labeller(photos)
    labeller.tell({"0.jpg": "Crow"})
    before = Path("labels.csv").read_bytes()
    with no_room_beyond(0), pytest.raises(HrnError, match="disk has room"):
        labeller.tell({"1.jpg": "Jay"})
    assert labels(labeller)[:2] == labels(hrn.labeller(photos))[:2] == ["Crow", ""]
    assert Path("labels.csv").read_bytes() == before
    labeller.tell({"1.jpg": "Jay"})
    assert list(table()["level1"][:2]) == ["Crow", "Jay"]


def test_with_room_for_the_answer_alone_the_table_stays_whole_and_catches_up():
    data = pd.DataFrame({"image": [f"{row}.jpg" for row in range(100)], "note": "long " * 400})
    labeller = hrn.labeller(data, levels="kind")
    labeller.tell({"0.jpg": "Crow"})
    with no_room_beyond(100_000), pytest.raises(HrnError, match="answers are safe"):
        labeller.tell({"1.jpg": "Jay"})
    assert len(table()) == 100 and not list(Path().glob(".hrn-partial*"))
    hrn.labeller(data).save()
    assert list(table()["kind"][:2]) == ["Crow", "Jay"]


def test_the_users_files_are_never_changed(photos):
    Path("labels.csv").write_text("file,species,site\nphotos/0.jpg,Crow,n\nphotos/1.jpg,,s\n")
    before = {path: path.read_bytes() for path in Path().rglob("*.*")}
    with pytest.raises(HrnError, match="leaves it as it is"):
        hrn.labeller("labels.csv", out="labels.csv")
    hrn.labeller("labels.csv", levels="species").tell({"photos/1.jpg": "=Jay"})
    assert before == {path: path.read_bytes() for path in before}
    assert table("labels-2.csv").to_numpy().tolist() == [
        ["photos/0.jpg", "Crow", "given", "", "", "n"],
        ["photos/1.jpg", "'=Jay", "person", "", "", "s"],
    ]


def test_a_job_goes_on_from_its_photos_or_its_table_and_takes_in_new_photos(photos, save):
    hrn.labeller(photos, creature_tree()).tell({"3.jpg": "Flyer"})
    save("photos/00.jpg", 9)
    (photos / "1.jpg").unlink()
    for again in (hrn.labeller(photos), hrn.labeller("labels.csv")):
        assert again.out.name == "labels.csv" and again.job.has_taxonomy
        assert dict(zip(again.job.samples.images, labels(again), strict=True))["3.jpg"] == "Flyer"
        assert "00.jpg" in again.job.samples.images


def test_a_job_moves_with_its_folder(photos):
    Path("here").mkdir()
    shutil.move(photos, "here")
    hrn.labeller("here/photos", out="here/labels.csv").tell({"0.jpg": "Crow"})
    shutil.move("here", "there")
    assert labels(hrn.labeller("there/photos", out="there/labels.csv"))[0] == "Crow"


def test_other_photos_start_another_job(photos, save):
    hrn.labeller(photos).tell({"0.jpg": "Crow"})
    save("others/0.jpg", 7)
    assert hrn.labeller("others").out.name == "labels-2.csv"
    with pytest.raises(HrnError, match="not the table of a job on these photos"):
        hrn.labeller("others", out="labels.csv")


def test_edits_in_a_spreadsheet_are_taken_over(photos):
    labeller = hrn.labeller(photos)
    labeller.tell({"0.jpg": "Crow", "1.jpg": "Crow", "2.jpg": "unknown"})
    edited = table().assign(mine="kept")
    edited.loc[1, "level1"] = "Jay"
    edited.to_csv("labels.csv", sep=";", index=False)
    labeller.tell({"3.jpg": "Duck"})
    assert list(table()["level1"][:4]) == ["Crow", "Jay", "unknown", "Duck"]
    assert "kept" in Path("labels-edited.csv").read_text()


@pytest.mark.parametrize(
    ("folders", "wanted", "expected"),
    [
        (["Crow", "Jay"], None, ["Crow", "Jay"]),
        (["2024-05-01", "Camera 2"], None, ["", ""]),
        (["DCIM/100CANON", "DCIM/101CANON"], None, ["", ""]),
        (["Crow", "unsorted"], None, ["Crow", ""]),
        (["Crow", "Jay"], False, ["", ""]),
        (["2023", "2024"], True, ["2023", "2024"]),
    ],
)
def test_subfolders_are_labels_unless_they_say_where_or_when(save, folders, wanted, expected):
    for seed, folder in enumerate(folders):
        save(f"photos/{folder}/a.jpg", seed)
    assert labels(hrn.labeller("photos", folder_labels=wanted)) == expected


def test_boxes_are_labelled_one_by_one(photos):
    boxes = {"box_x": [0, 0.5], "box_y": 0, "box_width": 0.5, "box_height": 1}
    labeller = hrn.labeller(pd.DataFrame({"image": "photos/0.jpg", **boxes}))
    labeller.tell(dict(zip(labeller.job.samples.images, ["Crow", "Jay"], strict=True)))
    collection = read_collection(data="labels.csv", test_fraction=0)
    assert [photo.box[0] for photo in collection.photos] == [0, 0.5]
    assert list(map(collection.tree.name, collection.nodes)) == ["Crow", "Jay"]


def test_a_damaged_journal_is_named_with_a_way_on(photos):
    hrn.labeller(photos).tell({"0.jpg": "Crow"})
    Path("labels.csv.journal").write_bytes(b"noise" * 1000)
    with pytest.raises(HrnError, match="move this file away"):
        hrn.labeller(photos)
    Path("labels.csv.journal").unlink()
    assert labels(hrn.labeller("labels.csv"))[0] == "Crow"


def test_the_default_encoder_reads_a_taxonomys_names(creatures, tiny_auto):
    labeller = hrn.labeller(creatures.parent / "photos", creature_tree(), image_size=64)
    assert len(labeller.ask(5)) == 5
    assert labeller.views().predictions.texts.shape == (13, 24)
    assert labeller.heat_map(0).size[0] >= 64


def test_an_unreadable_table_is_kept_and_can_be_written_anew(photos):
    labeller = hrn.labeller(photos)
    labeller.tell({"0.jpg": "Crow"})
    Path("labels.csv").write_text("")
    with pytest.raises(HrnError, match="move it away"):
        labeller.tell({"1.jpg": "Jay"})
    Path("labels.csv").unlink()
    hrn.labeller(photos).save()
    assert list(table()["level1"][:2]) == ["Crow", "Jay"]


def test_training_learns_from_people_and_never_from_proposals(creatures, quick):
    truth = table(creatures).set_index(table(creatures)["image"].str.removeprefix("photos/"))
    settings = {name: quick[name] for name in ("backbone", "image_size", "device")}
    labeller = hrn.labeller(creatures.parent / "photos", **settings)
    said = (truth["family"] + " > " + truth["species"])[::3].to_dict()
    said |= {"0001.jpg": "Striped swimmer", "0002.jpg": "not sure"}
    labeller.ask(1)
    labeller.tell(said | {"0004.jpg": "not a subject"})
    assert (table()["source"] == "proposed").sum() > 10

    collection = read_collection(data="labels.csv")
    names = [Path(image).name for image in collection.table["image"]]
    read = dict(zip(names, map(collection.tree.full_name, collection.nodes), strict=True))
    assert read == dict.fromkeys(truth.index.drop("0004.jpg"), "") | said | {"0002.jpg": ""}
    assert labeller.train().tree == collection.tree
