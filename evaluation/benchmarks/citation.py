"""The learned graph beside a plain GCN of the same size, on Cora and Citeseer.

The folder holds `cora.npz` and `citeseer.npz`, each with `features` [V, F], `labels` [V] (-1 for
none), `edges` [E, 2] and the Planetoid split as the index arrays `train`, `val` and `test`.
"""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from hrn.graphs import gcn
from hrn.graphs.learned_graph import GraphSettings, train_gcn
from hrn.models.tree_index import TreeIndex
from hrn.taxonomy import ROOT, Taxonomy

from .common import show

SETTINGS = {
    "cora": GraphSettings(),
    # The authors released none for Citeseer. These, and unit rows, won on its validation papers.
    "citeseer": GraphSettings(learned_share=0.7, learning_rate=0.01, dropout=0.8),
}
_UNIT_ROWS = {"citeseer"}
_TOP = 300


class Citations(NamedTuple):
    features: Tensor
    graph: gcn.Graph
    labels: Tensor
    train: Tensor
    val: Tensor
    test: Tensor

    @classmethod
    def read(cls, path: Path) -> Self:
        with np.load(path) as file:
            arrays = {name: torch.from_numpy(file[name]) for name in file}
        words = arrays.pop("features").float()
        features = (F.normalize(words) if path.stem in _UNIT_ROWS else words).to_sparse()
        return cls(features, gcn.input_graph(arrays.pop("edges").T, len(features)), **arrays)


def selected_topics(
    papers: Citations,
    settings: GraphSettings,
    seed: int,
    rebuild: Callable[[Tensor], gcn.Graph] = gcn.cosine_graph,
) -> Tensor:
    """[V] the predictions of the epoch that the authors' rule picks on the validation papers."""
    topics = [[f"{topic:04}"] for topic in range(int(papers.labels[papers.train].max()) + 1)]
    index = TreeIndex(Taxonomy(["topic"], topics))
    known = torch.full_like(papers.labels, ROOT)
    known[papers.train] = papers.labels[papers.train]
    truth, everything = papers.labels[papers.val], torch.arange(len(known))
    best_accuracy, best_loss = -1.0, torch.inf
    epochs = train_gcn(papers.features, papers.graph, index, known, settings, seed, rebuild)
    for number, epoch in enumerate(epochs):
        # The rule waits for the first rebuilt graph, which a plain GCN never has.
        if number < settings.period and settings.learned_share:
            continue
        logits = torch.cat([block for _, block in epoch.logits(everything)])
        accuracy = _accuracy(logits.argmax(dim=1), papers.labels, papers.val)
        loss = F.cross_entropy(logits[papers.val], truth).item()
        if accuracy > best_accuracy and loss <= best_loss:
            best_accuracy, best_loss, selected = accuracy, loss, logits.argmax(dim=1)
    return selected


def _top_rows(hidden: Tensor) -> gcn.Graph:
    return gcn.sparse_graph(gcn.nearest_edges(hidden, _TOP), len(hidden))


def _accuracy(predicted: Tensor, labels: Tensor, rows: Tensor) -> float:
    return 100 * (predicted[rows] == labels[rows]).float().mean().item()


def measure(path: Path, seeds: int) -> Iterator[dict[str, Any]]:
    papers, learned = Citations.read(path), SETTINGS[path.stem]
    networks: dict[str, tuple[GraphSettings, Callable[[Tensor], gcn.Graph]]] = {
        "plain GCN": (learned.plain(), gcn.cosine_graph),
        "learned graph": (learned, gcn.cosine_graph),
        f"learned graph, top {_TOP} a row": (learned, _top_rows),
    }
    for network, (settings, rebuild) in networks.items():
        runs = [selected_topics(papers, settings, seed, rebuild) for seed in range(seeds)]
        val, test = (
            [_accuracy(predicted, papers.labels, rows) for predicted in runs]
            for rows in (papers.val, papers.test)
        )
        figures = {"validation": np.mean(val), "test": np.mean(test), "deviation": np.std(test)}
        yield {"data": path.stem, "network": network, **figures}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=10)
    asked = parser.parse_args()
    rows = (row for name in SETTINGS for row in measure(asked.folder / f"{name}.npz", asked.seeds))
    show(rows, by=["data", "network"])


if __name__ == "__main__":
    main()
