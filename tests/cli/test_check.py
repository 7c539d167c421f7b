import json
from pathlib import Path

import pytest
from PIL import Image


@pytest.fixture(autouse=True)
def _table():
    for name, colour in zip("abc", ["red", "green", "blue"], strict=True):
        Image.new("RGB", (8, 8), colour).save(f"{name}.png")
    rows = "a.png,Corvidae,Blue Jay\nb.png,Corvidae,\nc.png,Anatidae,Gad\x1b[2Jwall\n"
    Path("labels.csv").write_text(f"image,family,species\n{rows}")


def test_warnings_do_not_fail(hrn_cli):
    result = hrn_cli("check", "labels.csv")
    assert result.exit_code == 0
    assert "Corvidae (2)\n└── Blue Jay (1)\n" in result.stdout
    assert "labels.csv, row 2: 'Corvidae > Blue Jay' has too few" in result.stdout
    assert "\x1b" not in result.stdout


def test_errors_fail_and_come_together(hrn_cli):
    Path("a.png").unlink()
    result = hrn_cli("check", "labels.csv", "--taxonomy", "cub")
    assert result.exit_code == 1
    assert "Error: labels.csv, row 2: Cannot read" in result.stdout
    assert "row 4: Unknown name 'Gad\\x1b[2Jwall'. Did you mean 'Gadwall'?" in result.stdout


def test_json(hrn_cli):
    Path("b.png").write_bytes(b"")
    result = hrn_cli("check", "labels.csv", "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, list(report)) == (1, ["errors", "warnings", "levels"])
    assert [(error["file"], error["rows"]) for error in report["errors"]] == [("labels.csv", [3])]
    assert report["levels"][1] == {"name": "species", "nodes": 2, "photos": 2}


def test_input_that_cannot_be_read(hrn_cli):
    assert "Error: There is no file gone.csv" in hrn_cli("check", "gone.csv").stdout
    assert len(json.loads(hrn_cli("check", "gone.csv", "--json").stdout)["errors"]) == 1
