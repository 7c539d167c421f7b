from pathlib import Path

import pandas as pd
import pytest

from hrn.data.readers.taxonomies import built_in_names, read_taxonomy
from hrn.errors import HrnError


def test_built_in_sizes():
    assert {name: read_taxonomy(name).sizes for name in built_in_names()} == {
        "aircraft": [30, 70, 100],
        "cars": [9, 196],
        "cub": [13, 37, 200],
        "cub-paper": [13, 38, 200],
    }


def test_other_layouts_give_the_same_tree(taxonomy):
    tree, frame = read_taxonomy(taxonomy), pd.read_csv(taxonomy)
    frame.iloc[::-1, ::-1].rename(columns=str.upper).to_excel("tree.xlsx")
    assert read_taxonomy("tree.xlsx") == tree
    frame.apply(" > ".join, axis=1).to_frame("path").to_csv("paths.csv", index=False)
    assert read_taxonomy("paths.csv").paths == tree.paths


def test_levels_pick_columns(taxonomy):
    assert read_taxonomy(taxonomy, "order,species").sizes == [2, 4]
    assert read_taxonomy(taxonomy, "species").sizes == [2, 3, 4]


def test_a_table_without_its_header():
    Path("tree.csv").write_text("Birds,Jay\nBirds,Tit\nFish,Cod\n")
    with pytest.raises(HrnError, match="no header"):
        read_taxonomy("tree.csv")


def test_a_skipped_rank_leaves_each_name_at_its_own():
    Path("tree.csv").write_text("order,family,species\nO,F,a\nO,G,b\nO,,c\n")
    tree = read_taxonomy("tree.csv")
    assert tree.level[tree.find("c")] == 2


def test_a_missing_file():
    with pytest.raises(HrnError, match=r"no file gone\.csv"):
        read_taxonomy("gone.csv")


@pytest.mark.parametrize(
    ("name", "text", "sizes"),
    [
        ("a.txt", "Corvus corax\r\n\r\nCorvus corone\r\nPica pica (Linnaeus, 1758)\r\n", [2, 3]),
        ("a.csv", "Corvus corax\nCorvus corone\nPica pica\n", [2, 3]),
        ("a.csv", "Bird species\nCorvus corax\nCorvus corone\n", [2]),
        ("a.txt", "species\nCorvus corax\nCorvus corone\n", [2]),
        ("a.txt", "Blue jay\nBlue tit\nFish crow\n", [3]),
        ("a.txt", "Birds > Jay\nBirds > Tit\nFish\n", [2, 2]),
        ("a.csv", "child,parent\nLife,\nBirds,Life\nFish,Life\nJay,Birds\n", [2, 1]),
    ],
)
def test_lists(name, text, sizes):
    Path(name).write_text(text)
    assert read_taxonomy(name).sizes == sizes


def test_children_and_parents_by_number():
    Path("hierarchy.txt").write_text("1 0\n2 0\n3 1\n4 2\n")
    with pytest.raises(HrnError, match=r"no classes\.txt"):
        read_taxonomy("hierarchy.txt")
    Path("classes.txt").write_text("0 Birds\n1 Ducks, Geese\n2 Jay\n3 Teal\n4 Jay\n")
    assert read_taxonomy("hierarchy.txt").paths[2:] == (("Ducks, Geese", "Teal"), ("Jay", "Jay"))
    Path("hierarchy.txt").write_text("1 2\n2 1\n")
    with pytest.raises(HrnError, match="its own ancestor"):
        read_taxonomy("hierarchy.txt")


def test_ebird_without_species_is_refused():
    Path("ebird.csv").write_text(
        "CATEGORY,SPECIES_CODE,PRIMARY_COM_NAME,SCI_NAME,ORDER1,FAMILY\n"
        "spuh,x2,waterfowl sp.,Anseriformes sp.,Anseriformes,\n"
    )
    with pytest.raises(HrnError, match="no row's CATEGORY is 'species'"):
        read_taxonomy("ebird.csv")


def test_ebird(table, labels):
    Path("ebird.csv").write_text(
        "TAXON_ORDER,CATEGORY,SPECIES_CODE,PRIMARY_COM_NAME,SCI_NAME,ORDER1,FAMILY,REPORT_AS\n"
        "1,species,tea,Teal,Anas crecca,Anseriformes,Anatidae (Ducks),\n"
        "2,issf,tea1,Teal (Eurasian),Anas crecca crecca,Anseriformes,Anatidae (Ducks),tea\n"
        "3,species,sme,Smew,Mergellus albellus,Anseriformes,Anatidae (Ducks),\n"
        "4,slash,x1,Teal/Smew,Anas/Mergellus,Anseriformes,Anatidae (Ducks),\n"
        "5,spuh,x2,waterfowl sp.,Anseriformes sp.,Anseriformes,,\n"
        "6,spuh,x3,bird sp.,Aves sp.,,,\n"
    )
    tree = read_taxonomy("ebird.csv")
    assert (tree.levels, tree.sizes) == (("order", "family", "species"), [1, 1, 2])
    assert read_taxonomy("ebird.csv", "ORDER1,FAMILY,PRIMARY_COM_NAME") == tree
    names = ["Smew", "Anas crecca", "Teal (Eurasian)", "Teal/Smew", "waterfowl sp.", "bird sp."]
    found = labels(table("label", *names), taxonomy="ebird.csv", test_fraction=0)
    assert [name.split(" > ")[-1] for name in found] == [
        *("Smew", "Teal", "Teal", "Anatidae (Ducks)", "Anseriformes", "")
    ]
