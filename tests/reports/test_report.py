import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

from hrn.config import Config
from hrn.data.collection import Collection
from hrn.metrics.paths import best_paths
from hrn.metrics.scores import answer_metrics, compute_metrics
from hrn.reports.report import write_report
from hrn.taxonomy import Taxonomy
from hrn.training.selection import Comparison

BIRDS = Taxonomy(
    ["family", "species"],
    [("crows", "raven"), ("crows", "rook"), ("crows", "Jäckdaw"), ("tits", "blue"), ("empty",)],
)
# label, best guess, answer, observations, photos of each
SCORED = [
    ("raven", "raven", "raven", 6, 3),
    ("raven", "rook", "crows", 2, 1),
    ("raven", "rook", "rook", 1, 1),
    ("rook", "rook", "rook", 10, 1),
    ("rook", "raven", "crows", 1, 1),
    ("crows", "rook", "rook", 2, 1),
    ("blue", "blue", "blue", 3, 1),
    ("blue", "empty", "", 3, 1),
]
TRAINING = ["raven"] * 4 + ["rook"] * 9 + ["blue", "empty", "crows", "crows"]


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def visit(browser):
    """Opens a page, which may neither log an error nor ask for another file."""
    complaints, pages = [], []

    def open_page(path, **options):
        pages.append(page := browser.new_page(**options))
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(error))
        page.goto(path.absolute().as_uri())
        assert not page.evaluate("performance.getEntriesByType('resource')")
        return page

    yield open_page
    for page in pages:
        page.close()
    assert not complaints


@pytest.fixture
def report(picture):
    """Writes the report of a model that behaves as `scored` says."""

    def write(tree=BIRDS, scored=SCORED, training=TRAINING, leaked=0, **more):
        rows = [row for row in scored for _ in range(row[3])]
        sizes = [1] * len(training) + [row[4] for row in rows]
        truth, guesses, answers = (
            np.repeat(
                [tree.find(row[at]) if row[at] else -1 for row in rows], sizes[len(training) :]
            ).astype(int)
            for at in range(3)
        )
        observations = np.repeat(np.arange(len(sizes)), sizes)
        observations[len(observations) - leaked :] = 0
        table = pd.DataFrame({"node": np.r_[list(map(tree.find, training)), truth]}).assign(
            image=[f'"><b>{at}.jpg' for at in range(len(observations))],
            source=pd.Series([picture(at % 9) for at in range(len(observations))], dtype=object),
            split=["train"] * len(training) + ["test"] * len(truth),
            observation=observations,
            group=observations,
            degraded=False,
        )
        scores = 0.9 * tree.contains(np.arange(len(tree))[None], guesses[:, None]).astype("f4")
        paths = best_paths(tree, scores)
        metrics = compute_metrics(tree, truth, paths, lambda: [scores]) | {
            "answers": [{"accuracy": 0.95, **answer_metrics(tree, truth, answers)}],
            "scored_on": "probabilities",
            "data": "birds",
            "photos": len(truth),
        }
        collection, path = Collection(tree, table, "birds"), Path("report.html")
        write_report(path, Config(), collection, [], metrics, paths, {}, answers, **more)
        return path

    return write


def names(page):
    return page.locator("#nodes tbody td:first-child span").all_text_contents()


def test_the_opening_says_how_right_how_deep_on_what_and_what_next(report, visit):
    text = " ".join(visit(report()).inner_text(".summary").split())
    for sentence in [
        "it is right 97% of the time",  # 34 of 35
        "leaves out 2 answers more specific",
        "for 85% of the photos, and 97% of those are right",  # 34 of 40; 31 of 32
        "stops at the family for 8% and gives no answer for 8%",
        "on 28 independent photos that the model did not learn from. There were 40 in all",
        "too few to tell much",
        "2 classes have no test photo",
        "more photos of blue (1 label), raven (4 labels) and rook (9 labels).",
        "No training photo is labelled Jäckdaw",
        "the 2 training photos without a full label",
    ]:
        assert sentence in text


def test_test_photos_of_a_training_burst_are_owned_up_to(report, visit):
    assert "flatters" not in visit(report()).inner_text(".summary")
    assert "2 test photos share a subject" in visit(report(leaked=2)).inner_text(".summary")


