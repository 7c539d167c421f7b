from pathlib import Path

import pandas as pd
import pytest

from hrn import HrnError
from hrn.labelling.extend.attributes import read_attributes
from hrn.taxonomy import Taxonomy

TREE = Taxonomy(
    ["family", "species"], [("Crows", "Rook"), ("Crows", "Jay"), ("A", "Twin"), ("B", "Twin")]
)
EXPECTED = {"Rook": [1.5, 1], "Jay": [0.25, 0]}


def read(source):
    if isinstance(source, str):
        Path("table.csv").write_text(source, encoding="utf-8")
        source = "table.csv"
    return {TREE.name(leaf): row.tolist() for leaf, row in read_attributes(source, TREE).items()}


@pytest.mark.parametrize(
    "text",
    [
        "species,size,black\nRook,1.5,1\nJay,0.25,0\nDodo,9,0\n",
        "bird,size,black\nCrows > Rook,1.5,yes\njay,.25,No\n",
        "size,family,species,black\n1.5,Crows,Rook,TRUE\n0.25,Crows,Jay,FALSE\n",
        "Traits\n\nleaf;size;black\nRook;1,5;1\nJay;0,25;0\n",
        ",species,size,black\n0,Rook,1.5,1\n1,Jay,0.25,0\n",
        "leaf,size,notes,black\nRook,1.5,seen 3 times,1\nJay,0.25,,0\n",
        ",size,black\nRook,1.5,1\nJay,0.25,0\n",
    ],
)
def test_tables_as_people_write_them(text):
    assert read(text) == EXPECTED


def test_a_frame_with_names_in_its_index_or_a_column():
    frame = pd.DataFrame(EXPECTED).T
    assert read(frame) == read(frame.reset_index()) == EXPECTED


def test_an_empty_cell_takes_its_columns_mean():
    assert read("leaf,a,b\nRook,1,2\nJay,3,NA\nA > Twin,,4\n")["Twin"] == [2, 4]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("leaf,size\nRook,big\nJay,1\n", "row 2, column 'size': 'big'"),
        ("leaf,size\nRook,inf\nJay,1\n", "'inf' is not a plain number"),
        ("leaf;size\nRook;1,200\nJay;900\n", "'1,200' is not a plain number"),
        ("leaf,size\nRook,1\nrook,2\n", "rows 2 and 3"),
        ("leaf,size\nTwin,1\n", "whole path"),
        ("leaf,size\nDodo,1\n", "no row names a leaf"),
        ("leaf,size\nRook,1\nJay,1\n", "no column tells"),
        ("leaf\nRook\nJay\n", "no column tells"),
    ],
)
def test_mistakes_are_named(text, message):
    with pytest.raises(HrnError, match=message):
        read(text)
