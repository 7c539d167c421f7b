from pathlib import Path

import pandas as pd
import pytest
from hrn_evaluation import tables
from hrn_evaluation.grid import built_in_names, cells_of, read_experiment

from hrn import HrnError


def cells(text, **flags):
    Path("study").mkdir(exist_ok=True)
    Path("study/mine.toml").write_text(text, encoding="utf-8")
    return cells_of(read_experiment("study/mine.toml").overridden(flags | {"device": "cpu"}))


def test_lists_multiply_and_seeds_come_last():
    found = cells('dataset = "cub"\nseed = [1, 0]\nmethod = ["hrn", "flat"]\nrelabel = [0, 0.0, 1]')
    assert [(c.config.seed, c.config.method, c.config.relabel) for c in found] == [
        (seed, method, ratio) for seed in (0, 1) for method in ("hrn", "flat") for ratio in (0, 1)
    ]


def test_grids_add_up_and_flags_win():
    text = """
        dataset = "cub"
        image-size = 224
        [[grid]]
        relabel = [0, 0.5]
        [[grid]]
        data = "photos"
        self_training = false
    """
    assert [(c.config.dataset, c.config.relabel) for c in cells(text)] == [
        ("cub", 0),
        ("cub", 0.5),
        (None, 0),
    ]
    assert cells(text)[-1].config.data == str(Path("study/photos").absolute())
    overridden = cells(text, data="other", image_size=112, relabel=0.3)
    assert {(c.config.dataset, c.config.data, c.config.image_size) for c in overridden} == {
        (None, str(Path("other").absolute()), 112)
    }


def test_a_list_of_levels_is_one_value():
    (cell,) = cells('data = "photos"\nlevels = ["order", "species"]')
    assert cell.config.levels == "order,species"


def test_degradation_at_ratio_0_is_the_plain_run():
    found = cells('dataset = "cub"\ndegrade = true\nrelabel = [0, 0.5]')
    assert [cell.config.degrade for cell in found] == [False, True]


@pytest.mark.parametrize(
    ("text", "messages"),
    [
        ("metod = 1\n[[grid]]\nseeds = 2", ["'metod'. Did you mean 'method'", "mean 'seed'"]),
        ('dataset = "cub"\nmethod = ["hrn", "hmnc"]\nrelabel = [0, 30]', ["'hmcn'", "not 30"]),
        ('dataset = "cub"\nrelabel = "0.5"', ["--relabel should be a valid number"]),
        ('dataset = "cub"\nseed = [[0, 1]]', ["--seed should be a valid integer"]),
        ('dataset = "cub"\ndegrade = true', ["needs --relabel above 0"]),
        ('dataset = "cub"\nseed = []', ["'seed' is an empty list"]),
        ("dataset = cub", ["not valid TOML", "line 1"]),
        ("[grid]\nseed = 0", ["[[grid]]"]),
        ("title = 3", ["'title' takes str"]),
        ("seed = 0", ["needs photos"]),
    ],
)
def test_every_mistake_is_named(text, messages):
    with pytest.raises(HrnError) as error:
        cells(text)
    assert all(message in str(error.value) for message in messages)


def test_a_setting_is_dropped_where_it_would_be_ignored_and_refused_if_everywhere():
    text = 'dataset = "cub"\nmethod = ["hrn", "hmcn"]\ncoarse_policy = ["masked", "negative"]'
    assert [cell.config.method for cell in cells(text)] == ["hrn", "hmcn", "hmcn"]
    assert len(cells(text, method="hrn")) == 1
    with pytest.raises(HrnError, match="--anchors, --test-fraction would have no effect"):
        cells(text, anchors=2, test_fraction=0.3)
    with pytest.raises(HrnError, match="--coarse-policy would have no effect"):
        cells(text.replace("hmcn", "chang"))


def test_a_byte_order_mark_is_no_mistake():
    assert len(cells('\ufeffdataset = "cub"')) == 1


def test_a_wrong_name_gets_the_right_ones():
    with pytest.raises(HrnError, match=r"Choose from: ablations, .*table8"):
        read_experiment("table9")
    with pytest.raises(HrnError, match="There is no file"):
        read_experiment("mine.toml")


@pytest.mark.parametrize("name", built_in_names())
def test_built_in_experiments_are_valid(name):
    experiment = read_experiment(name)
    assert experiment.title and cells_of(experiment.overridden({"device": "cpu"}))


@pytest.mark.parametrize("numbers", [[1], [2], [3], [4], [5], [6], [7, 3, 4, 5, 6]])
def test_an_experiment_has_exactly_the_cells_of_its_table(numbers):
    figures = pd.read_csv(Path(tables.__file__).with_name("published.csv")).dropna()
    wanted = figures[figures["table"].isin(numbers)][["dataset", "method", "relabel", "degrade"]]
    found = cells_of(read_experiment(f"table{numbers[0]}").overridden({"device": "cpu"}))
    assert {cell.config.recipe for cell in found} == {"paper"}
    assert set(wanted.itertuples(index=False, name=None)) == {
        (c.config.dataset, c.config.method, c.config.relabel, c.asked.get("degrade", False))
        for c in found
    }
