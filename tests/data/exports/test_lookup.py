import json
from pathlib import Path
from urllib.parse import urlencode

import pytest

from hrn import lookup
from hrn.data.readers.taxonomies import read_taxonomy
from hrn.errors import HrnError

RANKS = ["CLASS", "ORDER", "FAMILY", "GENUS", "SPECIES"]
CROWS = ["Aves", "Passeriformes", "Corvidae", "Corvus"]
ANY = ["", "Animalia"]


@pytest.fixture
def gbif(site):
    def answer(name, lineage=(), kind="EXACT", usage=None, kingdoms=ANY, note="", **more):
        taxa = [{"name": n, "rank": rank} for n, rank in zip(lineage, RANKS, strict=False) if n]
        match = {"diagnostics": {"matchType": kind, "note": note}, "classification": taxa, **more}
        if taxa:
            plain = usage or taxa[-1]["name"]
            match["usage"] = taxa[-1] | {"name": f"{plain} L., 1758", "canonicalName": plain}
        for kingdom in kingdoms:
            query = urlencode({"scientificName": name}) + f"&kingdom={kingdom}" * bool(kingdom)
            site.pages[f"/v2/species/match?{query}"] = json.dumps(match).encode()

    answer("Aves", CROWS[:1])
    answer("Corvus corax", [*CROWS, "Corvus corax"])
    answer("Corvus coraks", [*CROWS, "Corvus corax"], "VARIANT")
    answer("Corvus novus", CROWS, "HIGHERRANK")
    answer(
        "Corvus monedula",
        [*CROWS[:3], "Coloeus", "Coloeus monedula"],
        usage="Corvus monedula",
        synonym=True,
    )
    answer("Chelonia mydas", ["Testudines", "", "Cheloniidae", "Chelonia", "Chelonia mydas"])
    answer("Oenanthe", kind="NONE", note="Multiple equal matches for Oenanthe")
    answer("Oenanthe", [*CROWS[:2], "Muscicapidae", "Oenanthe"], kingdoms=["Animalia"])
    answer("Big bird", kind="NONE")
    return site


def test_doubts_are_shown_and_never_guessed(gbif, write, hrn_cli):
    names = ["Corvus corax", "Corvus_monedula", "Chelonia mydas"]
    write("names.txt", *names, "Corvus coraks", "Corvus novus", "Oenanthe", "Big bird", names[0])
    result = hrn_cli("tree", "names.txt", "--lookup", "--out", "tree.csv")
    assert result.exit_code == 0
    for words in (
        "'Corvus monedula' is a synonym of 'Coloeus monedula'",
        "'Corvus coraks' is left out: GBIF has no such name. Did you mean 'Corvus corax'?",
        "'Corvus novus' is left out: GBIF knows only 'Corvus'",
        "'Oenanthe' is left out: several taxa",
        "'Big bird' is left out",
    ):
        assert words in result.stderr
    tree = read_taxonomy("tree.csv")
    assert tree.levels == ("class", "order", "family", "genus", "species")
    assert [tree.name(leaf) for leaf in tree.leaves] == [
        "Corvus corax",
        "Corvus monedula",
        names[2],
    ]
    assert set(tree.level[tree.leaves]) == {4}

    assert hrn_cli("tree", "names.txt", "--lookup", "--out", "tree.csv").stdout == result.stdout
    assert list(gbif.hits.values()) == [1] * 7
    Path("tree.csv").write_text("mine")
    assert hrn_cli("tree", "names.txt", "--lookup", "--out", "tree.csv").exit_code == 1
    assert Path("tree.csv").read_text() == "mine"


def test_labels_follow_a_corrected_row_and_an_odd_rank(gbif, table, labels):
    crows = json.loads(gbif.pages["/v2/species/match?scientificName=Corvus+corax"])
    crows["usage"] = {"name": "Corvinae", "rank": "SUBFAMILY"}
    crows["classification"][3:] = [crows["usage"]]
    gbif.pages["/v2/species/match?scientificName=Corvinae"] = json.dumps(crows).encode()
    names = ["Corvus corax", "Corvus coraks", "Corvinae", "Chelonia mydas"]
    found = lookup(names)
    found.iloc[1, :5] = found.iloc[0, :5]
    paths = labels(table("label", *names), taxonomy=read_taxonomy(found), test_fraction=0)
    assert [path.split(" > ")[-1] for path in paths] == [names[0], names[0], "Corvidae", names[3]]


def test_a_kingdom_tells_homonyms_apart(gbif):
    assert lookup(["Oenanthe"], kingdom="Animalia")["family"].tolist() == ["Muscicapidae"]


def test_a_failure_keeps_the_answers_so_far(gbif):
    with pytest.raises(HrnError, match=r"Could not look up 'Pica pica'.*404"):
        lookup(["Corvus corax", "Pica pica"])
    gbif.pages.clear()
    assert lookup(["Corvus corax"])["match"].tolist() == ["exact"]


def test_the_names_of_a_table(gbif, write):
    path = write("t.csv", "image,family,species", "a.jpg,Corvidae,Corvus corax", "b.jpg,Aves,")
    assert lookup(path)["query"].tolist() == ["Corvus corax", "Aves"]


def test_it_joins_up_the_names_of_a_camera_trap_package(gbif, package, save, labels):
    lines = ["deploymentID,mediaID,observationType,scientificName"]
    lines += ["d0,m0,animal,Aves", "d0,m1,animal,Corvus corax", "d0,m2,blank,", "d0,m3,animal,"]
    path = package(*lines, taxonomic=[{"scientificName": "Aves", "taxonRank": "class"}])
    for n in range(6):
        save(f"dp/f/{n}.jpg", n)
    assert labels(path, taxonomy=read_taxonomy(lookup(path)), test_fraction=0)[:4] == [
        *("animal > Aves", " > ".join(["animal", *CROWS, "Corvus corax"]), "blank", "animal")
    ]
