import json
import logging
from itertools import takewhile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from hrn.data.exports import read_export
from hrn.data.exports.export import BOX, Sheet, assemble
from hrn.data.exports.megadetector import read_boxes
from hrn.errors import HrnError

INATURALIST = (
    "id,quality_grade,image_url,scientific_name,taxon_id,taxon_family_name,taxon_subfamily_name,"
    "taxon_genus_name,taxon_species_name,local",
    "7,research,https://x.test/7,Larus canus canus,1,Laridae,Larinae,Larus,Larus canus,a.jpg",
    "8,needs_id,https://x.test/8/medium.jpg,Corvidae,2,Corvidae,,,,b.jpg",
    "9,research,,Pica pica,3,Corvidae,,Pica,Pica pica,",
)
OBSERVATIONS = (
    "deploymentID,mediaID,eventID,eventStart,eventEnd,observationLevel,observationType,"
    "scientificName,classificationMethod,bboxX,bboxY,bboxWidth,bboxHeight"
)


def test_a_plain_table_or_folder_is_no_export(write, read, save):
    assert read(write("labels.csv", "image,family,species,id", "a.jpg,F,s,1")) is None
    assert read(write("t.csv", "img_file_name,object_id,kind", "a.jpg,1,Copepod")) is None
    save("Fox/a.jpg", 0)
    write("images.csv", 'a "broken table')
    assert read_export(Path()) is None


def test_inaturalist(write, read, rows, save, caplog):
    caplog.set_level(logging.INFO, "hrn")
    path = write("observations.csv", *INATURALIST)
    with pytest.raises(HrnError, match=r"image_url holds web addresses.*on disk.*hrn fetch"):
        read(path)
    save("a.jpg", 0)
    export = read(path)
    assert rows(export) == ["a.jpg|Laridae|Larus|Larus canus", "b.jpg|Corvidae"]
    assert rows(export, "observation") == ["7", "8"]
    assert export.columns["quality_grade"].to_dict() == {2: "research", 3: "needs_id"}
    assert "is an iNaturalist export: 2 samples" in caplog.text
    assert "Rows with no photo are left out: 1." in caplog.text
    picked = export.with_levels(["taxon_family_name", "subfamily", "Species"])
    assert picked.levels == ["family", "subfamily", "species"]
    assert rows(picked)[0] == "a.jpg|Laridae|Larinae|Larus canus"
    with pytest.raises(HrnError, match=r"Unknown column 'famly'\. Did you mean 'family'"):
        export.with_levels(["famly"])


def test_inaturalist_without_the_lower_ranks(write, read, rows):
    header = "image_url,scientific_name,taxon_id,taxon_family_name,image"
    lines = ",Pica pica pica,1,Corvidae,a.jpg", ",Pica,2,Corvidae,b.jpg", ",Larinae,3,Laridae,c.jpg"
    assert rows(read(write("o.csv", header, *lines))) == [
        *("a.jpg|Corvidae|Pica|Pica pica", "b.jpg|Corvidae|Pica", "c.jpg|Laridae")
    ]
    export = read(write("o.csv", header.replace("taxon_family_name", "place"), *lines))
    assert rows(export) == ["a.jpg|Pica pica", "b.jpg|Pica", "c.jpg|Larinae"]


def test_gbif(write, read, rows, monkeypatch):
    monkeypatch.setattr("hrn.data.exports.export._ROWS_AT_ONCE", 1)
    write(
        "g/occurrence.txt",
        "gbifID\tclass\torder\tspecies\tscientificName\tgroup\tremarks",
        '1 \tAves\tAnseriformes\tMareca strepera\tAnas strepera L.\tChalk\t"open',
        "2\tTestudines\t\tChelonia mydas\tChelonia mydas (L.)\tLias\t",
        "3\tAves\t\t\tAves\t\t",
    )
    with pytest.raises(HrnError, match=r"no multimedia\.txt.*Darwin Core Archive"):
        read("g/occurrence.txt")
    write(
        "g/multimedia.txt",
        "gbifID\ttype\tidentifier",
        *("2.0\tStillImage\tc.jpg", "1\tSound\ta.mp3", "1\tStillImage\ta.jpg", "1\tStillImage\tb"),
    )
    for name in ("g", "g/occurrence.txt", "g/multimedia.txt"):
        export = read(name)
        assert rows(export, *export.table) == [
            "a.jpg|Aves|Anseriformes|Mareca strepera|1",
            "b|Aves|Anseriformes|Mareca strepera|1",
            "c.jpg|Testudines||Chelonia mydas|2",
        ]
        assert export.columns["gbifID"].tolist() == ["1", "1", "2"]


