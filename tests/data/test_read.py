import random
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from hrn.data.read import read_collection, read_for_scoring
from hrn.data.readers.taxonomies import read_taxonomy
from hrn.errors import HrnError
from hrn.limits import LIMITS
from hrn.taxonomy import Taxonomy

RANKS = "order,family,species"
JAY = "Passeriformes > Corvidae > Blue Jay"
DUCK = "Anseriformes > Anatidae > Gadwall"
BOTH = ["Passeriformes,Corvidae,Blue Jay", "Anseriformes,Anatidae,Gadwall"]


def random_paths(rng):
    """Labels in a tree of uneven depth, in which every name is unique."""
    steps = ["".join(rng.choices("abc", k=rng.randint(0, 4))) for _ in range(20)]
    return [tuple(f"x{s[: n + 1]}" for n in range(len(s))) for s in ["aaaa", "bb", *steps * 2]]


@pytest.mark.parametrize("seed", range(4))
def test_every_form_gives_the_same_table(seed, save):
    paths, levels = random_paths(random.Random(seed)), ["w", "x", "y", "z"]
    tree = Taxonomy(levels, paths)
    images = [str(save(Path("nested", *path, f"{at}.png"), at)) for at, path in enumerate(paths)]
    for at, path in enumerate(paths):
        save(Path("flat", *path[-1:], f"{at}.png"), at)
    columns = pd.DataFrame([dict(zip(levels, path, strict=False)) for path in paths])
    columns["image"] = images
    columns.to_csv("columns.csv", index=False)
    columns.to_excel("columns.xlsx", index=False)
    forms = [
        {"data": columns},
        {"data": "columns.csv"},
        {"data": "columns.xlsx"},
        {"data": "nested", "levels": "w,x,y,z"},
        {"data": "nested", "taxonomy": tree},
        {"data": "flat", "taxonomy": tree},
    ]
    for number, separator in enumerate([" > ", ";", "/"]):
        joined = pd.DataFrame({"image": images, "label": map(separator.join, paths)})
        joined.to_csv(f"paths{number}.csv", index=False)
        forms.append({"data": f"paths{number}.csv", "levels": levels})
    names = pd.DataFrame({"image": images, "label": ["".join(path[-1:]) for path in paths]})
    forms.append({"data": names, "taxonomy": tree})

    splits = set()
    for form in forms:
        collection = read_collection(**form)
        numbers = [int(Path(image).stem) for image in collection.table["image"]]
        assert collection.tree == tree
        assert collection.nodes.tolist() == [tree.index(paths[number]) for number in numbers]
        splits.add(frozenset(zip(numbers, collection.table["split"], strict=True)))
    assert len(splits) == 1


def test_spellings_are_one_node_with_the_usual_spelling(table, labels):
    data = table("label", "Blue_Jay", "blue jay ", "Blue Jay", "Blue Jay", "e\u0301", "\u00e9")
    assert labels(data) == ["Blue Jay"] * 4 + ["\u00e9"] * 2


def test_names_are_kept_as_typed(table, labels):
    names = ["0747566", "737-200", "F/A-18", "=1+1", "<script>"]
    assert labels(table("label", *names)) == names


def test_a_name_that_is_not_unicode_is_spelled_out(picture, labels):
    names = pd.Series(["caf\udce9", "tea"], dtype=object)
    frame = pd.DataFrame({"image": pd.Series([picture(0), picture(1)]), "label": names})
    assert labels(frame) == ["caf\\udce9", "tea"]


def test_markup_in_a_name_is_no_path(table, labels):
    names = ["<script>alert(1)</script>", "Jay", "Crow"]
    assert labels(table("label", *names)) == names
    assert labels(table("label", "a > <b>x</b>", "a > y")) == ["a > <b>x</b>", "a > y"]


