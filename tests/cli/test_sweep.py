from pathlib import Path

import pandas as pd
import pytest
from hrn_evaluation.grid import built_in_names
from PIL import Image


@pytest.fixture
def flags(quick):
    photos = ["--data", quick["data"], "--backbone", quick["backbone"], "--image-size", 32]
    return [*photos, "--recipe", "frozen", "--device", "cpu", "--epochs", 1, "--out", "sweep"]


def test_comma_lists_make_tables_in_every_form(hrn_cli, flags):
    result = hrn_cli("sweep", *flags, "--method", "flat", "--relabel", "0, 0.5", "--seed", "0,1")
    assert result.exit_code == 0
    assert "r=0.5" in result.stdout and "±" in result.stdout and "Cell" not in result.stdout
    assert "Cell 4/4" in result.stderr and " left" in result.stderr
    assert pd.read_csv("sweep/results.csv")["cell"].nunique() == 4
    assert all("species OA" in Path(f"sweep/results.{kind}").read_text() for kind in ("md", "tex"))
    with Image.open("sweep/results.png") as plot:
        assert len(plot.getcolors(2**24)) > 10


def test_a_papers_table_runs_by_name_on_other_photos(hrn_cli, flags):
    result = hrn_cli("sweep", "table1", *flags, "--seed", 0)
    assert result.exit_code == 0 and "hrn-gsb-lc" in result.stdout
    assert Path("sweep/table1.md").read_text().startswith("# Table 1")


def test_a_wrong_key_is_named_before_any_work(hrn_cli, flags):
    Path("mine.toml").write_text('methods = ["hrn"]')
    result = hrn_cli("sweep", "mine.toml", *flags)
    assert result.exit_code == 1 and "mine.toml: Unknown key 'methods'" in result.stderr
    assert not Path("sweep").exists()


def test_a_missing_data_set_fails_only_its_own_cells(hrn_cli, flags, quick):
    result = hrn_cli("sweep", *flags, "--data", f"missing.csv,{quick['data']}", "--method", "flat")
    assert result.exit_code == 1 and "species OA" in result.stdout
    assert "1 of 2 cells failed" in result.stderr and "data missing.csv" in result.stderr


def test_a_sweep_with_nothing_to_run_is_one_message(hrn_cli, flags):
    result = hrn_cli("sweep", *flags, "--data", "missing.csv", "--seed", "0,1")
    assert result.exit_code == 1 and result.stderr.count("missing.csv") == 1
    assert not Path("sweep").exists()


def test_a_wrong_number_names_its_flag(hrn_cli, flags):
    result = hrn_cli("sweep", *flags, "--seed", "0-2")
    assert result.exit_code == 2 and "seed" in result.stderr and "0-2" in result.stderr


def test_help_names_the_experiments(hrn_cli):
    words = hrn_cli("sweep", "--help").stdout
    assert all(name in words for name in built_in_names() if not "table1" < name < "table8")