def test_wildlife_insights(write, read, rows, save):
    path = write(
        "images.csv",
        "deployment_id,image_id,filename,is_blank,identified_by,class,genus,species,common_name",
        "c1,1,1.jpg,0,A,Mammalia,Canis,lupus familiaris,Dog",
        "c1,2,2.jpg,1,A,,,,Blank",
        "c1,3,3.jpg,1,Computer vision,,,,Blank",
        "c1,4,4.jpg,0,A,No CV Result,No CV Result,No CV Result,No CV Result",
        "c2,5,1.jpg,0,A,Mammalia,Vulpes,vulpes,Fox",
        "c2,5,1.jpg,0,A,Mammalia,Meles,meles,Badger",
        "c2,6,2.jpg,0,A,,,,Vehicle",
    )
    with pytest.raises(HrnError, match=r"row 6: filename '1\.jpg' is also another frame's"):
        read(path)
    save("c1/1.jpg", 0)
    export = read(".")
    assert rows(export) == [
        *("c1/1.jpg|Mammalia|Canis|Canis lupus familiaris", "c1/2.jpg|blank", "c1/3.jpg"),
        *("c1/4.jpg", "c2/1.jpg|Mammalia", "c2/2.jpg|vehicle"),
    ]
    assert rows(export, "group") == ["c1"] * 4 + ["c2"] * 2
    assert rows(export.with_levels(["genus", "species"]))[1] == "c1/2.jpg|blank"


def test_ecotaxa(write, read, rows):
    lines = [
        "img_file_name\tobject_id\tobject_annotation_status\tobject_annotation_category\t"
        "object_annotation_hierarchy\tobject__area\tobject_area",
        "[t]\t[t]\t[t]\t[t]\t[t]\t[f]\t[f]",
        "a.jpg\to1\tvalidated\tCalanidae\tliving>Copepoda>Calanidae\t1\t2",
        "b.jpg\to2\tpredicted\tdetritus\tnot-living>detritus\t1\t2",
        "c.jpg\to3\tdubious\tCopepoda\tliving>Copepoda\t1\t2",
    ]
    export = read(write("one/export.tsv", *lines))
    assert rows(export) == ["a.jpg|living|Copepoda|Calanidae", "b.jpg", "c.jpg"]
    assert export.table.index.tolist() == [3, 4, 5]
    assert rows(export.with_levels(["object_annotation_category"])) == [
        *("a.jpg|Calanidae", "b.jpg", "c.jpg")
    ]
    assert export.with_levels(["life", "group", "taxon"]).levels == ["life", "group", "taxon"]
    for sample in ("s1", "s2"):
        write(f"backup/{sample}/ecotaxa_{sample}.tsv", *lines[:3])
    assert rows(read("backup"), "image") == ["s1/a.jpg", "s2/a.jpg"]