def test_a_slash_in_a_name(table, save, labels):
    hornet = "McDonnell Douglas > F/A-18 > F/A-18"
    assert labels(table("label", hornet, "Boeing"))[0] == hornet
    assert labels(table("label", "McDonnell Douglas/F/A-18/F/A-18"), taxonomy="aircraft") == [
        hornet
    ]
    assert labels(table("model", "F/A-18", "A380"), taxonomy="aircraft")[0] == hornet
    save("planes/F_A-18/a.png", 0)
    assert labels("planes", taxonomy="aircraft", levels="model") == [hornet]
    save("cars/Ram C-V Cargo Van Minivan 2012/a.png", 0)
    assert labels("cars", taxonomy="cars") == ["Minivan > Ram C/V Cargo Van Minivan 2012"]


def test_one_name_in_two_places(table, labels):
    assert labels(table("family,species", "A,other", "B,other")) == ["A > other", "B > other"]
    assert labels(table("family", "A380"), taxonomy="aircraft") == ["Airbus > A380"]
    with pytest.raises(HrnError, match=r"row 2.*'Airbus > A380' or 'Airbus > A380 > A380'"):
        labels(table("label", "A380"), taxonomy="aircraft")


def test_a_blank_between_levels(table, labels, taxonomy):
    assert labels(table(RANKS, *BOTH, "Passeriformes,,Blue Jay", ",,Gadwall"))[2:] == [JAY, DUCK]
    assert labels(table(RANKS, "Passeriformes,,Blue Jay"), taxonomy=taxonomy) == [JAY]
    teal = "Anseriformes > Anseriformes (no family) > Teal"
    assert labels(table(RANKS, *BOTH, "Anseriformes,,Teal"))[2] == teal
    assert labels(table(RANKS, "O,A,x", "O,B,x", "O,,x"))[2] == "O > O (no family) > x"
    with pytest.raises(HrnError, match=r"row 2.*Unknown name 'Teal'"):
        labels(table(RANKS, "Anseriformes,,Teal"), taxonomy=taxonomy)


def test_a_row_with_no_label_is_an_unlabelled_photo(table, labels):
    assert labels(table(RANKS, *BOTH, ",,", "-,-,-")) == [JAY, DUCK, "", ""]


def test_a_taxonomy_fills_in_the_levels_that_a_table_lacks(table, labels, taxonomy):
    data = table("Species,Family,colour", "Blue Jay,,blue", ",Paridae,grey", "Corvidae,,black")
    expected = [JAY, "Passeriformes > Paridae", "Passeriformes > Corvidae"]
    assert labels(data, taxonomy=taxonomy) == expected


@pytest.mark.parametrize(
    ("header", "rows", "levels"),
    [
        ("label", ["a", "b"], "class"),
        (" Species ", ["a", "b"], "species"),
        ("path", ["a > b", "c"], "level1 level2"),
        ("SPECIES,Sub Family", ["a,x", "b,y"], "sub_family species"),
        ("order,family,class", ["o,f,a", "o,f,b", "p,g,c"], "order family class"),
        ("art,gattung", ["a,x", "b,x", "c,y"], "gattung art"),
        ("category,label", ["x,a", "x,b"], "category label_name"),
        ("level,kind,kind_p", ["x,a,1", "x,a,2", "x,b,3"], "level_name kind kind_p_name"),
        ("l1,l2,l3,l4,l5,l6,l7,l8", ["a," * 7 + "a", "b," * 7 + "a"], "l1 l2 l3 l4 l5 l6 l7 l8"),
        ("label,seen,mass,Notes", ["a,2024-03-01,1.5,x", "b,1.3.2024,2.5,y"], "class"),
        ("species,taken", ["a,2024-03-15T10:00:00Z", "b,2024-03-15T11:00:00Z"], "species"),
        ("scientific_name,common_name", ["A b,x", "A c,", "D e,y"], "scientific_name"),
        ("group,species", ["Birds,a", "Birds,b", "Mammals,c"], "group species"),
        ("group,species", ["cam1,a", "cam1,b", "cam2,c"], "species"),
        ("family,species,common", ["f,a,x", "f,b,y"], "family species"),
        (
            "family,species,weather",
            ["f,a,sun", "f,a,rain", "g,b,sun", "g,b,rain"],
            "family species",
        ),
    ],
)
def test_which_columns_are_levels(header, rows, levels, table):
    assert read_collection(data=table(header, *rows)).tree.levels == tuple(levels.split())


