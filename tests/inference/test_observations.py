from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

import hrn
from hrn.inference.observations import Pooling
from hrn.taxonomy import Taxonomy

TREE = Taxonomy(["family", "species"], [("blank",), ("deer", "red"), ("deer", "roe")])


def pooled(*photos, copies=False):
    """From each photo's blank, red and roe, to the observation's."""
    blank, red, roe = np.array(photos, float).T
    features = np.ones((len(photos), 4)) if copies else np.eye(len(photos))
    return Pooling(TREE)(np.c_[blank, red + roe, red, roe], features)[[0, 2, 3]]


def test_independent_photos_multiply_their_odds_and_copies_do_not():
    photo = (0, 0.75, 0.25)
    assert pooled(photo, photo)[1] == pytest.approx(0.9, abs=1e-3)
    assert pooled(*[photo] * 9, copies=True) == pytest.approx(photo, abs=1e-5)


def test_blank_unfamiliar_and_unreadable_frames_do_not_outvote_an_animal():
    animal = (0.01, 0.9, 0.09)
    for other in [(0.999, 0, 0.001), (0, 0, 0.001), (np.nan,) * 3]:
        assert pooled(other, animal, other) == pytest.approx(animal, abs=0.01)
    assert pooled(*[(0.99, 0.01, 0)] * 5)[0] == pytest.approx(0.99)
    assert pooled(*[(0, 0.02, 0)] * 5).sum() == pytest.approx(0.02)


def test_photos_that_contradict_each_other_leave_it_at_their_ancestor():
    assert pooled((0, 0.999999, 1e-6), (0, 1e-3, 0.999))[1:] == pytest.approx([0.5] * 2, abs=0.05)


@pytest.mark.parametrize("seed", range(10))
def test_copies_give_the_photos_own_probabilities_in_any_tree(seed, random_tree):
    tree = random_tree(seed)
    mass = 0.8 * np.random.default_rng(seed).dirichlet(np.ones(len(tree)))
    nodes = np.arange(len(tree))
    probabilities = tree.contains(nodes[:, None], nodes) @ mass
    found = Pooling(tree)(np.stack([probabilities] * 3), np.ones((3, 5)))
    np.testing.assert_allclose(found, probabilities, atol=1e-5)


def test_a_row_per_observation_keeps_the_cells_that_agree(trained, save, hrn_cli):
    a, b, c, d = (save(f"{number}.jpg", number) for number in range(4))
    Path("t.csv").write_text(
        "image,event_id,deployment,frame\n"
        f"{a},1,north,1\n{b},1,south,1\n{c},,south,1\n{d},1,north,2\ngone.jpg,1,south,1\n"
    )
    table = trained.predict("t.csv", per="observation")
    assert table[["observation", "photos", "deployment", "frame"]].to_numpy().tolist() == [
        ["1", 2, "north", ""],
        ["1", 2, "south", "1"],
        ["2.jpg", 1, "south", "1"],
    ]
    assert table["images"][0] == "0.jpg | 3.jpg" and "gone.jpg" in table["error"][1]
    alone = trained.predict([b, c])["order_p"]
    np.testing.assert_allclose(table["order_p"][1:], alone, atol=1e-4)
    assert len(trained.predict(["t.csv", "t.csv"], per="observation")) == 6
    result = hrn_cli("predict", "t.csv", "--per", "observation", "--model", trained.run.folder)
    assert "observation" in result.stdout and "1 of 3 observations" in result.stderr


def test_in_a_folder_the_cameras_clock_tells_the_bursts(trained, picture, save):
    for seed, name in enumerate(["a/00", "a/02", "a/40", "b/01"]):
        exif = Image.Exif()
        taken = f"2024:05:01 10:00:{name[2:]}"
        exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = taken
        (path := Path(f"cameras/{name}.jpg")).parent.mkdir(parents=True, exist_ok=True)
        picture(seed).save(path, exif=exif)
    assert trained.predict("cameras", per="observation")["photos"].tolist() == [2, 1, 1]
    with pytest.raises(hrn.HrnError, match="Nothing says which photos belong together"):
        trained.predict(save("plain/a.jpg", 0).parent, per="observation")