def test_camtrap_dp(package, read, rows):
    event = "2024-05-01T10:00:00Z,2024-05-01T10:04:00Z,event"
    path = package(
        OBSERVATIONS,
        f"d0,,e1,{event},animal,Vulpes vulpes,human,,,,",
        "d0,m1,e1,,,media,blank,,human,,,,",
        "d0,m2,e1,,,media,animal,Meles meles,machine,0.1,0.2,0.3,0.4",
        "d0,m3,e1,,,media,animal,Ardea,human,0,0,0.5,0.5",
        "d0,m3,e1,,,media,human,Homo sapiens,human,0.5,0.5,0.6,0.5",
        "d1,m4,e2,,,media,animal,Meles meles,machine,NA,NA,NA,NA",
        "d1,m5,e3,,,media,animal,Aves,,,,,",
        "d1,m5,e3,,,media,animal,Vulpes vulpes,,,,,",
        taxonomic=[{"scientificName": "Aves", "taxonRank": "class"}],
    )
    for name in (path, "dp", "dp/observations.csv", "dp/media.csv"):
        export = read(name)
        assert rows(export, *export.table) == [
            "f/0.jpg|animal|Vulpes|Vulpes vulpes|e1|d0",
            "f/1.jpg|blank|||e1|d0",
            "f/2.jpg|animal|Vulpes|Vulpes vulpes|e1|d0|0.1|0.2|0.3|0.4",
            "f/3.jpg|animal|Ardea||e1|d0|0.0|0.0|0.5|0.5",
            "f/3.jpg|human|||e1|d0|0.5|0.5|0.5|0.5",
            "f/4.jpg||||e2|d1",
            "f/5.jpg|animal|||e3|d1",
        ]
    assert export.columns["mediaID"].tolist() == ["m0", "m1", "m2", "m3", "m3", "m4", "m5"]


def test_camtrap_dp_ranks(package, read, rows):
    lines = ["deploymentID,mediaID,observationType,scientificName"]
    lines += ["d0,m0,animal,Aves", "d0,m1,animal,Ardea alba", "d0,m2,unknown,"]
    taxa = [{"scientificName": "Aves", "taxonRank": "class"}, {"scientificName": "Ardea alba"}]
    assert "--lookup" in read(package(*lines, taxonomic=taxa)).notes[0]
    taxa[1]["class"] = "Aves"
    export = read(package(*lines, taxonomic=taxa))
    assert rows(export)[:3] == [
        *("f/0.jpg|animal|Aves", "f/1.jpg|animal|Aves|Ardea|Ardea alba", "f/2.jpg")
    ]
    assert not export.notes
    taxa.append({"scientificName": None, "taxonRank": "species"})
    assert rows(read(package(*lines, taxonomic=taxa))) == rows(export)
    assert rows(read(package(OBSERVATIONS))) == [f"f/{n}.jpg" for n in range(6)]


@pytest.mark.parametrize("seed", range(3))
def test_events_cover_the_frames_that_a_loop_finds(seed, package, read):
    rng = np.random.default_rng(seed)
    events = [(rng.integers(2), *sorted(rng.integers(0, 7, 2)), f"G s{n}") for n in range(4)]
    lines = [
        f"d{camera},,{name},2024-05-01T10:0{start}:00Z,2024-05-01T10:0{end}:00Z,event,animal,{name}"
        for camera, start, end, name in events
    ]
    table = read(package(OBSERVATIONS, *lines)).table
    for n, (genus, species) in enumerate(table.reindex(columns=["genus", "species"]).to_numpy()):
        names = [name for camera, a, b, name in events if camera == n // 4 and a <= n <= b]
        assert genus == ("G" if names else "")
        assert (species if isinstance(species, str) else "") == "".join(names) * (len(names) == 1)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("d0,m9,,,,media,blank,,,,,,", "row 2: mediaID 'm9' is not in media.csv"),
        ("d0,m1,,,,media,bird,,,,,,", "row 2: observationType 'bird' is none of animal"),
        ("d0,,,01/05/2024,later,event,blank,,,,,,", "row 2: eventStart '01/05/2024' is not a time"),
        ("d0,m1,,,,media,animal,,,x,0,1,1", "row 2: bboxX 'x' is not a number"),
        ("d0,m1,,,,media,animal,,,0,0,640,1", "row 2: bboxWidth '640' is no fraction"),
        ("d0,m1,,,,media,animal,,,0,,1,1", "row 2: bboxY '' is blank in a box"),
    ],
)
def test_a_bad_observation_is_named(line, message, package, read):
    with pytest.raises(HrnError, match=message):
        read(package(OBSERVATIONS, line))


def test_a_package_reads_no_table_outside_itself(package, read):
    with pytest.raises(HrnError, match="not one file inside the package"):
        read(package(OBSERVATIONS, resources=[{"name": "media", "path": "../media.csv"}]))


