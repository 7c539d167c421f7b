"""The docs' two jobs run as written, and every other export is read with no flag."""

import json
import re
import shlex
import shutil
from functools import partial
from pathlib import Path
from urllib.parse import urlencode
from zipfile import ZipFile

import pandas as pd
import pytest

import hrn

DOCS = Path(__file__).parents[3] / "docs"
RANKS = ["family", "genus", "species"]


@pytest.fixture
def photos(creatures):
    """Creatures in `photos/`, as six species of three genera. Each fourth is only a genus."""
    shutil.copytree(creatures.parent / "photos", "photos")
    table = pd.read_csv(creatures).iloc[::2].reset_index(drop=True)
    genus = table["order"]
    species = genus + " " + (table.index % 24 // 12).map(["striatus", "maculatus"].__getitem__)
    species = species.mask(table.index % 4 == 3, "")
    table = table[["image"]].assign(family=genus + "idae", genus=genus, species=species)
    return table.assign(name=species.replace("", None).fillna(genus), id=table.index)


@pytest.fixture
def gbif(site, photos):
    for lineage in {tuple(filter(None, row)) for row in photos[RANKS].to_numpy()}:
        taxa = [{"name": n, "rank": rank.upper()} for n, rank in zip(lineage, RANKS, strict=False)]
        match = {"usage": taxa[-1], "classification": taxa, "diagnostics": {"matchType": "EXACT"}}
        page = "/v2/species/match?" + urlencode({"scientificName": lineage[-1]})
        site.pages[page] = site.pages[page + "&kingdom=Animalia"] = json.dumps(match).encode()


@pytest.fixture
def run(hrn_cli, quick):
    """Run a command, with a tiny backbone and the tests' own server."""
    added = {
        "train": ["--backbone", quick["backbone"], "--image-size", 64, "--recipe", "frozen"],
        "fetch": ["--allow-private"],
    }

    def run(line):
        verb, *arguments = shlex.split(line)[1:]
        result = hrn_cli(verb, *arguments, *added.get(verb, []))
        assert result.exit_code == 0, (line, result.stderr)
        return result

    return run


@pytest.fixture
def follow(run, quick, monkeypatch):

    def follow(page):
        text = (DOCS / page).read_text("utf-8")
        for language, code in re.findall(r"^```(sh|python)\n(.*?)^```", text, re.M | re.S):
            if language == "python":
                monkeypatch.setattr(hrn, "train", partial(hrn.train, **quick))
                monkeypatch.setattr(hrn, "fetch", partial(hrn.fetch, allow_private=True))
                exec(code, {})
            for line in code.splitlines() if language == "sh" else ():
                run(line)

    return follow


def write_package(folder, photos, identified=True):
    """Bursts of three frames, an hour apart, from five cameras."""
    shutil.copytree("photos", f"{folder}/photos")
    times = pd.to_datetime(
        1_700_000_000 + photos["id"] // 3 * 3600 + photos["id"] % 3, unit="s", utc=True
    )
    ids = pd.DataFrame({"mediaID": photos["id"], "deploymentID": photos["id"] // 3 % 5})
    times = times.map(pd.Timestamp.isoformat)
    media = ids.assign(timestamp=times, filePath=photos["image"], fileMediatype="image/jpeg")
    observations = ids.assign(observationID=photos["id"], eventStart=times, eventEnd=times)
    observations = observations.assign(observationLevel="media", observationType="animal")
    observations = observations.assign(scientificName=photos["name"])[: 999 * identified]
    deployments = ids[["deploymentID"]].drop_duplicates().assign(latitude=51, longitude=4)
    deployments = deployments.assign(deploymentStart=times.min(), deploymentEnd=times.max())
    tables = {"deployments": deployments, "media": media, "observations": observations}
    for name, table in tables.items():
        table.to_csv(f"{folder}/{name}.csv", index=False)
    resources = [{"name": name, "path": f"{name}.csv"} for name in tables]
    Path(folder, "datapackage.json").write_text(json.dumps({"resources": resources}))


def test_a_season_of_camera_trap_frames(photos, gbif, follow, write, run):
    box = {"category": "1", "conf": 0.9, "bbox": [0.05, 0.05, 0.9, 0.9]}
    frames = [{"file": name, "detections": [box]} for name in photos["image"]]
    frames[0]["detections"] = [box, box | {"bbox": [0, 0, 0.8, 0.8]}]
    for year in (2024, 2025):
        write_package(str(year), photos, identified=year == 2024)
        write(f"boxes-{year}.json", {"detection_categories": {"1": "animal"}, "images": frames})
    follow("camera-traps.md")

    animals = pd.read_csv("animals.csv", keep_default_na=False)
    assert animals["mediaID"].tolist() == [0, *photos["id"]] and (animals["label"] != "").any()
    assert len(pd.read_csv("bursts.csv")) == len(photos) // 3
    review = json.loads(Path("review.json").read_text())
    assert [frame["file"] for frame in review["images"]] == photos["image"].tolist()
    names = review["classification_categories"] | {"": ""}
    detections = [box for frame in review["images"] for box in frame["detections"]]
    found = [names[box.get("classifications", [[""]])[0][0]] for box in detections]
    assert found == animals["label"].tolist()
    observations = pd.read_csv("classified/observations.csv", keep_default_na=False)
    assert observations["mediaID"].equals(animals["mediaID"])
    assert observations["scientificName"].equals(animals["label"].replace("animal", ""))
    assert "family" in run("hrn check 2024 --taxonomy taxonomy.csv").stdout


def test_from_an_inaturalist_export(photos, site, gbif, follow):
    site.pages |= {
        f"/{n}/medium.jpg": Path(name).read_bytes() for n, name in photos["image"].items()
    }
    export = photos[["id"]].assign(image_url=[f"{site.url}/{n}/medium.jpg" for n in photos["id"]])
    export = export.assign(license="CC0", user_login="one", scientific_name=photos["name"])
    export.to_csv("observations.csv", index=False)
    Path("photos").rename("new-photos")
    Path("region.txt").write_text("Swimmer striatus\nFlyer maculatus\n")
    follow("inaturalist.md")

    assert set(site.hits.values()) == {1}
    assert hrn.load("runs/ranked").tree.sizes == [3, 3, 6]
    assert pd.read_csv("suggestions.csv")["id"].equals(photos["id"])
    assert not pd.read_csv("answers.csv")["label"].eq("Crawler striatus").any()


def gbif_download(photos):
    occurrences = photos[["id", *RANKS]].rename(columns={"id": "gbifID"})
    occurrences.to_csv("occurrence.txt", sep="\t", index=False)
    media = occurrences[["gbifID"]].assign(type="StillImage", identifier=photos["image"])
    media.to_csv("multimedia.txt", sep="\t", index=False)
    with ZipFile("download.zip", "w") as archive:
        for name in ("occurrence.txt", "multimedia.txt", *photos["image"]):
            archive.write(name)
    return "download.zip"


def wildlife_insights(photos):
    table = photos[RANKS].assign(filename=photos["image"], is_blank=0, **{"class": "Creatures"})
    table.assign(species=photos["species"].str.split().str[1]).to_csv("images.csv", index=False)
    return "images.csv"


def coco(photos):
    codes, names = pd.factorize(photos["name"])
    taxa = photos.drop_duplicates("name").assign(id=range(len(names))).drop(columns="image")
    document = {
        "images": [{"id": n, "file_name": name} for n, name in photos["image"].items()],
        "categories": taxa.to_dict("records"),
        "annotations": [{"image_id": n, "category_id": int(code)} for n, code in enumerate(codes)],
    }
    Path("coco.json").write_text(json.dumps(document))
    return "coco.json"


def ecotaxa(photos):
    table = pd.DataFrame({"img_file_name": photos["image"], "object_id": photos["id"]})
    paths = photos[RANKS].agg(">".join, axis=1).str.rstrip(">")
    table = table.assign(object_annotation_status="validated", object_annotation_hierarchy=paths)
    table.to_csv("export.tsv", sep="\t", index=False)
    return "export.tsv"


def label_studio(photos):
    tasks = [
        {
            "data": {"image": f"/data/local-files/?d={image}"},
            "annotations": [{"result": [{"value": {"taxonomy": [list(filter(None, path))]}}]}],
        }
        for image, *path in photos[["image", *RANKS]].to_numpy()
    ]
    Path("tasks.json").write_text(json.dumps(tasks))
    return "tasks.json"


@pytest.mark.parametrize(
    ("export", "name"),
    [
        (gbif_download, "a GBIF download"),
        (wildlife_insights, "a Wildlife Insights export"),
        (coco, "a COCO file"),
        (ecotaxa, "an EcoTaxa export"),
        (label_studio, "a Label Studio export"),
    ],
)
def test_the_other_exports(export, name, photos, run):
    path = export(photos)
    assert f"is {name}: 72 samples" in " ".join(run(f"hrn check --data {path}").stderr.split())
    found = hrn.check(path).collection
    assert found.table["image"].tolist() == photos["image"].tolist()
    assert list(map(found.tree.name, found.nodes)) == photos["name"].tolist()
