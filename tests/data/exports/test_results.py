import json
from pathlib import Path

import pandas as pd
import pytest

import hrn
from hrn.data.exports.export import BOX
from hrn.data.exports.results import write_camtrap_dp, write_megadetector
from hrn.errors import HrnError
from hrn.taxonomy import Taxonomy

TREE = Taxonomy(
    ["family", "species"], [["Canidae", "Vulpes vulpes"], ["=Felidae"], ["empty"], ["human"]]
)
LEFT, RIGHT = [0.1, 0.2, 0.3, 0.4], [0.6, 0.2, 0.4, 0.4]
OBSERVATIONS = "observationID,deploymentID,mediaID,observationType", "o1,d0,m0,blank"


def answer(image, label="", box=(), error=""):
    path = TREE.paths[TREE.find(label)] if label else ()
    row = {"image": image, "label": label, "level": TREE.levels[len(path) - 1] if path else ""}
    row |= {"confidence": 0.9 if path else None, "error": error}
    row |= dict(zip(TREE.levels, [*path, "", ""], strict=False))
    return pd.DataFrame([row | dict(zip(BOX, box, strict=False))])


def never():
    raise AssertionError("The work began before the refusal.")
    yield


def table(name):
    return pd.read_csv(f"out/{name}.csv", dtype=str, keep_default_na=False)


@pytest.mark.parametrize("prefix", ["", "frames\\"])
def test_megadetector_keeps_the_detectors_results(prefix, write):
    Path("frames").mkdir()
    boxes = [
        {"category": "1", "conf": 0.9, "bbox": LEFT, "classifications": [["77", 1.0]]},
        {"category": "1", "conf": 0.8, "bbox": [0.6, 0.2, 0.45, 0.4]},
        {"category": "2", "conf": 0.7, "bbox": LEFT},
        {"category": "1", "conf": 0.01, "bbox": [0, 0, 0.1, 0.1]},
    ]
    frames = [
        {"file": f"{prefix}c\\a.jpg", "detections": boxes, "datetime": "2024"},
        {"file": f"{prefix}a.jpg", "detections": []},
        {"file": f"{prefix}b.jpg", "failure": "unreadable", "detections": None},
    ]
    categories = {"1": "animal", "2": "person"}
    write(
        "md.json",
        {"info": {"detector": "v5"}, "detection_categories": categories, "images": frames},
    )
    answers = [answer("frames/c/a.jpg", "Vulpes vulpes", LEFT), answer("frames/a.jpg", "Canidae")]
    answers += [answer("frames/c/a.jpg", "Canidae", RIGHT), answer("frames/b.jpg", error="bad")]
    write_megadetector(answers, TREE, "out.json", source="frames", boxes="md.json")
    result = json.loads(Path("out.json").read_text())
    boxes[0]["classifications"], boxes[1]["classifications"] = [["0", 0.9]], [["1", 0.9]]
    assert result["images"] == frames
    assert result["classification_categories"] == {"0": "Vulpes vulpes", "1": "Canidae"}
    assert result["classification_category_descriptions"]["0"] == "Canidae;Vulpes vulpes"
    assert (result["info"]["detector"], result["detection_categories"]) == ("v5", categories)
    with pytest.raises(HrnError, match="not as hrn left it"):
        write_megadetector(never(), TREE, "md.json", boxes="md.json")


def test_megadetector_without_a_detector(save):
    for n in range(4):
        save(f"frames/{n}.jpg", n)
    answers = [answer(f"frames/{n}.jpg", name) for n, name in enumerate(["empty", "human", ""])]
    answers.append(answer("frames/3.jpg", error="damaged"))
    write_megadetector(answers, TREE, "out.json", source="frames")
    whole = {"bbox": [0, 0, 1, 1]}
    assert json.loads(Path("out.json").read_text())["images"] == [
        {"file": "0.jpg", "detections": []},
        {"file": "1.jpg", "detections": [{"category": "2", "conf": 0.9, **whole}]},
        {"file": "2.jpg", "detections": [{"category": "1", "conf": 0.5, **whole}]},
        {"file": "3.jpg", "detections": None, "failure": "damaged"},
    ]


