from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from hrn.errors import HrnError
from hrn.inference.answers import Ranking
from hrn.inference.checklist import allowed_nodes
from hrn.inference.decisions import Thresholds
from hrn.taxonomy import Taxonomy

TREE = Taxonomy(
    ["family", "genus", "species"],
    [
        ("Corvidae", "Corvus", "Corvus corax"),
        ("Corvidae", "Corvus", "Corvus albus"),
        ("Corvidae", "Pica", "Pica pica"),
        ("Paridae", "Parus", "Parus major"),
        ("empty",),
    ],
)


def names(only):
    return {TREE.name(node) for node in np.flatnonzero(allowed_nodes(TREE, only))} - {"empty"}


@pytest.mark.parametrize(
    ("listed", "allowed"),
    [
        (["corvus_corax"], {"Corvidae", "Corvus", "Corvus corax"}),
        (["Paridae"], {"Paridae", "Parus", "Parus major"}),
        (["Corvidae", "Pica pica (Linnaeus, 1758)"], {"Corvidae", "Pica", "Pica pica"}),
        (["Pica > Pica pica", "Corvus corone"], {"Corvidae", "Pica", "Pica pica", "Corvus"}),
    ],
)
def test_a_list_allows_its_nodes_and_their_ancestors(listed, allowed):
    assert names(listed) == allowed
    assert allowed_nodes(TREE, listed)[TREE.find("empty")]


def test_a_list_may_be_text_or_a_table():
    rows = [["Corvidae", "Pica pica"], ["Paridae", "Parus major"]]
    Path("a.txt").write_text("\ufeffPica pica\r\n\r\nParus major \r\n")
    Path("b.csv").write_text("Pica pica\nParus major\n")
    pd.DataFrame(rows, columns=["family", "name"]).to_csv("c.csv", index=False)
    pd.DataFrame(rows)[[1]].to_excel("d.xlsx", index=False, header=False)
    for file in ("a.txt", "b.csv", "c.csv", "d.xlsx"):
        assert names(file) == names(["Pica pica", "Parus major"]), file


def test_a_list_of_other_names_is_refused():
    with pytest.raises(HrnError, match="names nothing that the model knows"):
        names(["Raven"])


@pytest.mark.parametrize(
    ("shown", "answer"),
    [
        ("Corvus corax",) * 2,
        ("Corvus albus", "Corvus"),
        ("Pica pica", "Corvidae"),
        ("Parus major", ""),
    ],
)
def test_what_is_not_listed_goes_to_an_ancestor(shown, answer):
    probabilities = np.full((1, len(TREE)), 0.001)
    probabilities[0, TREE.ancestors[TREE.find(shown)]] = 0.99
    ranking = Ranking.of(TREE, probabilities, [""], allowed_nodes(TREE, ["Corvus corax"]))
    row = ranking.table(TREE, ["a.jpg"], Thresholds(0.9, 0.9)).iloc[0]
    assert row["label"] == answer
    assert row["species"] in ("", "Corvus corax") and row["runner_up"] in ("empty", "Corvus corax")
