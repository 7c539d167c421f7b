import statistics

import numpy as np
import pandas as pd
import pytest
from hrn_evaluation import tables
from hrn_evaluation.grid import Experiment, cells_of, read_experiment
from hrn_evaluation.report import as_latex, as_markdown, write_report
from hrn_evaluation.tables import Result, sections_of
from markdown_it import MarkdownIt

PLAIN = Experiment([{}])


def results(accuracy, name="cub-50", level="species", **settings):
    """Made-up cells, whose leaf accuracy is a function of their config."""
    settings = {"dataset": "cub", "recipe": "frozen", "device": "cpu"} | settings
    made = []
    for cell in cells_of(PLAIN.overridden(settings)):
        levels = [{"name": "order", "oa": 1.0}, {"name": level, "oa": accuracy(cell.config)}]
        metrics = {"data": name, "levels": levels, "auprc": 0.9}
        made.append(Result(cell, "cell", metrics, {}, "DINOv2 ViT-S at 224 px"))
    return made


def texts(table, group=0):
    metric = table.text.index.unique("metric")[group]
    return table.text.loc[metric].reset_index().to_numpy().tolist()


def tables_of(found, experiment):
    return tables.tables_of(sections_of(found), experiment)


def test_cells_become_mean_and_spread_and_a_gap_shows():
    def accuracy(config):
        return (0.5, 0.6, 0.8)[config.seed] - config.relabel / 5 - (config.method == "flat") / 10

    found = results(accuracy, method=["flat", "hrn"], relabel=[0.5, 0], seed=[0, 1, 2])
    table = tables_of(found[:-1], PLAIN)[0]
    spread = f"{statistics.stdev([50, 60, 80]):.1f}"
    assert list(table.text) == ["r=0", "r=0.5"]
    assert texts(table) == [
        ["flat", f"53.3±{spread}", f"43.3±{spread}"],
        ["hrn (self-training)", "55.0±7.1 (n=2)", f"53.3±{spread}"],
    ]
    assert texts(table, 2)[0] == ["flat", "0.900±0.000", "0.900±0.000"]
    assert not table.bold.any(axis=None)


