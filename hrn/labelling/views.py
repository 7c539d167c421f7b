"""What to show a person: the next questions, proposals to confirm, suspects and novel photos."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np
from scipy.cluster import hierarchy

from hrn.labelling.journal import NOT_A_SUBJECT, PERSON, UNSURE, State
from hrn.labelling.predictions import LEAST_DOUBT, SPOT_CHECK_EVERY, Predictions, SpotChecks
from hrn.taxonomy import ROOT, positions_by_value

LEAST_CONFIDENCE = 0.25
"""A candidate that is less likely is not proposed."""
LEAST_NOVELTY = 0.5
GROUP_SIZE = 60
BANDWIDTH = 1.0
"""How far a label teaches, as a multiple of the usual distance between neighbours."""
LEAST_WORTH = 0.1
"""What a photo with a sure proposal counts for, where one with none counts 1 more."""
_TIERS = (0.9, 0.6, 0.0)
_CLUSTER_RADIUS = 1.0
"""As a multiple of the distance from a cluster's centre to its nearest neighbours."""


class Group(NamedTuple):
    kind: str
    """`proposed`, `labelled` or `suspect` as `node`; or, without one, `cluster`, `random`,
    `unknown` or `unreadable`."""
    node: int
    rows: np.ndarray


@dataclass(frozen=True, eq=False)
class Views:
    """The newest answers, seen with the last fit's predictions, which may lag behind them.

    Nodes are those of `state.tree`. Each view takes the photos that are `shown` [P] already, and
    yields groups of the others for as long as the caller wants more.
    """

    state: State
    predictions: Predictions
    checks: SpotChecks
    unreadable: np.ndarray
    """[P] bool."""

    @cached_property
    def is_open(self) -> np.ndarray:
        return self.state.is_open & ~self.unreadable

    @cached_property
    def ranked(self) -> tuple[np.ndarray, np.ndarray]:
        """[P, K] twice: the candidates that still stand, then `ROOT`, and their probabilities."""
        state, tree, fitted = self.state, self.state.tree, self.predictions.state.tree
        nodes = self.predictions.candidates.copy()
        probabilities = self.predictions.probabilities.copy()
        if fitted.paths != tree.paths:
            moved = (tree.index(path) for path in fitted.paths)
            nodes = np.array([*(ROOT if node is None else node for node in moved), ROOT])[nodes]
        nodes[self._is_stale & (state.labels != ROOT)] = ROOT
        for row, answer in enumerate(state.answers):
            if answer.rejected:
                rejected = {tree.index(path) for path in answer.rejected}
                out = np.array([node in rejected for node in nodes[row]])
                probabilities[row] /= max(1e-3, 1 - probabilities[row, out].sum())
                nodes[row, out] = ROOT
        order = np.argsort(nodes == ROOT, axis=1, kind="stable")
        probabilities[nodes == ROOT] = 0
        probabilities = np.take_along_axis(probabilities, order, 1).clip(0, 1)
        return np.take_along_axis(nodes, order, 1), probabilities

    @cached_property
    def _is_stale(self) -> np.ndarray:
        """[P] bool: answered since the fit."""
        return self.state.changed > self.predictions.state.version

    @cached_property
    def confidence(self) -> np.ndarray:
        """[P] the probability of each open photo's best candidate."""
        return self.ranked[1][:, 0] * self.is_open * (self.predictions.doubt <= LEAST_DOUBT)

    @cached_property
    def proposed(self) -> np.ndarray:
        """[P] the node proposed for each open photo, or `ROOT`."""
        return np.where(self.confidence >= LEAST_CONFIDENCE, self.ranked[0][:, 0], ROOT)

    @cached_property
    def suspects(self) -> np.ndarray:
        """The photos whose label can be judged, the most doubtful first."""
        doubt = self.predictions.doubt
        judged = np.isfinite(doubt) & (~self.state.is_open | (doubt > LEAST_DOUBT))
        rows = np.flatnonzero(judged & (self.ranked[0][:, 0] != ROOT))
        return rows[np.argsort(-doubt[rows], kind="stable")]

    @cached_property
    def members(self) -> dict[str, np.ndarray]:
        """[P] bool for each view that is a set of photos."""
        state, predictions = self.state, self.predictions
        rows = np.arange(len(state.answers))
        return {
            "confirm": self.is_open,
            "suspects": np.isin(rows, self.suspects) & (predictions.doubt > LEAST_DOUBT),
            "unknown": self.is_open & (predictions.novelty > LEAST_NOVELTY),
            "sample": np.isin(rows, self.waiting_checks),
            "unsure": state.sources == UNSURE,
            "empty": state.labels == state.tree.index(NOT_A_SUBJECT),
            "unreadable": self.unreadable,
        }

    def questions(self, count: int, shown: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Up to `count` photos in all: those that teach the most, and the spot checks now due."""
        waiting = self.waiting_checks[~shown[self.waiting_checks]]
        asked = (self.state.sources != "").sum() + shown.sum() + count
        due = asked // SPOT_CHECK_EVERY - (len(self.checks.rows) - len(waiting))
        checks = waiting[: np.clip(due, 0, count // 4 + 1)]
        free = self.is_open & ~shown & ~self.checks.with_observations(self.waiting_checks)
        rows = list(islice(self._most_informative(free, shown), count - len(checks)))
        if len(rows) + len(checks) < count:
            checks = waiting[: count - len(rows)]
        return np.array(rows, dtype=np.int64), checks

    @cached_property
    def waiting_checks(self) -> np.ndarray:
        rows = self.checks.rows
        return rows[(self.state.sources[rows] == "") & ~self.unreadable[rows]]

    def _most_informative(self, free: np.ndarray, shown: np.ndarray) -> Iterator[int]:
        """The `free` photos, each time the one that best covers what is uncertain and uncovered.

        With no labels that is the middle of the densest cluster, then of clusters without a label,
        and in the end wherever margins are small. A coarse label's photos count by how uncertain
        their leaf is.
        """
        state, embedding, free = self.state, self.predictions.embedding, free.copy()
        pool = embedding.points[embedding.pool]
        bandwidth = BANDWIDTH * max(
            0.1, 1 - embedding.density[embedding.pool].sum() / max(1, len(pool))
        )

        def kernel(cosines: np.ndarray) -> np.ndarray:
            return np.exp((cosines - 1) / bandwidth)

        newer = np.flatnonzero(shown | self._is_stale)[-1000:]
        nearest = (pool @ embedding.points[newer].T).max(axis=1, initial=-1)
        covered = kernel(np.maximum(self.predictions.coverage, nearest))
        # Someone who has just stopped at a family is in no hurry to be asked for its species.
        patience = np.where(state.sources == PERSON, 0.2, 1)
        worth = ((LEAST_WORTH + 1 - self.confidence) * self.is_open * patience)[embedding.pool]
        near, near_worth = kernel(embedding.similarities), worth[embedding.neighbours]
        while free[embedding.pool].any():
            gains = ((near - covered[embedding.neighbours]).clip(0) * near_worth).sum(axis=1)
            best = np.where(free[embedding.pool], gains * patience[embedding.pool], -1).argmax()
            covered = np.maximum(covered, kernel(pool @ pool[best]))
            free[embedding.pool[best]] = False
            yield int(embedding.pool[best])
        rest = self.checks.shuffled[free[self.checks.shuffled]]
        yield from rest[np.argsort(self.confidence[rest], kind="stable")].tolist()

    def next(self, count: int, shown: np.ndarray) -> Iterator[Group]:
        rows, checks = self.questions(count, shown)
        proposed = self.proposed[rows]
        yield from _pieces("unknown", ROOT, self._by_similarity(rows[proposed == ROOT]))
        yield from _pieces("random", ROOT, checks)
        for node in dict.fromkeys(proposed[proposed != ROOT].tolist()):
            yield Group("proposed", node, self._by_similarity(rows[proposed == node]))

    def sample(self, shown: np.ndarray) -> Iterator[Group]:
        yield from _pieces("random", ROOT, self.waiting_checks[~shown[self.waiting_checks]])

    def confirm(self, shown: np.ndarray) -> Iterator[Group]:
        """The surest proposals first, since confirming them improves the others."""
        left = self.is_open & ~shown
        for least in _TIERS:
            tier = left & (self.confidence >= least) & (self.proposed != ROOT)
            left &= ~tier
            groups = positions_by_value(self.proposed, tier).items()
            for node, rows in sorted(groups, key=lambda group: -len(group[1])):
                yield from self._alike("proposed", node, self._surest_first(rows))
        yield from self._clusters(left, shown)

    def unknown(self, shown: np.ndarray) -> Iterator[Group]:
        yield from self._clusters(self.members["unknown"] & ~shown, shown)

    def doubted(self, shown: np.ndarray) -> Iterator[Group]:
        rows = self.suspects[(self.members["suspects"] & ~shown)[self.suspects]]
        for part in np.split(rows, range(GROUP_SIZE, len(rows), GROUP_SIZE)):
            labels = self.state.labels[part]
            for node in dict.fromkeys(labels.tolist()):
                yield Group("suspect", node, part[labels == node])

    def node(self, outer: int, shown: np.ndarray) -> Iterator[Group]:
        """What is proposed at or under a node, then what is labelled so."""
        tree, labels = self.state.tree, self.state.labels
        proposed = tree.contains(np.array(outer), self.proposed) & ~shown
        for node, rows in positions_by_value(self.proposed, proposed).items():
            yield from self._alike("proposed", node, self._surest_first(rows))
        yield from self.labelled(tree.contains(np.array(outer), labels) & ~proposed & ~shown)

    def labelled(self, among: np.ndarray) -> Iterator[Group]:
        for node, rows in positions_by_value(self.state.labels, among).items():
            yield from self._alike("unknown" if node == ROOT else "labelled", node, rows)

    def view(self, name: str, shown: np.ndarray, count: int) -> Iterator[Group]:
        """A view by its name. `count` is the number of questions for `next`."""
        if name == "next":
            return self.next(count, shown)
        if name == "unreadable":
            return _pieces(name, ROOT, np.flatnonzero(self.unreadable & ~shown))
        if name in ("unsure", "empty"):
            return self.labelled(self.members[name] & ~shown)
        views = {"confirm": self.confirm, "sample": self.sample, "unknown": self.unknown}
        return (views | {"suspects": self.doubted})[name](shown)

    def neighbours(self, row: int, count: int) -> np.ndarray:
        """The labelled photos that look most like the one at `row`."""
        embedding = self.predictions.embedding
        labelled = np.flatnonzero(
            (self.state.labels != ROOT) & embedding.ready & embedding.ready[row]
        )
        labelled = labelled[labelled != row]
        return labelled[np.argsort(-(embedding.points @ embedding.points[row])[labelled])[:count]]

    def node_counts(self, nodes: np.ndarray) -> np.ndarray:
        """[N] how many of `nodes` are at or under each node."""
        above = self.state.tree.ancestors[nodes]
        return np.bincount(above[above != ROOT], minlength=len(self.state.tree))

    def _clusters(self, among: np.ndarray, shown: np.ndarray) -> Iterator[Group]:
        """Typical photos with those that look like them, so that one name labels many."""
        embedding, rows = self.predictions.embedding, np.flatnonzero(among)
        left, points = among.copy(), embedding.points[rows]
        alone: list[int] = []
        for seed in self._most_informative(among & embedding.ready, shown):
            if not left[seed]:
                continue
            distances = np.where(left[rows], 1 - points @ embedding.points[seed], np.inf)
            near = np.flatnonzero(distances <= _CLUSTER_RADIUS * (1 - embedding.density[seed]))
            nearest = near[distances[near].argsort()[:GROUP_SIZE]]
            cluster = np.union1d(seed, rows[nearest])
            left[cluster] = False
            if len(cluster) > 1:
                yield Group("cluster", ROOT, self._by_similarity(cluster))
            elif len(alone := [*alone, seed]) == GROUP_SIZE:
                yield from self._alike("unknown", ROOT, np.array(alone))
                alone = []
        rest = self.checks.shuffled[left[self.checks.shuffled]]
        yield from self._alike("unknown", ROOT, np.append(np.array(alone, np.int64), rest))

    def _surest_first(self, rows: np.ndarray) -> np.ndarray:
        return rows[np.argsort(-self.confidence[rows], kind="stable")]

    def _alike(self, kind: str, node: int, rows: np.ndarray) -> Iterator[Group]:
        for group in _pieces(kind, node, rows):
            yield group._replace(rows=self._by_similarity(group.rows))

    def _by_similarity(self, rows: np.ndarray) -> np.ndarray:
        """`rows` with similar photos side by side, starting from the end nearer to the first."""
        if len(rows) < 3:
            return rows
        merges = hierarchy.linkage(
            self.predictions.embedding.points[rows], "average", optimal_ordering=True
        )
        order = hierarchy.leaves_list(merges)
        half = len(order) // 2
        return rows[order if order[:half].sum() <= order[-half:].sum() else order[::-1]]


def _pieces(kind: str, node: int, rows: np.ndarray) -> Iterator[Group]:
    for start in range(0, len(rows), GROUP_SIZE):
        yield Group(kind, node, rows[start : start + GROUP_SIZE])


def page(groups: Iterable[Group], size: int) -> Sequence[Group]:
    """The first of `groups`, until they hold `size` photos."""
    taken = []
    for group in groups:
        taken.append(group)
        if (size := size - len(group.rows)) <= 0:
            break
    return taken
