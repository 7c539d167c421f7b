import numpy as np
import pandas as pd
import pytest
from PIL import ExifTags, Image, ImageEnhance

from hrn.data.read import read_collection
from hrn.data.similarity import TOLERANCE, connect, near_identical
from hrn.data.splits import tie_near_copies


@pytest.fixture
def frame(picture):
    def make(labels, **columns):
        images = pd.Series([picture(seed) for seed in range(len(labels))], dtype=object)
        return pd.DataFrame({"image": images, "label": labels, **columns})

    return make


def splits(data, **options):
    return read_collection(data=data, **options).table["split"]


@pytest.mark.parametrize(
    ("written", "read"),
    [
        (["train", "", "Valid", "TEST"], ["train", "train", "val", "test"]),
        (["train", "", "validation", "val"], ["train", "train", "test", "test"]),
    ],
)
def test_a_split_column_fixes_the_split(written, read, frame):
    assert splits(frame(list("abab"), split=written)).tolist() == read


def test_about_a_fifth_is_held_out_and_every_label_keeps_a_photo(frame):
    data = frame(["a > x"] * 200 + ["a"] * 50 + ["b"] * 4 + ["c"] + [""] * 5)
    assert 0.15 < (splits(data) == "test").mean() < 0.25
    assert splits(data).equals(splits(data))
    assert not splits(data, seed=1).equals(splits(data))
    assert (
        (splits(data, test_fraction=0.99) == "train")
        .groupby(data["label"])
        .any()[["a > x", "b", "c"]]
        .all()
    )


@pytest.mark.parametrize("seed", range(3))
def test_a_photo_keeps_its_side_as_labels_and_photos_are_added(seed, frame):
    data = frame(np.random.default_rng(seed).choice(list("abcd"), 160))
    final = splits(data, seed=seed)
    fewer_labels = data.assign(label=data["label"].where(data.index >= 40, ""))
    assert splits(fewer_labels, seed=seed).tolist() == final.tolist()
    assert splits(data[40:][::-1], seed=seed).tolist() == final[40:][::-1].tolist()


