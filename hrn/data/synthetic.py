"""Drawn creatures with a three-level taxonomy, for the demo and the tests.

The body plan gives the order, the markings the family, and the colour the species. Azure ones
also wear a badge, since a backbone such as DINOv2 pays little heed to colour.
"""

import math
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw, ImageFilter

from hrn.data.sheets.writing import write_csv
from hrn.taxonomy import NodePath, Taxonomy

ORDERS = ("Swimmer", "Crawler", "Flyer")
MARKINGS = ("Striped", "Spotted")
COLOURS = {"Amber": (235, 150, 40), "Azure": (60, 140, 225)}
LEVELS = ("order", "family", "species")

_SIDE = 400
_DARK = (35, 32, 44)
_BODIES = {
    "Swimmer": [(95, 140, 320, 260)],
    "Crawler": [(130, 125, 270, 310)],
    "Flyer": [(70, 95, 198, 215), (202, 95, 330, 215), (105, 200, 198, 300), (202, 200, 295, 300)],
}


def draw_creatures(folder: Path, per_species: int = 24, size: int = 320, seed: int = 0) -> Path:
    """Write pictures of twelve species into `folder`, and return the path of their label table."""
    rng = np.random.default_rng(seed)
    rows: list[tuple[str, ...]] = []
    (folder / "photos").mkdir(parents=True, exist_ok=True)
    for order, markings, colour, number in product(ORDERS, MARKINGS, COLOURS, range(per_species)):
        image = f"photos/{len(rows):04d}.jpg"
        _scene(_creature(order, markings, colour, rng), size, rng).save(folder / image, quality=92)
        split = "test" if number % 3 == 2 else "train"
        rows.append((image, *_path(order, markings, colour), split))
    table = pd.DataFrame(rows, columns=["image", *LEVELS, "split"])
    write_csv([table], folder / "labels.csv")
    return folder / "labels.csv"


def creature_tree() -> Taxonomy:
    return Taxonomy(LEVELS, [_path(*traits) for traits in product(ORDERS, MARKINGS, COLOURS)])


def _path(order: str, markings: str, colour: str) -> NodePath:
    family = f"{markings} {order.lower()}"
    return order, family, f"{colour} {family.lower()}"


def _creature(order: str, markings: str, colour: str, rng: np.random.Generator) -> Image.Image:
    tint = tuple(np.clip(COLOURS[colour] + rng.normal(0, 14, 3), 0, 255).astype(int).tolist())
    creature, body = Image.new("RGBA", (_SIDE, _SIDE)), Image.new("L", (_SIDE, _SIDE))
    draw = ImageDraw.Draw(creature)
    if order == "Swimmer":
        draw.polygon([(115, 200), (45, 140), (65, 200), (45, 260)], tint, _DARK, 4)
        draw.polygon([(160, 150), (185, 100), (245, 148)], tint, _DARK, 4)
    if order == "Crawler":
        for side, height in product((-1, 1), (170, 215, 260)):
            knee = 200 + side * 105, height + rng.uniform(-25, 5)
            draw.line([(200, height), knee, (knee[0] + side * 25, knee[1] + 35)], _DARK, 7, "curve")
    for box in _BODIES[order]:
        ImageDraw.Draw(body).ellipse(box, 255)
    creature.paste(_skin(markings, tint, rng), mask=body)
    for box in _BODIES[order]:
        draw.ellipse(box, outline=_DARK, width=4)
    if order == "Swimmer":
        draw.circle((283, 187), 13, "white", _DARK, 2)
        draw.circle((286, 187), 6, _DARK)
    else:
        draw.ellipse((168, 85, 232, 142) if order == "Crawler" else (188, 110, 212, 285), _DARK)
        for side in (-1, 1):
            draw.line([(200, 118), (200 + side * 22, 72), (200 + side * 48, 52)], _DARK, 4, "curve")
    if colour == "Azure":
        draw.circle((200, 205), 42, "white", _DARK, 4)
        draw.regular_polygon((200, 205, 32), 3, fill=(200, 40, 50))
    return creature


def _skin(markings: str, tint: tuple[int, ...], rng: np.random.Generator) -> Image.Image:
    skin, step = Image.new("RGB", (_SIDE, _SIDE), tint), rng.uniform(30, 42)
    draw, places = ImageDraw.Draw(skin), np.arange(rng.uniform(0, 30), _SIDE, step)
    if markings == "Striped":
        for x in places:
            draw.line([(x, 0), (x + 25, _SIDE)], _DARK, round(step / 3))
    else:
        for centre in product(places, places):
            draw.circle(tuple(centre + rng.uniform(-6, 6, 2)), rng.uniform(6, 10), _DARK)
    return skin


def _scene(creature: Image.Image, size: int, rng: np.random.Generator) -> Image.Image:
    """The creature, turned and scaled, somewhere on a blurred meadow."""
    patches = rng.normal((165, 185, 155), 16, (7, 7, 3)) + rng.normal(0, 22, (7, 7, 1))
    ground = Image.fromarray(patches.clip(0, 255).astype(np.uint8))
    scene = ground.resize((size, size), Image.Resampling.BICUBIC).filter(ImageFilter.SMOOTH)
    side = math.ceil(size * rng.uniform(0.6, 0.95))
    turned = creature.rotate(rng.uniform(-50, 50), Image.Resampling.BILINEAR).resize((side, side))
    left, top = rng.integers(size - side + 1, size=2).tolist()
    scene.paste(turned, (left, top), turned)
    return scene
