import json
from pathlib import Path

import pytest

from hrn.data.checks import check
from hrn.data.read import read_collection
from hrn.data.samples import list_samples
from hrn.errors import HrnError

LEFT, RIGHT = (0, 0, 0.5, 1), (0.5, 0, 0.5, 1)


def detections(frames, file="boxes.json"):
    """Write MegaDetector's JSON from each frame's (category, box) pairs."""
    images = [
        {"file": name, "detections": [{"category": c, "conf": 0.9, "bbox": b} for c, b in found]}
        for name, found in frames.items()
    ]
    categories = {"1": "animal", "2": "person"}
    Path(file).write_text(json.dumps({"images": images, "detection_categories": categories}))
    return file


def test_two_boxes_in_a_frame_are_two_samples_on_one_side(save):
    rows = [
        f"{save(f'{at}.png', at)},{label},{','.join(map(str, box))}"
        for at in range(20)
        for label, box in [("a", LEFT), ("b", RIGHT)]
    ]
    Path("t.csv").write_text("\n".join(["image,label,box_x,box_y,box_width,box_height", *rows]))
    findings = check("t.csv")
    assert (findings.warnings, findings.levels[0]["photos"]) == ([], 40)
    table, photos = findings.collection.table, findings.collection.photos
    assert table["id"].is_unique
    assert set(table.groupby("image")["split"].nunique()) == {1}
    assert [photo.box for photo in photos[:2]] == [LEFT, RIGHT]


@pytest.mark.parametrize("box", ["10,10,200,100", "0.1,0.1,0,0.5", "0.1,,0.2,0.2", "a,b,c,d"])
def test_what_is_no_box_is_an_error(box, table):
    data = table("label,box_x,box_y,box_width,box_height", "a,,,,", f"b,{box}")
    assert [(error.kind, error.rows) for error in check(data).errors] == [("bad-box", [3])]


def test_a_frames_label_goes_to_the_detections_that_it_can_mean(table):
    data = table("label", "deer", "deer", "human", "empty")
    mixed = [("1", LEFT), ("2", RIGHT)]
    frames = {"0.png": [("1", LEFT), ("1", RIGHT)], "1.png": mixed, "2.png": mixed, "3.png": []}
    collection = read_collection(data=data, boxes=detections(frames))
    assert collection.table["row"].tolist() == [0, 0, 1, 2, 3]
    assert [photo.box for photo in collection.photos] == [LEFT, RIGHT, LEFT, RIGHT, None]


@pytest.mark.parametrize("start", ["", "set/", "set\\"])
def test_a_boxes_file_finds_frames_of_one_name_in_their_own_folders(start, save):
    save("set/a/1.png", 0)
    save("set/b/1.png", 1)
    file = detections({f"{start}a/1.png": [("1", LEFT)], f"{start}b/1.png": [("1", RIGHT)]})
    assert [photo.box for photo in read_collection(data="set", boxes=file).photos] == [LEFT, RIGHT]
    assert [sample.photo.box for sample in list_samples("set", file)] == [LEFT, RIGHT]


def test_frames_that_a_boxes_file_lacks_are_named(table, caplog):
    data = table("label", "a", "b")
    read_collection(data=data, boxes=detections({"0.png": []}))
    assert "does not list 1 photos" in caplog.text
    with pytest.raises(HrnError, match="lists none of the photos"):
        read_collection(data=data, boxes=detections({"other.png": []}))


@pytest.mark.parametrize("text", ["image\tnote\na.png\tx\nb.png\ty\n", "a.png\nb.png\n"])
def test_a_text_file_lists_photos(text, save, picture):
    save("set/a.png", 0)
    save("set/b.png", 1)
    Path("set/list.txt").write_text(text)
    samples = list(list_samples("set/list.txt"))
    assert [sample.id for sample in samples] == ["a.png", "b.png"]
    assert samples[1].photo.open().tobytes() == picture(1).tobytes()


def test_bytes_and_open_files_are_photos(save, picture):
    with (path := save("a.png", 0)).open("rb") as file:
        samples = list(list_samples([path.read_bytes(), file]))
    assert [sample.id for sample in samples] == ["<bytes>", "a.png"]
    assert {sample.photo.open().tobytes() for sample in samples} == {picture(0).tobytes()}