def test_a_package_gains_machine_observations(package, read, rows):
    source = package(*OBSERVATIONS, project={"observationLevel": ["event"]})
    answers = [answer("f/1.jpg", "Vulpes vulpes", LEFT), answer("f/1.jpg", "=Felidae", RIGHT)]
    answers += [answer("f/2.jpg", "empty"), answer("f/4.jpg"), answer("f/5.jpg", error="damaged")]
    for origin in (source, "out"):  # The second time, its own answers are replaced.
        write_camtrap_dp(answers, TREE, "out", source=origin)
    for name in ("deployments", "media"):
        given = pd.read_csv(f"dp/{name}.csv", dtype=str)
        assert table(name)[list(given)].equals(given)
        assert Path(f"out/{name}.csv").read_bytes()[:1].isalpha()  # no byte-order mark
    found = table("observations")
    assert found.shape == (6, 28) and found["observationID"].is_unique
    shown = ["deploymentID", "mediaID", "observationType", "scientificName", "bboxX"]
    assert found[shown].agg("|".join, axis=1).tolist() == [
        *("d0|m0|blank||", "d0|m1|animal|Vulpes vulpes|0.1", "d0|m1|animal|'=Felidae|0.6"),
        *("d0|m2|blank||", "d1|m4|unknown||", "d1|m5|unclassified||"),
    ]
    assert found["eventEnd"][1] == "2024-05-01T12:01:00+02:00"
    descriptor = json.loads(Path("out/datapackage.json").read_text())
    assert descriptor["taxonomic"][0] == {"scientificName": "Vulpes vulpes", "taxonRank": "species"}
    assert descriptor["project"]["observationLevel"] == ["event", "media"]
    assert "hash" not in descriptor["resources"][0]
    assert set(rows(read("out"), "type")[1:]) == {""}  # Guesses never come back as labels.
    with pytest.raises(HrnError, match="not as hrn left it"):
        write_camtrap_dp(never(), TREE, "dp", source=source)


def test_a_fetched_package_gains_them_too(package, site, jpeg):
    source = package(*OBSERVATIONS)
    media = Path("dp/media.csv")
    media.write_text(media.read_text().replace(",f/", f",{site.url}/"))
    site.pages |= {f"/{n}.jpg": jpeg(n) for n in range(6)}
    photos = pd.read_csv(hrn.fetch(source, "frames", allow_private=True))["image"]
    write_camtrap_dp([answer(photos[4], "Canidae")], TREE, "out", source="frames")
    assert table("observations")["mediaID"].tolist() == ["m0", "m4"]
    assert table("media")["filePath"][4] == f"{site.url}/4.jpg"


def test_a_skipped_rank_is_no_name(package):
    tree = Taxonomy(["class", "order", "family"], [["Testudines", "Testudines (no order)", "F"]])
    names = {"class": "Testudines", "order": tree.name(1), "family": ""}
    row = answer("f/1.jpg").assign(label=tree.name(1), level="order", confidence=0.9, **names)
    write_camtrap_dp([row], tree, "out", source=package(*OBSERVATIONS))
    assert json.loads(Path("out/datapackage.json").read_text())["taxonomic"] == [
        {"scientificName": "Testudines", "taxonRank": "class"}
    ]


def test_a_package_from_a_table(write):
    header = "image,deployment_id,timestamp,latitude,longitude"
    lines = ["b.png,c1,2024-05-02 10:00:00Z,51.5,-4", "a.jpg,c1,2024-05-01T10:00:00+02:00,51.5,-4"]
    write_camtrap_dp([answer("a.jpg", "human")], TREE, "out", source=write("t.csv", header, *lines))
    row = table("deployments").iloc[0]
    assert row[row != ""].tolist() == [
        *("c1", "51.5", "-4.0", "2024-05-01T10:00:00+02:00", "2024-05-02T10:00:00+00:00")
    ]
    assert table("media")["fileMediatype"].tolist() == ["image/png", "image/jpeg"]
    assert table("observations")["mediaID"].tolist() == [table("media")["mediaID"][1]]
    for line, message in [
        ("a.jpg,c1,2024-05-01T10:00:00,51,4", "row 2: timestamp .* has no time zone"),
        ("a.jpg,c1,2024-05-01T10:00:00Z,151,4", "row 2: latitude '151'"),
        ("../a.jpg,c1,2024-05-01T10:00:00Z,51,4", "row 2: image .* is no path down from the table"),
    ]:
        with pytest.raises(HrnError, match=message):
            write_camtrap_dp(never(), TREE, "out", source=write("t.csv", header, line))
    with pytest.raises(
        HrnError, match="needs each photo's deploymentID, timestamp, latitude, long"
    ):
        write_camtrap_dp(never(), TREE, "other", source=Path())
