"""What the labeller's model thinks of each photo, and the random sample that it is judged on.

There is no torch here, so the page can open before that has been imported.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from hrn.labelling.journal import State
from hrn.taxonomy import ROOT

CANDIDATES = 5
LEAST_DOUBT = 3.0
"""From this `doubt` on, a label is a suspect."""
SPOT_CHECK_EVERY = 10
LEAST_SPOT_CHECKS = 10
"""With fewer, an interval would say nothing."""
_MOST_SPOT_CHECKS = 300


@dataclass(frozen=True, eq=False)
class SpotChecks:
    """A random sample of the photos, asked in a fixed order and never learned from.

    Only answers up to the first gap count. Later ones may have been picked for being easy.
    """

    shuffled: np.ndarray
    """[P] all photos, in an order that depends only on their ids."""
    rows: np.ndarray
    """[S] the sample, with at most one photo of an observation."""
    observations: np.ndarray
    """[P] an integer shared by the photos of one observation."""

    @classmethod
    def draw(cls, ids: np.ndarray, observations: np.ndarray) -> Self:
        hashes = pd.util.hash_array(ids.astype(object))
        shuffled = np.argsort(hashes, kind="stable")
        # A photo's own hash decides, so adding photos to the folder moves none out of the sample.
        firsts = shuffled[~pd.Series(observations[shuffled]).duplicated().to_numpy()]
        rows = firsts[hashes[firsts] % SPOT_CHECK_EVERY == 0][:_MOST_SPOT_CHECKS]
        return cls(shuffled, rows if len(rows) >= LEAST_SPOT_CHECKS else rows[:0], observations)

    def answered(self, state: State, unreadable: np.ndarray) -> np.ndarray:
        """The sample's photos before the first that still waits for an answer."""
        waiting = (state.sources[self.rows] == "") & ~unreadable[self.rows]
        return self.rows[: np.append(waiting, True).argmax()]

    def with_observations(self, rows: np.ndarray) -> np.ndarray:
        """[P] bool: `rows` and the other photos of their observations."""
        return np.isin(self.observations, self.observations[rows])


class Accuracy(NamedTuple):
    """How often the proposed leaf was right on the spot checks."""

    labels: int
    """How many labels had been learned from."""
    checks: int
    value: float
    low: float
    high: float
    """The ends of the 95% Wilson interval."""


class Evaluation(NamedTuple):
    curve: list[Accuracy]
    """By growing numbers of labels, the last with all. Empty with too few spot checks."""
    plateau: bool
    """Whether more labels have stopped helping."""


class Embedding(NamedTuple):
    """The photos as unit vectors, with a graph of nearest neighbours. No label shapes it."""

    centre: np.ndarray
    """[F]"""
    axes: np.ndarray
    """[F, D] the projection from centred features."""
    to_texts: np.ndarray | None
    """[D + 1, J] from a point, with a 1 appended, to the text tower's space, if there is one."""
    points: np.ndarray
    """[P, D] float32, and 0 for a photo without features."""
    ready: np.ndarray
    """[P] bool: the photos with features."""
    density: np.ndarray
    """[P] the mean cosine to the nearest neighbours."""
    pool: np.ndarray
    """[Q] a random part of the photos, which stands in for all."""
    neighbours: np.ndarray
    """[Q, K] positions in `pool`: each photo itself, then its nearest."""
    similarities: np.ndarray
    """[Q, K] their cosines."""

    @classmethod
    def blank(cls, count: int) -> Self:
        """Before any photo has been encoded."""
        nobody, zeros = np.zeros((0, 1), np.int64), np.zeros((count, 1), np.float32)
        ready = np.zeros(count, bool)
        graph = nobody[:, 0], nobody, zeros[:0]
        return cls(zeros[0], zeros[:1], None, zeros, ready, zeros[:, 0], *graph)


class Predictions(NamedTuple):
    """The outcome of one fit. Nodes are those of `state.tree`."""

    state: State
    embedding: Embedding
    candidates: np.ndarray
    """[P, CANDIDATES] the likeliest nodes, then `ROOT`: under an open photo's label, and outside
    a finished or doubtful one's."""
    probabilities: np.ndarray
    """[P, CANDIDATES]. The rest is for the label, or for something new."""
    doubt: np.ndarray
    """[P] by how much the best logit outside a label leads, and -inf where that cannot be told."""
    novelty: np.ndarray
    """[P] the probability that a photo's class has no label yet."""
    coverage: np.ndarray
    """[Q] the cosine from each photo of the pool to the nearest that has been answered."""
    texts: np.ndarray | None = None
    """[leaves, J] the embeddings of the leaves' names, if they were read."""
    model: Any = None
    """The `PrototypeClassifier`, once there is a class."""
    bias: float = 0
    """What the spot checks have added to its log-odds."""

    @classmethod
    def blank(cls, state: State, embedding: Embedding) -> Self:
        count = len(state.answers)
        return cls(
            state=state,
            embedding=embedding,
            candidates=np.full((count, CANDIDATES), ROOT),
            probabilities=np.zeros((count, CANDIDATES), np.float32),
            doubt=np.full(count, -np.inf, np.float32),
            novelty=np.zeros(count, np.float32),
            coverage=np.full(len(embedding.pool), -1, np.float32),
        )
