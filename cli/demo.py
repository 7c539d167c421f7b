"""`hrn demo`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from . import options
from .explain import print_explanation
from .label import open_page
from .output import err
from .output import out as console
from .train import print_metrics


def demo(
    out: Annotated[
        Path | None, Option(help="Its folder (default: a new one in runs/).", metavar="FOLDER")
    ] = None,
    label: Annotated[
        bool, Option("--label", help="Label the creatures yourself, in the browser.")
    ] = False,
    backbone: options.Backbone = None,
    device: options.Device = None,
) -> None:
    """Draw synthetic creatures, learn them with half the labels coarse, and explain one.

    Example: hrn demo
    """
    import hrn
    from hrn.config import SMALL_VIT
    from hrn.data.synthetic import creature_tree, draw_creatures
    from hrn.runs import Run

    folder = Run.create(out, "demo").folder
    err.print("Drawing twelve species of synthetic creatures. These are not real photos.")
    table = draw_creatures(folder)
    settings = {"backbone": backbone or SMALL_VIT, "image_size": 224, "device": device}
    if label:
        mine = folder / "my-labels.csv"
        return open_page(hrn.labeller(folder / "photos", creature_tree(), mine, **settings))
    classifier = hrn.train(table, relabel=0.5, recipe="frozen", out=folder / "run", **settings)
    console.out("Synthetic creatures, with half of the training labels only a family:\n")
    print_metrics(classifier.metrics or {})
    held_out = folder / "photos" / "0002.jpg"
    console.out(f"\nThe held-out picture {held_out}:\n")
    figure = folder / "explained.png"
    print_explanation(classifier.explain(held_out, out=figure))
    err.print(f"Saved the heat maps as {figure}.")
