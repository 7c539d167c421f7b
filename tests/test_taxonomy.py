import json
import random

import numpy as np
import pytest

from hrn.errors import HrnError
from hrn.taxonomy import ROOT, Taxonomy, name_key

AIRCRAFT = Taxonomy(
    ["maker", "family", "model"],
    [
        ("Airbus", "A380", "A380"),
        ("McDonnell Douglas", "F/A-18", "F/A-18"),
        ("Boeing", "737", "737-200"),
        ("Cessna",),
    ],
)


def random_paths(seed):
    rng = random.Random(seed)
    return [tuple(rng.choices("abc", k=rng.randint(1, 5))) for _ in range(rng.randint(1, 20))]


@pytest.mark.parametrize("seed", range(20))
def test_index_arrays_agree_with_the_paths(seed):
    paths = random_paths(seed)
    tree = Taxonomy("12345", paths)
    assert set(tree.paths) == {path[: n + 1] for path in paths for n in range(len(path))}
    nodes = np.array([*range(len(tree)), ROOT])
    spelled = [*tree.paths, ()]
    for node, path in enumerate(tree.paths):
        assert tree.parent[node] < node
        assert spelled[tree.parent[node]] == path[:-1]
        assert node in range(len(tree))[tree.slices[len(path) - 1]]
        assert tree.is_leaf[node] == all(other[:-1] != path for other in tree.paths)
        above = [spelled[ancestor] for ancestor in tree.ancestors[node] if ancestor != ROOT]
        assert above == [path[: n + 1] for n in range(len(path))]
    assert tree.depth(nodes).tolist() == list(map(len, spelled))
    assert tree.at_leaf(nodes).tolist() == [*tree.is_leaf, False]
    slow = [[inner[: len(outer)] == outer for inner in spelled] for outer in spelled]
    assert tree.contains(nodes[:, None], nodes[None]).tolist() == slow


@pytest.mark.parametrize("seed", range(5))
def test_order_of_rows_and_a_trip_through_json_change_nothing(seed):
    paths = random_paths(seed)
    tree = Taxonomy("12345", paths)
    assert Taxonomy("12345", paths[::-1]) == tree
    assert Taxonomy(**json.loads(json.dumps(tree.to_dict()))) == tree


@pytest.mark.parametrize(
    "spellings",
    [("Blue Jay", "Blue_Jay", " blue  jay "), ("\u00e9", "e\u0301"), ("F/A-18", "F_A-18")],
)
def test_spellings_of_one_name_share_a_key(spellings):
    assert len(set(map(name_key, spellings))) == 1


def test_find_takes_a_name_a_path_or_its_end():
    assert AIRCRAFT.full_name(AIRCRAFT.find("737-200")) == "Boeing > 737 > 737-200"
    assert AIRCRAFT.full_name(AIRCRAFT.find("Airbus > A380")) == "Airbus > A380"
    assert AIRCRAFT.level[AIRCRAFT.find("f/a-18 > F/A-18")] == 2


def test_find_explains_what_it_cannot_find():
    with pytest.raises(HrnError, match="'Airbus > A380' or 'Airbus > A380 > A380'"):
        AIRCRAFT.find("A380")
    with pytest.raises(HrnError, match="Did you mean 'Boeing'"):
        AIRCRAFT.find("Boing")


def test_anytree_holds_every_node_once():
    nodes = AIRCRAFT.to_anytree().descendants
    paths = {node.index: tuple(step.name for step in node.path[1:]) for node in nodes}
    assert paths == dict(enumerate(AIRCRAFT.paths))


def test_a_tree_needs_nodes_and_a_name_for_each_level():
    with pytest.raises(HrnError, match="empty"):
        Taxonomy(["class"], [()])
    with pytest.raises(HrnError, match="--levels"):
        Taxonomy(["class"], [("a", "b")])


def test_a_word_processors_apostrophe_is_the_plain_one():
    assert Taxonomy(["species"], [["Clark's Nutcracker"]]).find("Clark\u2019s Nutcracker") == 0
