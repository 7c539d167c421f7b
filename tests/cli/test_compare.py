from pathlib import Path

import pytest
from PIL import Image

import hrn


@pytest.fixture
def photo(creatures):
    return creatures.parent / "photos" / "0002.jpg"


def test_a_row_per_run_shows_the_same_node(hrn_cli, trained, quick, photo):
    hrn.train(**quick, method="chang", epochs=1, out="other")
    first, node = trained.run.folder, "Amber striped flyer"
    result = hrn_cli("compare", photo, first, "other", "--node", node, "--device", "cpu")
    assert result.exit_code == 0
    assert result.stdout.count(node) == 2 and result.stdout.count("chang") == 3
    assert f"{trained.explain(photo, node).table['probability'].iloc[-1]:.3f}" in result.stdout
    assert hrn_cli("compare", photo, first, "--device", "cpu").exit_code == 0
    with Image.open("0002-compared.png") as two, Image.open("0002-compared-2.png") as one:
        assert two.size == (one.width, 2 * one.height)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["nowhere"], "There is no model at nowhere"),
        (["--out", "mine.png"], "no figure that hrn drew"),
        (["--out", "figure.txt"], "End its name in .png"),
        (["--node", "Dodo"], "Unknown node 'Dodo'"),
    ],
)
def test_a_mistake_is_one_message(more, message, hrn_cli, trained, photo):
    Path("mine.png").write_text("mine")
    result = hrn_cli("compare", photo, trained.run.folder, *more, "--device", "cpu")
    assert result.exit_code == 1 and message in result.stderr
    assert Path("mine.png").read_text() == "mine"