def test_the_table_counts_sorts_and_filters(report, visit):
    page = visit(report())
    in_tree_order = ["crows", "Jäckdaw", "raven", "rook", "empty", "tits", "blue"]
    assert names(page) == in_tree_order
    raven = page.locator("#nodes tbody tr").nth(2).locator("td").all_inner_texts()
    # 18 right answers are 6 observations, for which Wilson's lower bound is 61%.
    assert raven[1:6] == ["4", "21", "9", "18", "100% 61\u2013100"] and raven[-1] == "rook"
    page.click("th:has-text('Recall')")
    assert names(page) == ["tits", "blue", "raven", "rook", "crows", "Jäckdaw", "empty"]
    page.click("th:has-text('Recall')")
    assert names(page)[:2] == ["crows", "rook"] and names(page)[-1] == "empty"
    page.click("th:has-text('Recall')")
    assert names(page) == in_tree_order
    page.fill("#search", "JACK")
    assert names(page) == ["Jäckdaw"]
    page.fill("#search", "crows")
    page.select_option("#level", label="species")
    assert names(page) == ["Jäckdaw", "raven", "rook"]


def test_a_confusion_shows_its_photos_between_examples_of_both_names(report, visit):
    page = visit(report())
    assert page.locator("h3").all_inner_texts() == ["raven taken for rook", "blue taken for empty"]
    note = page.locator("h3 + .note").first.inner_text()
    assert re.search("3 of 21 test photos. For 1 of them .* other way round: 1 photo", note)
    groups = page.locator(".confusion").first.locator("figure").all()
    shown = [
        {int(re.search(r"\d+", img.get_attribute("alt"))[0]) for img in own.locator("img").all()}
        for own in groups
    ]
    assert shown[0] < set(range(4)) and shown[1] == {35, 36, 37} and shown[2] < set(range(4, 13))
    assert list(map(len, shown)) == [2, 3, 2]


def test_it_says_what_auto_chose_and_what_cannot_be_promised(report, visit):
    options = [
        Comparison("backbone", "small", 160, 0.8, 0.7),
        Comparison("backbone", "both", 160, 0.9, 0.4),
    ]
    options[1] = options[1]._replace(chosen=True)
    page = visit(report(comparisons=options, caveat="Too few to promise."))
    rows = [row.split() for row in page.locator("#comparisons tr").all_inner_texts()[1:]]
    assert rows[0] == ["backbone", "small", "80.0%", "0.700", "160"]
    assert rows[1] == ["both", "90.0%", "0.400", "160", "chosen"]
    assert "Too few to promise." in page.inner_text(".summary")


def test_names_stay_text(report, visit):
    odd = "</script><img src=x onerror=alert(1)>".replace(">", "\uff1e") + " <b $x^$ &amp;"
    tree = Taxonomy(["<i>", "<u>"], [("a", odd), ("a", "b")])
    page = visit(report(tree, [(odd, "b", "a", 2, 1)], [odd, "b"]))
    assert odd in names(page) and "stops at the <i>" in page.inner_text(".summary")
    assert page.locator("script").count() == 1 and page.locator("u").count() == 0


def test_without_test_photos_it_claims_nothing(report, visit):
    text = visit(report(scored=[])).inner_text(".summary")
    assert (
        "is not known" in text and "%" not in text and "photos of empty (1 label) and blue" in text
    )


def test_a_model_that_never_answers_is_not_called_right(report, visit):
    text = visit(report(scored=[("rook", "rook", "", 5, 1)])).inner_text(".summary")
    assert "no answer that" in text and "gives no answer for 100%" in text


def test_ten_thousand_leaves_are_all_there_and_few_are_laid_out(report, visit):
    tree = Taxonomy(["genus", "species"], [(f"g{n // 10}", f"s{n}") for n in range(10_000)])
    page = visit(report(tree, [("s9999", "s0", "s0", 2, 1)], ["s0", "s1"]))
    assert len(names(page)) == 20 and "20 of 11,000" in page.inner_text("#count")
    page.click("#more")
    assert len(names(page)) == 80
    page.fill("#search", "s9999")
    assert names(page) == ["s9999"]


def test_a_runs_report_fits_a_phone_and_follows_the_dark_scheme(trained, visit):
    page = visit(trained.run.report, color_scheme="dark", viewport={"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    background = page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert max(map(int, re.findall(r"\d+", background))) < 64
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert page.locator(".plot svg").count() >= 2
