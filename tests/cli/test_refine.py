import json
import re
from pathlib import Path

import pandas as pd
import pytest

import hrn
from hrn.data.readers.listing import NOT_A_SUBJECT

ADDED = ["proposed", "confidence", "source"]


@pytest.fixture
def settings(tiny_resnet):
    return {"backbone": tiny_resnet, "image_size": 64, "device": "cpu"}


@pytest.fixture
def refine(hrn_cli, settings):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    return lambda *arguments: hrn_cli("refine", *flags, *arguments)


@pytest.fixture
def labels(creatures):
    """The creatures without a split, every third with its family only."""
    table = pd.read_csv(creatures).drop(columns="split")
    table["image"] = [str(creatures.parent / name) for name in table["image"]]
    table.loc[::3, "species"] = ""
    return table


def read(path):
    return pd.read_csv(path, keep_default_na=False, dtype=str)


def test_the_input_comes_back_untouched_with_proposals_under_its_labels(refine, labels):
    labels.to_csv("labels.csv", index=False)
    before = Path("labels.csv").read_bytes()
    result = refine("--data", "labels.csv", "--out", "new.csv", "--sheet-size", 3, "--json")
    table, counts = read("new.csv"), json.loads(result.stdout)
    assert Path("labels.csv").read_bytes() == before
    pd.testing.assert_frame_equal(table.drop(columns=ADDED), read("labels.csv"))
    made = table[table["proposed"] != ""]
    assert len(made) == counts["proposed"] > 30 and counts["photos"] == len(labels)
    assert (made["source"] == "model-labelled").all() and (made["species"] == "").all()
    assert made["proposed"].str.split(" > ").str[1].tolist() == made["family"].tolist()
    suspects = table.loc[table["source"] == "suspect", "image"]
    assert set(suspects) <= set(read("new-suspects.csv")["image"])

    sheet = Path("new.html").read_text()
    shown = re.findall('<span class="note">(.*?)</span>', sheet.partition('id="proposals"')[2])[:3]
    confidence = made.set_index("image")["confidence"].astype(float)
    assert confidence[shown].tolist() == sorted(confidence)[:3]
    assert f"first 3 of {len(made)}" in sheet


@pytest.mark.parametrize("method", ["self-training", "learned-graph", "fixed-graph"])
def test_relabelling_scores_the_proposals_and_leaves_the_test_split_alone(
    method, creatures, settings
):
    table = hrn.refine(creatures, relabel=0.5, method=method, **settings)
    assert (table["source"] == "held out").equals(table["split"] == "test")
    found = (table["proposed"].str.split(" > ").str[-1] == table["species"]).sum()
    assert table.attrs["hidden"] == 48 and table.attrs["accuracy"] == found / 48 > 0.5


def test_a_proposal_becomes_a_label_only_once_it_is_checked(labels, settings):
    table = hrn.refine(labels.set_axis(labels.index + 100), **settings)
    assert table.index[0] == 100
    given, findings = hrn.check(labels).collection.nodes, hrn.check(table)
    assert (findings.collection.nodes == given).all()
    assert "unchecked-proposal" in [problem.kind for problem in findings.warnings]
    assert "a model's guesses" in hrn.check(table, levels="proposed").errors[0].message

    row = list(table["source"]).index("model-labelled")
    table.loc[100 + row, "source"] = "Checked "
    adopted = hrn.check(table).collection
    assert list((adopted.nodes != given).nonzero()[0]) == [row]
    assert adopted.tree.full_name(adopted.nodes[row]) == table["proposed"].iloc[row]
    assert (hrn.check(hrn.refine(table, **settings)).collection.nodes == adopted.nodes).all()


def test_each_box_gets_a_row_that_reads_back_as_the_same_sample(labels, settings):
    boxes = [[0, 0, 0.9, 0.9], [0.1, 0.1, 0.9, 0.9]]
    found = [{"category": "1", "conf": 0.9, "bbox": box} for box in boxes]
    frames = [{"file": name, "detections": found} for name in labels["image"][:2]]
    Path("md.json").write_text(
        json.dumps({"images": frames, "detection_categories": {"1": "animal"}})
    )
    table = hrn.refine(labels, boxes="md.json", **settings)
    assert table.index[:5].tolist() == [0, 0, 1, 1, 2] and len(table) == len(labels) + 2
    assert (table["source"][:2] != "given").all() and (table["source"] != "held out").all()
    again, first = hrn.check(table).collection, hrn.check(labels, boxes="md.json").collection
    assert list(map(vars, again.photos)) == list(map(vars, first.photos))


def test_a_row_that_was_set_aside_stays_so(labels, settings):
    table = hrn.refine(labels.assign(proposed="", source=[NOT_A_SUBJECT, *[""] * 143]), **settings)
    assert table["source"][0] == NOT_A_SUBJECT and len(hrn.check(table).collection) == 143


def test_users_text_and_columns_survive(labels, settings):
    labels = labels.assign(source="=1+1", family="<b>" + labels["family"])
    table = hrn.refine(labels, out="new.csv", sheet_size=1, **settings)
    assert (table["input_source"] == "=1+1").all() and list(table.columns[-3:]) == ADDED
    assert (read("new.csv")["input_source"] == "'=1+1").all()
    assert "&lt;b&gt;" in Path("new.html").read_text()


@pytest.mark.parametrize("taken", ["new.csv", "new.html", "new-suspects.csv"])
def test_nothing_is_overwritten(refine, creatures, taken):
    Path(taken).write_text("mine")
    result = refine("--data", creatures, "--out", "new.csv")
    assert result.exit_code == 1 and f"{taken} already exists" in result.stderr
    assert Path(taken).read_text() == "mine"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--method", "learnt-graph"], "Did you mean 'learned-graph'?"),
        (["--relabel", 1], "lower --relabel"),
        (["--sheet-size", -1], "0 or more"),
        (["--out", "new.xlsx"], "End its name in .csv"),
    ],
)
def test_a_mistake_is_one_message(refine, creatures, flags, message):
    result = refine("--data", creatures, "--out", "new.csv", *flags)
    assert result.exit_code == 1 and message in result.stderr and not list(Path().glob("new*"))
