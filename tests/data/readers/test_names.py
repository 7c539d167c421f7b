import pytest

from hrn.data.checks import check

JAY, CROW = "Corvidae > Blue Jay", "Corvidae > Fish Crow"
BOTH = ["Corvidae,Blue Jay", "Corvidae,Fish Crow"]


@pytest.mark.parametrize(
    "name",
    [
        *("Corvidae sp.", "Corvus spp", "Corvus_sp", "Corvus spec.", "Corvus cf. corax", "cf. Jay"),
        *("indet", "Corvidae indet.", "unidentified crow", "crow (unknown species)", "Fish Crow?"),
        *("unk", "TBD", "not_classified", "No CV Result", "NA", "#N/A", "None", "Corvidae"),
    ],
)
def test_a_placeholder_makes_a_coarse_label_unless_it_is_kept(name, table, labels):
    data = table("family,species", *BOTH, f"Corvidae,{name}")
    assert labels(data) == [JAY, CROW, "Corvidae"]
    notes = [note.message for note in check(data).warnings if note.kind == "placeholder"]
    assert len(notes) == 1
    assert f"'{name}'" in notes[0]
    assert labels(data, keep_names=[name])[2] == f"Corvidae > {name}"


def test_real_names_that_resemble_placeholders_stay(table, labels):
    names = ["CF-18", "747-SP", "Bombus sp. 2", "Nandu", "Spider", "other"]
    assert labels(table("label", *names)) == names
    assert labels(table("family,model", "A380,A380", "A340,A340-200"))[0] == "A380 > A380"


def test_a_placeholder_is_a_class_where_classes_lie_below_it(table, labels):
    rows = ["unknown > unknown_sticks", "unknown > unknown_blobs", "worms > arrow"]
    assert labels(table("label", *rows)) == rows


def test_a_placeholder_names_its_node_in_a_taxonomy(table, save, labels, taxonomy):
    family = "Passeriformes > Corvidae"
    data = table("label", "Corvidae sp.", "Gadwall", "unknown")
    assert labels(data, taxonomy=taxonomy)[::2] == [family, ""]
    save("set/Corvidae_indet/a.png", 0)
    assert labels("set", taxonomy=taxonomy) == [family]
    taxonomy.write_text(taxonomy.read_text() + "Passeriformes,Corvidae,Corvidae sp.\n")
    assert labels(data, taxonomy=taxonomy)[0] == f"{family} > Corvidae sp."


def test_bare_epithets_get_their_genus(table, labels):
    data = table("genus,species", "Parus,major", "Dendrocopos,major", "Pica,pica")
    assert labels(data) == [
        *("Parus > Parus major", "Dendrocopos > Dendrocopos major", "Pica > Pica pica")
    ]


def test_one_column_may_mix_genera_and_species(table, labels):
    data = table("scientificName", "Ardea", "Ardea alba", "Anas crecca")
    assert labels(data) == ["Ardea", "Ardea > Ardea alba", "Anas > Anas crecca"]
    assert labels(table("label", "Fox", "Fox squirrel")) == ["Fox", "Fox squirrel"]


def test_speciesnet_strings(table, labels):
    tails = ["aves;piciformes;picidae;picus;viridis;woodpecker", "aves;;;;;bird", ";;;;;blank"]
    rows = [f"{at:08}-0000-0000-0000-000000000000;{tail}" for at, tail in enumerate(tails)]
    assert labels(table("label", *rows)) == [
        *("aves > piciformes > picidae > picus > picus viridis", "aves", "blank")
    ]


def test_names_keep_their_rank_where_a_lineage_skips_one(table):
    rows = ["Aves,Passeriformes,Corvidae", "Testudines,,Cheloniidae", ",Esociformes,Esocidae"]
    assert [
        tuple(level.values()) for level in check(table("class,order,family", *rows)).levels
    ] == [*(("class", 2, 3), ("order", 2, 3), ("family", 3, 3))]
