"""How soon the labelling page opens and responds, in Chromium, on a large synthetic collection."""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter, sleep

import numpy as np
import pandas as pd
from playwright.sync_api import Page, sync_playwright

import hrn
from hrn.data.sheets.writing import write_csv
from hrn.data.synthetic import draw_creatures
from hrn.labelling.labeller import Labeller, Verdict
from hrn.labelling.session import Session
from hrn.taxonomy import Taxonomy
from hrn.web.label import label_app
from hrn.web.server import Server

from .common import show

WIDTH = 1536
"""That of the default encoder's features."""
ACTIONS = 10

_LOADED = "() => document.querySelector('.tile.cursor img')?.naturalWidth"
_TIMED = """() => addEventListener("keydown", ({timeStamp}) => {
    window.drawn = new Promise((done) =>
        requestAnimationFrame(() => setTimeout(() => done(performance.now() - timeStamp))));
}, {once: true})"""


def draw_photos(folder: Path, count: int) -> Path:
    """Copies of a few pictures. Each has an ending of its own, so that none is found cached."""
    drawn = draw_creatures(folder / "drawn", per_species=2, size=96).parent / "photos"
    pictures = [path.read_bytes() for path in drawn.iterdir()]
    (photos := folder / "photos").mkdir()
    for number in range(count):
        ending = f"{folder.name} {number}".encode()
        (photos / f"{number}.jpg").write_bytes(pictures[number % len(pictures)] + ending)
    return photos


def press(page: Page, key: str) -> tuple[float, float]:
    """Seconds from a key to the frame that shows its effect, and to the answer being on disk."""
    page.wait_for_function(_LOADED)
    page.evaluate(_TIMED)
    start = perf_counter()
    with page.expect_response("**/api/answers"):
        page.keyboard.press(key)
    saved = perf_counter() - start
    return page.evaluate("window.drawn") / 1000, saved


def while_encoding(page: Page, photos: Path, taxonomy: Path) -> dict[str, list[float]]:
    command = [sys.executable, "-m", "hrn_cli", "label", photos, "--taxonomy", taxonomy]
    command += ["--out", photos.parent / "first.csv", "--no-browser"]
    start = perf_counter()
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as child:
        try:
            assert child.stdout is not None
            page.goto(child.stdout.readline())
            page.wait_for_function(_LOADED)
            opened = perf_counter() - start
            page.get_by_text("Looking at the photos: 0 ").wait_for(state="hidden", timeout=120_000)
            shown, saved = zip(*(press(page, "u") for _ in range(ACTIONS)), strict=True)
        finally:
            child.kill()
    return {"opens": [opened], "action, encoding": [*shown], "saved, encoding": [*saved]}


def labelled(photos: Path, tree: Taxonomy, per_leaf: int) -> Labeller:
    """A job whose features are drawn around a centre for each leaf."""
    labeller, rng = (
        hrn.labeller(photos, tree, photos.parent / "second.csv"),
        np.random.default_rng(0),
    )
    columns = rng.integers(len(tree.leaves), size=labeller.waiting)
    centres = rng.standard_normal((len(tree.leaves), WIDTH), np.float32)
    for rows in np.array_split(np.arange(len(columns)), 20):
        noise = rng.standard_normal((len(rows), WIDTH), np.float32)
        labeller.add_features(rows, centres[columns[rows]] + noise)
    leaves = tree.leaves[columns[: per_leaf * len(tree.leaves)]]
    labeller.answer([Verdict(row, "label", tree.paths[leaf]) for row, leaf in enumerate(leaves)])
    labeller.update()
    return labeller


def while_learning(page: Page, labeller: Labeller) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {"action": [], "saved": [], "new proposals": []}
    with Session(labeller) as session, Server(label_app(session)).in_background() as url:
        page.goto(f"{url}#confirm")
        for _ in range(ACTIONS):
            sleep(1)
            learned = f"{labeller.journal.state.version + 1} "
            start = perf_counter()
            with page.expect_response(
                lambda reply, learned=learned: (
                    reply.url.endswith("/view")  # type: ignore[misc]
                    and reply.json()["learned"].startswith(learned)
                )
            ):
                shown, saved = press(page, "Enter")
            for name, seconds in zip(times, (shown, saved, perf_counter() - start), strict=True):
                times[name].append(seconds)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=int, default=50_000)
    parser.add_argument("--leaves", type=int, default=1000)
    asked = parser.parse_args()
    paths = [
        (f"Order {n // 100}", f"Family {n // 10}", f"Species {n}") for n in range(asked.leaves)
    ]
    tree = Taxonomy(["order", "family", "species"], paths)
    with TemporaryDirectory() as folder, sync_playwright() as playwright:
        photos, taxonomy = draw_photos(Path(folder), asked.photos), Path(folder) / "tree.csv"
        write_csv([pd.DataFrame(paths, columns=tree.levels)], taxonomy)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1440, "height": 900})
        times = while_encoding(page, photos, taxonomy)
        times |= while_learning(page, labelled(photos, tree, per_leaf=5))
    rows = [{"seconds": k, "median": np.median(v), "longest": max(v)} for k, v in times.items()]
    show(rows, by=["seconds"], decimals=3)


if __name__ == "__main__":
    main()
