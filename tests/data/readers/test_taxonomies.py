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


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Birds,Jay\nBirds,Tit\nFish,Cod\n", "no header"),
        ("order,family,species\nO,F,a\nO,,b\n", r"row 3: 'O > \(blank\) > b'"),
    ],
)
def test_mistakes_are_named(text, message):
    Path("tree.csv").write_text(text)
    with pytest.raises(HrnError, match=message):
        read_taxonomy("tree.csv")


def test_a_missing_file():
    with pytest.raises(HrnError, match=r"no file gone\.csv"):
        read_taxonomy("gone.csv")
