from pathlib import Path

import pytest

from hrn.data.checks import check
from hrn.data.read import read_collection
from hrn.errors import HrnError


def rows_of(kind, problems):
    return [problem.rows for problem in problems if problem.kind == kind]


def test_sound_data_has_no_problems(table):
    findings = check(table("family,species", *["F,Jay", "F,Tit", "G,"] * 6, ","))
    assert findings.to_dict() == {
        "errors": [],
        "warnings": [],
        "levels": [
            {"name": "family", "nodes": 2, "photos": 18},
            {"name": "species", "nodes": 2, "photos": 12},
        ],
    }


@pytest.mark.parametrize(
    ("kind", "rows", "expected"),
    [
        ("two-parents", ["F > Jay", "F > Jay", "G > Jay", "A380 > A380"], [[4]]),
        ("near-spelling", ["Corvidae > a", "Corvidae > b", "Corvdiae > c"], [[4]]),
        ("near-spelling", ["Blue Jay", "Blue Jay", "Bluejay"], [[4]]),
        ("near-spelling", ["Citro\u00ebn", "Citro\u00ebn", "Citroen."], [[4]]),
        ("near-spelling", ["737-200", "737-300", "Model S", "Model X", "cat", "rat"], []),
        ("near-spelling", ["medusa_shapeA", "medusa_shapeB"], []),
        ("mixed-ranks", ["Corvus corax", "Corvidae", "Pica pica"], [[3]]),
        ("placeholder", ["F > Jay", "F > Jay?", "F > Corvus sp.", "G"], [[3, 4]]),
        ("few-photos", ["a"] * 6 + ["b"], [[8]]),
    ],
)
def test_warnings_about_names(kind, rows, expected, table):
    findings = check(table("label", *rows))
    assert rows_of(kind, findings.warnings) == expected
    assert findings.errors == []


def test_warnings_about_copies_and_groups(table, save):
    rows = ["F > a,,", "F > b,,", "F > a,,", "F,,", "F > b,,x", "F > b,test,X", "F > b,test,"]
    data = table("label,split,group", *rows)
    save("1.png", 0)
    save("3.png", 2)
    save("6.png", 4)
    warnings = check(data).warnings
    assert rows_of("conflict", warnings) == [[2, 3]]
    assert rows_of("duplicate", warnings) == [[4, 5], [6, 8]]
    assert rows_of("leak", warnings) == [[6, 8]]
    assert rows_of("group-leak", warnings) == [[6, 7]]


def test_unreadable_photos_can_be_left_out(table):
    data = table("label", "a", "b", "b", "c")
    Path("2.png").unlink()
    Path("3.png").write_bytes(b"no photo")
    with pytest.raises(HrnError, match="--skip-unreadable"):
        read_collection(data=data)
    findings = check(data, skip_unreadable=True)
    assert (findings.errors, rows_of("skipped-photo", findings.warnings)) == ([], [[4], [5]])
    assert findings.levels == [{"name": "class", "nodes": 2, "photos": 2}]


def test_a_taxonomys_unseen_leaves_are_one_warning(table, taxonomy):
    warnings = check(table("label", "Blue Jay", "Gadwall"), taxonomy).warnings
    (unseen,) = [problem.message for problem in warnings if problem.kind == "no-photos"]
    assert "Fish Crow, Great Tit" in unseen


def test_a_folders_problems_name_files(save, taxonomy):
    save("set/Gadwal/a.png", 0).with_suffix(".CR2").touch()
    save("set/b.png", 1).with_suffix(".csv").touch()
    findings = check("set", taxonomy)
    assert [(error.kind, error.file) for error in findings.errors] == [
        ("unknown-name", "set/Gadwal/a.png")
    ]
    assert {warning.kind for warning in findings.warnings} == {"unused-table", "not-photos"}


def test_input_that_cannot_be_read_is_an_error_like_any_other():
    findings = check("gone.csv")
    assert [(error.kind, error.file) for error in findings.errors] == [
        ("unreadable-input", "gone.csv")
    ]
    assert findings.levels == []


def test_training_logs_a_summary_of_the_warnings(table, caplog):
    read_collection(data=table("label", *"abcdefgh"), test_fraction=0)
    assert len(caplog.messages) == 4
    assert caplog.messages[-1].startswith("5 more of this kind (few-photos)")
