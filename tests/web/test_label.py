"""The labelling page, in Chromium, and the server behind it."""

import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack
from io import BytesIO
from pathlib import Path
from types import SimpleNamespace

import httpx
import pandas as pd
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

import hrn
from hrn.data.synthetic import creature_tree
from hrn.labelling.session import Session
from hrn.web.label import label_app
from hrn.web.server import Server

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        # Without a Chromium on the PATH, Playwright looks for its own.
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def serve(creatures, quick):
    """Serves the creatures, of which every `step`-th is labelled, and one file that is no photo."""
    with ExitStack() as running:

        def start(step=None, **settings):
            table = pd.read_csv(creatures).drop(columns="split")
            Path("photos").symlink_to(creatures.parent / "photos")
            table["observation"] = table.index // 2
            table.loc[table.index % step != 0 if step else table.index, "order":"species"] = ""
            Path(f"{MARKUP}.jpg").write_text("no photo")
            table.loc[len(table)] = [f"{MARKUP}.jpg", "", "", "", len(table)]
            settings = {"backbone": quick["backbone"], "image_size": 64} | settings
            labeller = hrn.labeller(table, creature_tree(), **settings)
            session = running.enter_context(Session(labeller))
            server = running.enter_context(ExitStack())
            url = server.enter_context(Server(label_app(session), private=True).in_background())
            client = running.enter_context(httpx.Client(base_url=url, trust_env=False, timeout=60))
            return SimpleNamespace(labeller=labeller, url=url, client=client, stop=server.close)

        yield start


@pytest.fixture
def visit(browser):
    """Opens a view. An error in a script fails the test."""
    size, errors = {"width": 1100, "height": 640}, []
    context = browser.new_context(viewport=size, reduced_motion="reduce")
    expect.set_options(timeout=30_000)

    def open_page(served, view=""):
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(f"{served.url}#{view}")
        expect(page.locator("#name")).to_have_text("photos")
        return page

    yield open_page
    context.close()
    assert errors == []


def cursor(page):
    """The row of the photo with the cursor."""
    return int(page.locator(".tile.cursor").get_attribute("id").removeprefix("photo-"))


def press(page, *keys, then):
    """Press keys, and wait for the message that says what was done."""
    page.evaluate("document.querySelector('#toast').textContent = ''")
    for key in keys:
        page.keyboard.press(key)
    expect(page.locator("#toast")).to_contain_text(then)


def type_ahead(page, key, text, then):
    page.keyboard.press(key)
    page.keyboard.type(text)
    press(page, "Enter", then=then)


def answer(served, row):
    return served.labeller.journal.state.answers[row]


def test_only_the_link_opens_it_and_only_the_collection_is_served(serve):
    served = serve()
    client, elsewhere = served.client, {"Origin": "http://other.example"}
    assert served.url.startswith("http://127.0.0.1:")
    assert Image.open(BytesIO(client.get("photos/0/large").content)).size == (64, 64)
    assert client.get(httpx.URL(served.url).join("/api/status")).status_code == 403
    assert client.get("api/status", headers={"Host": "other.example"}).status_code == 403
    sent = {"answers": [{"id": 0, "seen": 0, "verdict": "unsure"}]}
    assert client.post("api/answers", json=sent, headers=elsewhere).status_code == 403
    assert served.labeller.journal.state.version == 0
    for path in ("photos/145/large", "photos/-1/large", "static/..%2flabel.py", "download/model"):
        assert client.get(path).is_client_error, path


def test_a_spot_check_comes_without_the_models_opinion(serve, monkeypatch):
    monkeypatch.setattr("hrn.labelling.predictions.LEAST_SPOT_CHECKS", 1)
    served = serve(step=1)
    cleared = [*served.labeller.checks.rows, *range(0, 144, 2)]
    served.labeller.tell(dict.fromkeys(served.labeller.job.samples.images[cleared]))
    served.labeller.update()
    groups = served.client.post("api/view", json={"name": "next"}).json()["groups"]
    shown = {(g["kind"] == "random", bool(p["candidates"])) for g in groups for p in g["photos"]}
    assert shown == {(True, False), (False, True)}


def test_labelling_and_editing_the_tree_by_keyboard(serve, visit):
    served = serve()
    served.labeller.update()
    page = visit(served)
    row = cursor(page)
    type_ahead(page, "l", "spo fly", then="Spotted flyer")
    assert answer(served, row).label == ("Flyer", "Spotted flyer")
    press(page, "z", then="Undone")
    assert answer(served, row).label == ()
    press(page, "Shift+Z", then="Redone")
    assert answer(served, row).label == ("Flyer", "Spotted flyer")

    unsure = cursor(page)
    press(page, "u", then="not sure")
    empty = cursor(page)
    press(page, "x", then="not a subject")
    new = cursor(page)
    type_ahead(page, "l", f"Crawler > {MARKUP}", then=MARKUP)
    assert answer(served, unsure).source == "not sure"
    assert answer(served, empty).label == ("not a subject",)

    page.keyboard.press("g")
    page.keyboard.type("<img")
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text(MARKUP)
    assert page.locator("img[src=x]").count() == 0
    type_ahead(page, "Shift+R", "Snail", then="Renamed")
    expect(page.locator("h1")).to_have_text("Snail")
    type_ahead(page, "Shift+M", "Swimmer", then="Moved")
    assert answer(served, new).label == ("Swimmer", "Snail")
    with page.expect_download() as download:
        page.get_by_role("link", name="Labels").click()
    assert pd.read_csv(download.value.path())["family"][new] == "Snail"