def coco(*annotations, categories=("empty", "fox", "deer")):
    images = [{"id": n, "file_name": f"{n}.jpg", "seq_id": n // 2, "location": n} for n in range(4)]
    images[0] |= {"width": 200, "height": 100}
    named = [entry if isinstance(entry, dict) else {"name": entry} for entry in categories]
    return {
        "images": images,
        "categories": [{"id": str(n), **entry} for n, entry in enumerate(named)],
        "annotations": [{"image_id": str(a), "category_id": b, **c} for a, b, c in annotations],
    }


def test_coco(write, read, rows, save):
    save("images/1.jpg", 1)  # 48 x 32
    document = coco(
        (0, 1, {"bbox": [20, 10, 100, 50]}),
        (0, 2, {"bbox_relative": [0.5, 0.5, 0.25, 0.25]}),
        (0, 1, {}),
        (1, 2, {"bbox": [12, 8, 24, 8]}),
        (2, 0, {"bbox": []}),
        (3, 1, {"score": 0.7}),
    )
    export = read(write("annotations/train.json", document))
    assert rows(export, *export.table) == [
        "../images/0.jpg|fox|0|0|0.1|0.1|0.5|0.5",
        "../images/0.jpg|deer|0|0|0.5|0.5|0.25|0.25",
        "../images/1.jpg|deer|0|1|0.25|0.25|0.5|0.25",
        "../images/2.jpg|empty|1|2",
        "../images/3.jpg||1|3",
    ]


def test_coco_ranks_and_supercategories(write, read, rows):
    def labels(*categories):
        document = coco(*((n, n, {}) for n in range(len(categories))), categories=categories)
        return rows(read(write("c.json", document)))[: len(categories)]

    raven = {"name": "x", "class": "Aves", "genus": "Corvus", "specific_epithet": "corax"}
    assert labels(raven, "empty") == ["0.jpg|Aves|Corvus|Corvus corax", "1.jpg|empty"]
    pets = [{"name": name, "supercategory": "pet"} for name in ("cat", "dog")]
    assert labels(*pets) == ["0.jpg|cat", "1.jpg|dog"]
    assert labels(*pets, "car") == ["0.jpg|pet|cat", "1.jpg|pet|dog", "2.jpg|car"]


@pytest.mark.parametrize(
    ("annotation", "message"),
    [
        ((9, 0, {}), "annotations, entry 2: the file has no such image_id as '9'"),
        ((0, 9, {}), "annotations, entry 2: the file has no such category_id as '9'"),
        ((0, 0, {"bbox": [1, 2]}), "annotations, entry 2: bbox"),
        ((1, 1, {"bbox": [1, 2, 3, 4]}), "images, entry 2: '1.jpg' has a box in pixels"),
    ],
)
def test_a_bad_annotation_is_named(annotation, message, write, read):
    with pytest.raises(HrnError, match=message):
        read(write("c.json", coco((0, 0, {}), annotation)))


def test_label_studio_csv(read, rows):
    answers = [
        [["Corvidae", "Raven"]],
        [["Corvidae"]],
        [["Anatidae", "Teal"], ["Anatidae", "Smew"]],
    ]
    cells = [json.dumps([{"taxonomy": answer}]) for answer in answers]
    table = pd.DataFrame({"annotation_id": 1, "image": ["a.jpg", "b.jpg", "c.jpg"], "lead_time": 2})
    table.assign(blurred="no", kind=cells).to_csv("e.csv", index=False)
    export = read("e.csv")
    assert rows(export) == ["a.jpg|Corvidae|Raven", "b.jpg|Corvidae", "c.jpg|Anatidae"]
    assert rows(export.with_levels(["kind"])) == rows(export)
    choices = ["Fox", '{"choices": ["Deer"]}', ""]
    table.assign(site="x", choice=choices).to_csv("e.csv", index=False)
    assert rows(read("e.csv")) == ["a.jpg|Fox", "b.jpg|Deer", "c.jpg"]
    table.assign(order="O", family=["F", "", "G"]).to_csv("e.csv", index=False)
    assert rows(read("e.csv")) == ["a.jpg|O|F", "b.jpg|O", "c.jpg|O|G"]
    table.assign(kind=[cells[0], '[{"taxonomy": 3}]', ""]).to_csv("e.csv", index=False)
    with pytest.raises(HrnError, match=r"row 3: kind .* is not an answer"):
        read("e.csv")


def test_label_studio_json(write, read, rows, save):
    def task(name, *values, key="annotations", **flags):
        size = {"original_width": 200, "original_height": 100}
        results = [{"from_name": "tag", "value": value, **size} for value in values]
        data = {"photo": f"/data/upload/1/0a1b2c3d-{name}", "site": "north"}
        return {"id": 1, "data": data, key: [{"result": results, **flags}]}

    save("a b.jpg", 0)
    box = {"x": 50, "y": 10, "width": 10, "height": 40, "rectanglelabels": ["Fox"]}
    tasks = [
        task("a%20b.jpg", box, box | {"rotation": 90, "rectanglelabels": ["Deer"]}),
        task("c.jpg", box, was_cancelled=True),
        task("d.jpg", box, key="predictions"),
    ]
    assert rows(read(write("e.json", tasks)), "image", "label", *BOX) == [
        *("a b.jpg|Fox|0.5|0.1|0.1|0.4", "a b.jpg|Deer|0.3|0.1|0.2|0.2", "c.jpg", "d.jpg")
    ]
    assert rows(read(write("e.json", tasks[1:])), "label") == ["", ""]
    brief = [{"image": "a.jpg", "annotation_id": 1, "lead_time": 1, "t": [{"taxonomy": [["A"]]}]}]
    assert rows(read(write("e.json", brief))) == ["a.jpg|A"]


def test_megadetector(write, read):
    def frame(name, *boxes):
        found = [{"category": c, "conf": conf, "bbox": [0.5, 0.2, 0.6, 0.4]} for c, conf in boxes]
        return {"file": name, "detections": found}

    frames = [frame("a", ("1", 0.9), ("2", 0.2), ("7", 1)), frame("b", ("1", 0.19))]
    frames.append({"file": "c", "failure": "unreadable", "detections": None})
    document = {"detection_categories": {"1": "animal", "2": "person"}, "images": frames}
    boxes = read_boxes(path := write("md.json", document))
    assert boxes["category"].tolist() == ["animal", "person", "blank", "failure"]
    assert boxes.loc[0].tolist() == ["a", "animal", 0.9, 0.5, 0.2, 0.5, 0.4]
    assert boxes.loc[2:, BOX].isna().all(axis=None)
    with pytest.raises(HrnError, match=r"no species labels \(1 animal, 1 person, 1 empty.*--boxes"):
        read(path)
    info = {"detector_metadata": {"typical_detection_threshold": 0.8}}
    assert len(read_boxes(write("md.json", document | {"info": info}))) == 3
    frames[1]["detections"][0]["conf"] = "high"
    with pytest.raises(HrnError, match=r"images, entry 2: detections\.0\.conf"):
        read_boxes(write("md.json", document))


@pytest.mark.parametrize("seed", range(5))
def test_several_labels_of_a_photo_leave_what_they_agree_on(seed, rows):
    rng = np.random.default_rng(seed)
    photos = rng.integers(0, 25, 50).astype(str)
    paths = ["".join(rng.choice(list("aab"), rng.integers(0, 4))) for _ in photos]
    table = pd.DataFrame([[*path, "", "", ""][:3] for path in paths]).rename(columns=str)
    export = assemble("", Sheet(table, Path(), Path()), table.assign(image=photos), list(table))
    expected = []
    for photo in dict.fromkeys(photos):
        own = {path for path, other in zip(paths, photos, strict=True) if other == photo}
        tips = [a for a in own if not any(b != a and b.startswith(a) for b in own)]
        shared = takewhile(lambda step: len(set(step)) == 1, zip(*tips, strict=False))
        expected.append("|".join([photo, *[step[0] for step in shared]]))
    assert rows(export) == expected