@pytest.mark.parametrize("ranks", [RANKS, "Bird Order,Family (Latin),Common name"])
def test_a_column_of_row_numbers_is_no_level(ranks, table, labels):
    birds = [*BOTH, "Passeriformes,Corvidae,Fish Crow", "Passeriformes,Paridae,Great Tit"]
    rows = [f"{at},{birds[at % 4]}" for at in range(24)]
    assert labels(table(f"Nr.,{ranks}", *rows))[:2] == [JAY, DUCK]


def test_the_suggested_levels_are_whole_and_can_be_pasted_into_a_shell(table):
    data = table("Order,Family,Species (common)", *BOTH, "Passeriformes,Corvidae,Fish Crow")
    with pytest.raises(HrnError, match=r"--levels 'Order,Family,Species \(common\)'$"):
        read_collection(data=data)


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        ("family,genus,label", ["f,g,a", "f,g,b", "f,h,c"]),
        ("bird,weather", ["a,sun", "a,rain", "b,sun", "b,rain"]),
        ("latin,english", ["a,x", "b,y"]),
        ("bird,story", [f"{'ab'[at % 2]},story {at}" for at in range(20)]),
    ],
)
def test_unclear_columns_ask_for_levels(header, rows, table):
    with pytest.raises(HrnError, match=r"unclear.*--levels"):
        read_collection(data=table(header, *rows))
    levels = tuple(header.split(",")[:2])
    assert read_collection(data="labels.csv", levels=levels).tree.levels == levels


def test_levels_may_claim_the_group_column(table, labels):
    data = table("group,species", "Birds,Jay", "Birds,Tit")
    assert labels(data, levels="group,species") == ["Birds > Jay", "Birds > Tit"]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("0.png,a\n1.png,b", {}, "no header"),
        ("id,label\n1,a", {}, "no column of photos"),
        ("image,date\n0.png,today", {}, "no column of labels"),
        ("image,label,Label\n0.png,a,b", {}, "2 columns named 'label'"),
        ("image,label\n0.png,a", {}, "'a' is the only class"),
        ("image,label,split\n0.png,a,test\n1.png,b,test", {}, "No labelled photo is in the train"),
        ("image,label,split\n0.png,a,\n1.png,b,tset", {}, "row 3: Unknown split 'tset'"),
        ("image,label\n0.png,a\n,b", {}, "row 3: No photo is named"),
        ("image,order,family\n0.png,a,b", {"levels": "order,famly"}, "Did you mean 'family'"),
        ("image,order,family\n0.png,a,b", {"levels": "x,y"}, "Unknown column 'x'"),
        ("image,label\n0.png,a > b > c", {"levels": "x,y"}, "3 levels, but only 2 are named"),
        ("image,label\n0.png,a", {"levels": "x,X"}, "names a level twice"),
        ("image,label\n0.png,a", {"test_fraction": 1}, "--test-fraction"),
        ("image,label\n0.png,a", {"dataset": "cub"}, "either --dataset"),
        ("image,label\n0.png,a", {"taxonomy": "cubs"}, "Did you mean 'cub'"),
        ("image,label\n0.png," + "a>" * 40, {}, "more than 32 levels"),
    ],
)
def test_mistakes_are_named(text, options, message, table):
    table("label", "a", "b").write_text(text)
    with pytest.raises(HrnError, match=message):
        read_collection(data="labels.csv", **options)


def test_too_many_nodes(table, monkeypatch):
    monkeypatch.setitem(LIMITS, "nodes", 5)
    with pytest.raises(HrnError, match="more than 5 nodes"):
        read_collection(data=table(RANKS, *BOTH))


def test_all_errors_come_at_once(table, taxonomy):
    data = table("label", "Blue Jey", "Gadwall", "Gadwall", "Gadwall")
    Path("1.png").unlink()
    Path("2.png").write_bytes(b"")
    Path("3.png").write_bytes(Path("3.png").read_bytes()[:200])
    with pytest.raises(HrnError) as raised:
        read_collection(data=data, taxonomy=taxonomy)
    lines = str(raised.value).splitlines()
    assert lines[0].startswith("4 problems")
    causes = ["Did you mean 'Blue Jay'", "no such file", "empty", "truncated"]
    for row, (line, cause) in enumerate(zip(lines[1:], causes, strict=True), 2):
        assert f"labels.csv, row {row}: " in line
        assert cause in line