def test_a_screen_is_confirmed_but_for_the_exceptions(serve, visit):
    served = serve(step=3)
    before = served.labeller.update()
    page = visit(served, "confirm")
    exception = cursor(page)
    page.wait_for_function(
        "[...document.querySelectorAll('.tile img')].slice(0, 6).every((i) => i.complete)"
    )
    page.keyboard.press("Space")
    button = page.locator("[data-command=confirmScreen]")
    expect(button).to_contain_text("Confirm the other")
    count = int(button.inner_text().split()[3])
    press(page, "Enter", then=f"{count} confirmed, 1 to be proposed anew")
    state = served.labeller.journal.state
    confirmed = state.sources == "person"
    assert 5 < confirmed.sum() == count < before.is_open.sum() - 1
    assert (state.labels == before.proposed)[confirmed].all()
    assert answer(served, exception) == ((), "", (state.tree.paths[before.proposed[exception]],))


def test_one_photo_opens_with_its_heat_map_neighbours_and_observation(serve, visit):
    served = serve(step=3)
    served.labeller.update()
    page = visit(served, "confirm")
    row = cursor(page)
    for key in "oh+":
        page.keyboard.press(key)
    expect(page.locator("#heat")).to_be_visible()
    expect(page.locator("#canvas")).to_have_css("transform", "matrix(1.5, 0, 0, 1.5, 0, 0)")
    neighbours, observation = (page.locator(".strip").nth(n).locator("img") for n in range(2))
    expect(neighbours).to_have_count(6)
    expect(observation).to_have_attribute("src", f"photos/{row ^ 1}/small")
    press(page, "1", then="1 photo")
    assert len(answer(served, row).label) == 3


def test_a_second_tab_does_not_overwrite_the_first(serve, visit):
    served = serve()
    served.labeller.update()
    one, other = visit(served), visit(served)
    row = cursor(one)
    assert cursor(other) == row
    press(one, "x", then="not a subject")
    press(other, "u", then="answered in another tab")
    assert answer(served, row) == (("not a subject",), "person", ())


def test_training_downloading_and_trying_a_photo(serve, visit, creatures):
    served = serve(step=1)
    page = visit(served)
    expect(page.locator("#state")).to_contain_text("Nothing left to ask")
    page.keyboard.press("m")
    page.get_by_role("button", name="Train", exact=True).click()
    with page.expect_download(timeout=120_000) as download:
        page.get_by_role("link", name="Answers").click(timeout=120_000)
    assert len(pd.read_csv(download.value.path())) == 145
    Path("model.safetensors").write_bytes(served.client.get("download/model").content)
    photo = creatures.parent / "photos/0000.jpg"
    expected = hrn.load("model.safetensors").predict(photo)["label"].fillna("")[0]
    page.locator("#drop input").set_input_files(photo)
    expect(page.locator("#verdict h2")).to_have_text(expected or "No answer")
    page.locator("#drop input").set_input_files(f"{MARKUP}.jpg")
    expect(page.locator("#verdict .bad")).to_be_visible()


def test_it_works_without_a_model_and_says_when_it_cannot_save_or_is_cut_off(serve, visit):
    served = serve(backbone="local-dir:missing")
    page = visit(served)
    expect(page.locator("#banner")).to_contain_text("Looking at the photos failed")
    press(page, "u", then="not sure")
    row, journal = cursor(page), served.labeller.journal
    journal.path, path = Path("missing/journal"), journal.path
    press(page, "x", then="Not saved")
    journal.path = path
    assert answer(served, row).source == ""
    expect(page.locator(f"#photo-{row}")).to_be_visible()
    served.stop()
    expect(page.locator("#banner")).to_contain_text("hrn is not answering")


def test_the_demo_serves_the_page_and_leaves_the_table_when_it_is_stopped(tiny_resnet):
    program = "import webbrowser; webbrowser.open = str; from hrn_cli.main import main; main()"
    arguments = ["demo", "--label", "--out", "demo", "--backbone", tiny_resnet]
    command = [sys.executable, "-c", program, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        try:
            url = child.stdout.readline().strip()
            sent = {"answers": [{"id": 5, "seen": 0, "verdict": "label", "node": ["Flyer"]}]}
            httpx.post(f"{url}api/answers", json=sent, trust_env=False, timeout=60)
        finally:
            child.send_signal(signal.SIGTERM)
    assert child.returncode == 0
    assert pd.read_csv("demo/my-labels.csv")["order"].dropna().to_dict() == {5: "Flyer"}