@pytest.mark.parametrize("header", ["observation", "observation_id", "seq_id", "Event ID", "burst"])
def test_familiar_headers_name_observations(header, frame):
    data = frame(list("aaaabbbb") * 10, **{header: np.arange(80) // 4})
    table = read_collection(data=data).table
    assert table["observation"].tolist() == (np.arange(80) // 4 * 4).tolist()
    assert set(table.groupby("observation")["split"].nunique()) == {1}
    assert set(table["split"]) == {"train", "test"}


def test_the_clock_and_camera_tell_bursts(picture):
    shots = ["A 10:00:00", "B 10:00:01", "A 10:00:08", "A 10:00:16", "A 10:05:00"]
    shots += ["A 00:00:00"] * 2  # a mere date
    for at, (camera, time) in enumerate(map(str.split, shots)):
        exif = Image.Exif()
        exif[ExifTags.Base.Model] = camera
        exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = f"2024:05:01 {time}"
        picture(at).save(f"{at}.jpg", exif=exif)
    data = pd.DataFrame({"image": [f"{at}.jpg" for at in range(7)], "label": list("abaaabb")})
    assert read_collection(data=data).table["group"].tolist() == [0, 1, 0, 0, 4, 5, 6]
    by_site = read_collection(data=data.assign(group=list("pqrrstu")))
    assert by_site.table["group"].tolist() == [0, 1, 2, 2, 4, 5, 6]


def test_look_alikes_do_not_chain_every_site_together(picture):
    scenes = np.stack([picture(seed // 2) for seed in range(1, 21)])
    noise = np.random.default_rng(0).normal(0, 2, scenes.shape)
    frames = pd.Series(list((scenes + noise).clip(0, 255).astype(np.uint8)))
    data = pd.DataFrame({"image": frames, "label": list("ab") * 10, "group": np.arange(20) // 2})
    table = read_collection(data=data).table
    assert table["group"].nunique() == 10 and (table["split"] == "test").any()


def test_a_shared_background_is_no_burst(picture, caplog):
    """Every frame is within the tolerance of every other, and only the last is a copy."""
    scene = np.asarray(picture(0), float)
    frames = [np.uint8(0.9 * scene + 0.1 * np.asarray(picture(seed))) for seed in range(1, 200)]
    frames.append(np.asarray(Image.fromarray(frames[0]).resize((96, 64))))
    data = pd.DataFrame({"image": pd.Series(frames), "label": ["a", "b"] * 100})
    table = read_collection(data=data.assign(split=["train"] * 150 + ["test"] * 50)).table
    assert [message.split(": Near")[0] for message in caplog.messages] == [
        "The DataFrame, rows 0, 199"
    ]
    assert table["group"].nunique() == 199


def test_consecutive_frames_stay_together_however_many(picture):
    rng = np.random.default_rng(0)
    clips = np.stack([picture(seed) for seed in range(6)]).repeat(30, axis=0)
    frames = (clips + rng.normal(0, 9, clips.shape)).clip(0, 255).astype(np.uint8)
    data = pd.DataFrame({"image": pd.Series(list(frames)), "label": ["a"] * 90 + ["b"] * 90})
    assert read_collection(data=data).table["group"].tolist() == sorted([*range(0, 180, 30)] * 30)


@pytest.fixture
def encoded(frame):
    """A table of frames, and an encoder that sets them `spread` apart within each burst of four.

    Distinct photos lie `variety` apart within each of five classes. A crop moves features by 0.1.
    """

    def make(spread, variety, scale=1, **columns):
        rng, own = np.random.default_rng(0), np.arange(160)
        classes, subjects, frames = rng.normal(size=(3, 160, 64))
        features = classes[own % 20 // 4] + variety * subjects[own // 4] + spread * frames
        data = frame(list("aaaabbbbccccddddeeee") * 8, **columns)
        rows = {id(image): row for row, image in enumerate(data["image"])}

        def embed(photos):
            moved = [0.1 * rng.normal(size=64) * bool(photo.box) for photo in photos]
            shared = np.full((len(photos), 64), 3 * (scale - 1))
            return np.c_[features[[rows[id(photo.source)] for photo in photos]] + moved, shared]

        return read_collection(data=data), embed

    return make


@pytest.mark.parametrize("scale", [1, 4])
def test_features_tie_bursts_whatever_their_scale(scale, encoded):
    collection, embed = encoded(0.1, 0.5, scale)
    assert collection.table["group"].is_unique
    table = tie_near_copies(collection, embed).table
    assert (
        table["observation"].tolist() == table["group"].tolist() == sorted([*range(0, 160, 4)] * 4)
    )
    assert set(table.groupby("group")["split"].nunique()) == {1}
    assert 0.1 <= (table["split"] == "test").mean() <= 0.4


@pytest.mark.parametrize(("spread", "variety"), [(0.05, 0), (0.3, 2)])
def test_features_leave_a_uniform_class_and_a_rare_one_apart(spread, variety, encoded):
    collection, embed = encoded(spread, variety)
    assert tie_near_copies(collection, embed).table.equals(collection.table)


def test_features_only_warn_of_a_users_own_split(encoded, caplog):
    collection, embed = encoded(0.1, 0.5, split=["test"] * 6 + ["train"] * 154)
    assert tie_near_copies(collection, embed).table["split"].equals(collection.table["split"])
    assert "4 photos look like frames of bursts that your split parts" in caplog.text


def test_nothing_is_embedded_where_observations_are_named(encoded):
    collection, _ = encoded(0.1, 0.5, observation=range(160))
    assert tie_near_copies(collection, None) is collection


def test_a_fraction_of_zero_trains_on_everything(frame):
    assert set(splits(frame(list("ab") * 5), test_fraction=0)) == {"train"}
    assert set(splits(frame(list("abab"), split=["", "", "val", "test"]), test_fraction=0)) == {
        "train"
    }


@pytest.mark.parametrize("seed", range(5))
def test_groups_and_bursts_never_straddle_a_drawn_split(seed, frame):
    rng = np.random.default_rng(seed)
    groups = [f"Cam {number}" if number < 12 else "" for number in rng.integers(0, 24, 50)]
    first = frame(rng.choice(["a", "b", "c", ""], 50), group=groups).assign(id=range(50))
    again = first.sample(20, random_state=seed).assign(group="")
    again["image"] = [
        ImageEnhance.Brightness(image.crop((1, 0, 48, 32))).enhance(0.97)
        for image in again["image"]
    ]
    data = pd.concat([first, again]).sample(frac=1, random_state=seed).reset_index(drop=True)
    drawn = splits(data, seed=seed)
    assert set(drawn.groupby(data["id"]).nunique()) == {1}
    assert set(drawn.groupby(data["group"]).nunique().drop("")) == {1}
    assert 0.1 <= (drawn == "test").mean() <= 0.4


def test_a_split_that_groups_prevent_is_warned_of(frame, caplog):
    assert set(splits(frame(list("ab") * 5, group="one camera"))) == {"train"}
    assert "Only 0 of 10 labelled photos can be held out" in caplog.text


def test_conflicting_copies_are_never_scored(frame, picture):
    data = frame(list("ab") * 6)
    data["image"] = [picture(max(1, seed)) for seed in range(12)]
    assert set(splits(data, test_fraction=0.9)[:2]) == {"train"}
    collection = read_collection(data=data.assign(split=["test"] * 4 + ["train"] * 8))
    assert collection.split("test").table["row"].tolist() == [2, 3]


def test_only_exact_leaks_leave_a_users_own_split(frame, picture, caplog):
    data = frame(list("abab"), split=["train", "train", "test", "test"])
    data["image"] = [picture(0), picture(1), picture(0), picture(1, (96, 64))]
    assert read_collection(data=data).table["row"].tolist() == [0, 1, 3]
    assert "rows 0, 2: One photo is in test and train" in caplog.text
    assert "rows 1, 3: Near-identical photos" in caplog.text


def test_near_identical_agrees_with_comparing_every_pair(picture):
    rng = np.random.default_rng(0)
    originals = np.stack([picture(seed, (12, 12)) for seed in range(300)])
    copies = originals[:60] + rng.normal(0, 5, (60, 12, 12, 3))
    pictures = rng.permutation(np.concatenate([originals, copies])).clip(0, 255).astype(np.uint8)
    exact, contrast = pictures.astype(float), pictures.var(axis=(1, 2)).mean(axis=1)
    slow = [
        [a, b]
        for a in range(len(exact))
        for b, distance in enumerate((exact - exact[a]).var(axis=(1, 2, 3)))
        if a < b and distance < TOLERANCE**2 * min(contrast[a], contrast[b])
    ]
    assert len(slow) == 60
    assert near_identical(pictures).tolist() == slow


def test_blank_pictures_are_not_alike():
    assert not len(near_identical(np.arange(9, dtype=np.uint8).repeat(432).reshape(9, 12, 12, 3)))


@pytest.mark.parametrize("seed", range(20))
def test_connect_agrees_with_merging_sets(seed):
    pairs = np.random.default_rng(seed).integers(0, 40, (2 * seed, 2))
    sets = [{item} for item in range(40)]
    for a, b in pairs:
        merged = sets[a] | sets[b]
        for item in merged:
            sets[item] = merged
    assert connect(40, pairs).tolist() == list(map(min, sets))