def test_paths_are_relative_to_the_table_however_they_are_spelled(save):
    files = [save(f"set/Photos/{name}.png", at) for at, name in enumerate(["a", "b", "e\u0301"])]
    text = f"Path,File Name\nx,{files[0].absolute()}\ny,photos\\B.PNG\ny,Photos/\u00e9.png"
    Path("set/labels.csv").write_text(text, encoding="utf-8")
    collection = read_collection(data="set/labels.csv")
    assert all(map(Path.samefile, files, collection.table["source"]))
    assert collection.table["image"][1] == "photos\\B.PNG"
    assert collection.name == "set"


def test_a_dataframe_holds_paths_images_and_arrays(save, picture, labels):
    images = pd.Series([save("a.png", 0), picture(1), np.asarray(picture(2))])
    frame = pd.DataFrame({"image": images, "maker": "Boeing", "model": [737, 747, None]})
    frame.index = [7, 7, 3]
    assert labels(frame) == ["Boeing > 737", "Boeing > 747", "Boeing"]
    photos = read_collection(data=frame).photos
    assert [photo.open().tobytes() for photo in photos] == [picture(n).tobytes() for n in range(3)]


def test_rows_point_into_the_table_as_read(table, save):
    data = table("label,split,Note", "a,train,007", "a,test,NA", "b,train,x")
    save("1.png", 0)
    collection = read_collection(data=data)
    assert collection.table["row"].tolist() == [0, 2]
    assert collection.input_table["Note"].tolist() == ["007", "NA", "x"]


def test_folders_with_splits_and_junk(save, labels):
    names = ["Test/A/x/0", "train/A/1", "train/A/y/2", "valid/B/3"]
    junk = ["__MACOSX/train/A/._1", "train/.ipynb_checkpoints/1", "train/A/._1"]
    for at, name in enumerate(names + junk):
        save(f"set/{name}.png", at)
    collection = read_collection(data="set")
    assert labels("set") == ["A > x", "A", "A > y", "B"]
    assert collection.table["split"].tolist() == ["test", "train", "train", "val"]
    assert collection.input_table.iloc[1].to_dict() == {
        **{"image": "train/A/1.png", "level1": "A", "level2": "", "split": "train"}
    }
    save("set/more/A/4.png", 9)
    with pytest.raises(HrnError, match="more beside Test and train and valid"):
        read_collection(data="set")


def test_a_train_among_other_folders_is_a_class(save, labels):
    save("set/bus/0.png", 0)
    save("set/train/1.png", 1)
    assert labels("set") == ["bus", "train"]


def test_scoring_falls_back_to_the_deepest_known_ancestor(table, taxonomy):
    tree = read_taxonomy(taxonomy)
    rows = ["passeriformes,Corvidae,blue_jay", "Passeriformes,,", "Passeriformes,Corvidae,Rook"]
    data = table(RANKS, *rows, "Passeriformes,,Wren", "Gaviiformes,Gaviidae,Loon", ",,")
    collection, unknown = read_for_scoring(tree, data=data)
    names = [tree.name(node) for node in collection.nodes]
    assert names == ["Blue Jay", "Passeriformes", "Corvidae", "Passeriformes", "", ""]
    assert (collection.tree, unknown) == (tree, 3)


def test_scoring_takes_the_scored_split_without_its_leaks(table, taxonomy, save):
    data = table("label,split", "Rook,train", "Gadwall,train", "Gadwall,val", "Blue Jay,val")
    Path("0.png").unlink()
    save("2.png", 1)
    collection, unknown = read_for_scoring(read_taxonomy(taxonomy), data=data)
    assert (collection.table["image"].tolist(), unknown) == (["3.png"], 0)


def test_scoring_with_the_wrong_model(table, taxonomy):
    with pytest.raises(HrnError, match="label that the model knows"):
        read_for_scoring(read_taxonomy(taxonomy), data=table("label", "Volvo"))
