from pathlib import Path

import pandas as pd
import pytest

import hrn
from hrn.errors import HrnError


def table(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False)


@pytest.fixture
def export(site, write, jpeg):
    site.pages |= {"/1/medium.jpg": jpeg(1), "/2/medium.jpg?..%2F..%2Fx": jpeg(2, "PNG")}
    site.pages["/3/medium.jpg"] = b"<html>Please log in</html>"
    return write(
        "observations.csv",
        "id,user_login,license,image_url,place_guess,taxon_genus_name,taxon_species_name",
        f"1,=one,CC-BY,{site.url}/1/medium.jpg,Here,Pica,Pica pica",
        f"2,two,,{site.url}/2/medium.jpg?..%2F..%2Fx,There,Corvus,",
        f"3,two,CC0,{site.url}/3/medium.jpg,There,Corvus,Corvus corax",
    )


def test_fetch_lists_failures_and_goes_on(export, site, jpeg, hrn_cli, read, rows):
    result = hrn_cli("fetch", export, "--out", "birds", "--allow-private")
    assert result.exit_code == 1
    assert "1 of 3 photos could not be downloaded" in result.stderr
    assert table("birds/failed.csv").to_numpy().tolist() == [
        ["4", f"{site.url}/3/medium.jpg", "what the server sent is not a photo"]
    ]
    labels = table("birds/labels.csv")
    assert labels[["license", "author"]].to_numpy().tolist() == [["CC-BY", "'=one"], ["", "two"]]
    assert [Path("birds", name).read_bytes() for name in labels["image"]] == [
        jpeg(1),
        jpeg(2, "PNG"),
    ]
    assert labels["image"].str.fullmatch(r"photos/[0-9a-f]{24}\.(jpg|png)").all()

    site.pages["/3/medium.jpg"] = jpeg(3)
    site.hits.clear()
    assert hrn_cli("fetch", export, "--out", "birds", "--allow-private").exit_code == 0
    assert list(site.hits) == ["/3/medium.jpg"]
    assert not Path("birds/failed.csv").exists()
    fetched = read("birds")
    assert rows(fetched, *fetched.levels, "observation") == [
        *("Pica|Pica pica|1", "Corvus||2", "Corvus|Corvus corax|3")
    ]
    assert fetched.columns["place_guess"].tolist() == ["Here", "There", "There"]


def test_a_private_network_needs_leave(export, site):
    with pytest.raises(HrnError, match=r"(?s)3 of 3 photos.*--allow-private"):
        hrn.fetch(export, "birds")
    assert not site.hits


def test_the_users_edits_are_never_replaced(export):
    path = hrn.fetch(export, "birds", allow_private=True)
    path.write_bytes(edited := path.read_bytes().replace(b"Pica", b"Cyanopica"))
    with pytest.raises(HrnError, match="not as hrn left it"):
        hrn.fetch(export, "birds", allow_private=True)
    assert path.read_bytes() == edited


def test_a_plain_table_with_some_photos_on_disk(site, write, jpeg, save):
    site.pages["/a"] = jpeg(0)
    save("in/b.jpg", 1)
    lines = [f"{site.url}/page,{name},Fox" for name in (f"{site.url}/a", f"{site.url}/a", "b.jpg")]
    labels = table(
        hrn.fetch(write("in/t.csv", "page,photo,kind", *lines), "out", allow_private=True)
    )
    assert list(labels) == ["image", "source_url", "page", "kind"]
    assert all(Path("out", name).is_file() for name in labels["image"]) and len(labels) == 3
    assert site.hits == {"/a": 1}
    with pytest.raises(HrnError, match="no column of web addresses"):
        hrn.fetch(write("t.csv", "image,kind", "a.jpg,Fox"), "none")


def test_gbif_credits_are_the_photos_own(site, write, jpeg):
    site.pages["/a"] = jpeg(0)
    write("g/occurrence.txt", "gbifID\tlicense\tspecies\ttype", "1\tCC0\tPica pica\tEvent")
    header = "gbifID\ttype\tidentifier\tcreator\tlicense"
    write("g/multimedia.txt", header, f"1\tStillImage\t{site.url}/a\tone\tCC-BY-NC")
    row = table(hrn.fetch("g", "out", allow_private=True)).iloc[0]
    assert row[["license", "author", "source_license"]].tolist() == ["CC-BY-NC", "one", "CC0"]
