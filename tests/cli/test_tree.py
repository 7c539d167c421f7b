from pathlib import Path


def test_a_built_in_tree(hrn_cli):
    result = hrn_cli("tree", "aircraft")
    assert result.exit_code == 0
    assert result.stdout.count("F/A-18\n") == 2
    assert result.stdout.endswith("maker: 30, family: 70, model: 100\n")


def test_names_stay_text(hrn_cli):
    Path("tree.csv").write_text("family,species\n[red]F,:bird:\n[red]F,a\x1b[2J\n")
    assert hrn_cli("tree", "tree.csv").stdout.splitlines()[:3] == [
        *("[red]F", "├── :bird:", "└── a\\x1b[2J")
    ]


def test_an_unknown_name(hrn_cli):
    result = hrn_cli("tree", "birds")
    assert result.exit_code == 1
    assert "aircraft, cars, cub, cub-paper" in result.stderr


def test_a_tree_is_written_as_a_table(hrn_cli):
    result = hrn_cli("tree", "aircraft", "--out", "tree.csv")
    assert result.exit_code == 0
    assert hrn_cli("tree", "tree.csv").stdout == result.stdout