def with_outcomes(right, group_size=1, **settings):
    """Cells on 400 photos, of which a method gets the first `right[method]` right."""
    photos = np.arange(400)
    index = pd.MultiIndex.from_arrays([photos, photos // group_size], names=["image", "group"])
    return [
        made._replace(
            outcomes={"species": pd.Series(photos < right[made.cell.config.method], index)}
        )
        for made in results(lambda c: right[c.method] / 400, method=list(right), **settings)
    ]


@pytest.mark.parametrize(
    ("right", "group_size", "bold"),
    [
        ({"chang": 300, "hrn": 340, "hmcn": 310}, 1, ["hrn"]),
        ({"chang": 300, "hrn": 340, "hmcn": 337}, 1, []),
        ({"chang": 340, "hrn": 340}, 1, []),
        ({"chang": 300, "hrn": 340}, 20, []),
        ({"hrn": 340}, 1, []),
    ],
)
def test_bold_means_significantly_better_than_every_rival(right, group_size, bold):
    found = tables_of(with_outcomes(right, group_size, seed=[0, 1]), PLAIN)
    assert [method for table in found for _, method in table.text.index[table.bold["r=0"]]] == bold
    assert as_latex(found).count(r"\textbf{85.0") == len(bold)
    assert as_markdown("", found).count("**85.0") == len(bold)


def test_differences_are_from_the_highest_and_the_file_has_every_pair(tmp_path):
    found = with_outcomes({"chang": 300, "hrn": 340, "hmcn": 310})
    write_report(tmp_path, PLAIN, found)
    pairs = pd.read_csv(tmp_path / "results-differences.csv").set_index(["method", "versus"])
    difference, low, high = pairs.loc[("chang", "hrn"), ["difference", "low", "high"]]
    assert len(pairs) == 6 and pairs.loc[("hrn", "chang"), "low"] == -high
    assert difference == pytest.approx(-0.1) and -0.14 < low < -0.12 and -0.08 < high < -0.06
    assert texts(tables_of(found, PLAIN)[1])[:2] == [
        ["chang", f"-10.0 [{100 * low:.1f}, {100 * high:.1f}]"],
        ["hrn", "highest"],
    ]


def test_a_rival_that_was_scored_on_other_photos_leaves_nothing_bold():
    *found, last = with_outcomes({"chang": 300, "hrn": 340, "hmcn": 200})
    found.append(last._replace(outcomes={"species": last.outcomes["species"][::2]}))
    means, gaps, _ = tables_of(found, PLAIN)
    assert texts(gaps)[2] == ["hmcn", "-"] and not means.bold.any(axis=None)


def test_settings_that_differ_name_the_rows_and_shared_ones_the_table():
    found = results(lambda _: 0.5, method="hmcn", coarse_policy=["masked", "negative"], epochs=2)
    table = tables_of(found, PLAIN)[0]
    assert [row[0] for row in texts(table)] == [
        "hmcn (coarse-policy masked)",
        "hmcn (coarse-policy negative)",
    ]
    assert all(words in table.note for words in ("self-training", "epochs 2", "Web pre-training"))


def test_a_caption_owns_up_to_cells_with_another_encoder():
    *found, last = results(lambda _: 0.5, method=["flat", "chang", "hrn"])
    note = tables_of([*found, last._replace(encoder="SigLIP 2 at 224 px")], PLAIN)[0].note
    assert "(2 with DINOv2 ViT-S at 224 px; 1 with SigLIP 2 at 224 px)" in note


def test_published_figures_name_their_data_set_and_recipe():
    ours, theirs = tables_of(results(lambda _: 0.5, method=["flat", "hrn"], relabel=0.9), PLAIN)
    assert ours.title == "cub-50, frozen recipe"
    assert theirs.title == "Published: the whole of CUB-200-2011, paper recipe"
    assert "cub-50 is only a part" in theirs.note
    assert texts(theirs) == [["hrn", "53.02"]]
    whole = tables_of(results(lambda _: 0.5, "cub", relabel=0.9, degrade=True), PLAIN)[1]
    assert "only a part" not in whole.note and texts(whole) == [["hrn", "50.10"]]


def test_a_users_photos_never_pass_for_a_benchmark():
    made = tables_of(results(lambda _: 0.5, "cub", data="cub"), PLAIN)
    assert [table.title.split(",")[0] for table in made] == [
        "cub",
        "Published: the whole of CUB-200-2011",
        "cub (own photos)",
    ]


def test_table_7_averages_the_tables_and_not_their_cells():
    cub = results(lambda _: 0.6, "cub", relabel=[0, 0.5])
    cars = results(lambda _: 0.2, "cars", "model", dataset="cars")
    *_, ours, theirs = tables_of(cub + cars, read_experiment("table7"))
    assert texts(ours) == [["hrn", "70.0"]]
    assert texts(theirs) == [["hrn", "89.78"]] and texts(theirs, 1) == [["hrn", "0.937"]]


def test_table_8_quotes_the_best_reported():
    theirs = tables_of(results(lambda _: 0.5, "cub"), read_experiment("table8"))[1]
    assert ["hrn-resnext101", "88.60"] in texts(theirs) and "own recipe" in theirs.title


@pytest.mark.parametrize("name", ["=1+1", r"[a](b) <i>|*c* $\frac & 5% _d_"])
def test_a_users_names_stay_text(name, tmp_path):
    found = results(lambda _: 0.5, name, name, dataset=None, data="photos")
    write_report(tmp_path, PLAIN, found)
    assert pd.read_csv(tmp_path / "results.csv")["data"][0] == name.replace("=", "'=")
    tokens = MarkdownIt().enable("table").parse(as_markdown("", tables_of(found, PLAIN)))
    inline = [child for token in tokens for child in token.children or []]
    assert {child.type for child in inline} == {"text"}
    assert f"{name} OA" in [child.content for child in inline]


def test_latex_escapes_its_special_characters():
    latex = as_latex(tables_of(results(lambda _: 0.5, level="[a]_&\\input{b}\n"), PLAIN))
    assert r"{[}a]\_\&\textbackslash{}input\{b\}\textbackslash{}n OA & hrn & 50.0 \\" in latex
