"""From photos to answers, for a model in any runtime. Nothing here needs torch."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from itertools import batched, chain, islice, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict, Unpack

import numpy as np
import pandas as pd

from hrn import distributed, progress
from hrn.data.samples import Photos, Sample, list_samples
from hrn.encoders.encoder import Encoded, Encoder
from hrn.errors import HrnError, unknown
from hrn.files import user_path
from hrn.images.digests import digest, stamp
from hrn.images.photo import Photo
from hrn.inference.answers import Ranking, with_samples
from hrn.inference.decisions import (
    DEFAULT_ACCURACY,
    ShiftWatch,
    State,
    Thresholds,
    shortfall,
    thresholds_for,
)
from hrn.progress import log
from hrn.taxonomy import Taxonomy

if TYPE_CHECKING:
    from hrn.inference.checklist import Names
    from hrn.inference.outputs import Checkpoint

ROWS_AT_ONCE = 256
_SCORES_AT_ONCE = 2**22

type Block = Sequence[Sequence[Sample]]
"""The samples of each of some rows."""
type Results = Sequence[Encoded | HrnError]


class Scored(NamedTuple):
    """What a model makes of B photos. An unreadable one has rows of NaN."""

    probabilities: np.ndarray
    """[B, N]"""
    whitened: np.ndarray
    """[B, D] the features as the method sees them."""
    errors: list[str]


class Options(TypedDict, total=False):
    """What a row is, and what it may say. See `Predictor.predict`."""

    per: str
    only: "Names | None"
    boxes: str | Path | None


class Predictor(ABC):
    """What every model can do. Under torchrun, each process must make the same calls."""

    tree: Taxonomy
    encoder: Encoder
    held_out: State
    """How the model fared on held-out photos, from which the thresholds follow."""

    @abstractmethod
    def classify(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Probabilities [B, N] and whitened features [B, D], from the encoder's [B, F]."""

    @abstractmethod
    def fingerprint(self) -> bytes:
        """Changes whenever the probabilities would."""

    @abstractmethod
    def explain(self, photo: Any, node: str | None = None, out: str | Path | None = None) -> Any:
        """Show where the model looked, or say why it cannot."""

    def running(self) -> AbstractContextManager[None]:
        """Surrounds all work, to turn the runtime's failures into advice."""
        return nullcontext()

    @cached_property
    def rules(self) -> dict[float, tuple[Thresholds, str]]:
        """By accuracy, the thresholds and their warning. Finding them takes a search."""
        return {}

    def thresholds(self, accuracy: float) -> Thresholds:
        """Those for `accuracy`, with a warning if the held-out labels cannot support it."""
        if accuracy not in self.rules:
            state = self.held_out
            self.rules[accuracy] = thresholds_for(state, accuracy), shortfall(state, accuracy)
        thresholds, warning = self.rules[accuracy]
        if warning:
            log.warning(warning)
        return thresholds

    def predict(
        self,
        photos: Photos,
        accuracy: float = DEFAULT_ACCURACY,
        out: str | Path | None = None,
        *,
        per: str = "photo",
        only: "Names | None" = None,
        boxes: str | Path | None = None,
        format: str = "csv",
    ) -> pd.DataFrame:
        """Answer at the deepest level at which `accuracy` of the answers should be right.

        An unreadable photo gets a row with its `error`. `out` also writes the answers, in
        `format`. A DataFrame that gets an answer per row keeps its index.
        """
        tables: list[pd.DataFrame] = []
        options = Options(per=per, only=only, boxes=boxes)
        self.write(photos, accuracy, out, format=format, each=tables.append, **options)
        table = pd.concat(tables, ignore_index=True)
        by_row = isinstance(photos, pd.DataFrame) and per == "photo" and len(photos) == len(table)
        return table.set_axis(photos.index) if by_row else table  # type: ignore[union-attr]

    def write(
        self,
        photos: Photos,
        accuracy: float = DEFAULT_ACCURACY,
        out: str | Path | None = None,
        *,
        format: str = "csv",
        each: Callable[[pd.DataFrame], object] = id,
        **options: Unpack[Options],
    ) -> None:
        """As `predict`, in bounded memory: `each` is shown the table in pieces, and none is kept.

        After a crash, the same call goes on where it stopped.
        """
        if format != "csv" and (per := options.get("per", "photo")) != "photo":
            raise HrnError(f"--format {format} has an answer per photo. Leave out --per {per}.")
        if format != "csv" and out is None:
            raise HrnError(f"--format {format} is for a file. Name it with --out.")
        save: Callable[[Iterable[pd.DataFrame]], object] = lambda tables: deque(tables, 0)  # noqa: E731
        checkpoint = None
        if out is not None and distributed.rank() == 0:
            from hrn.inference.outputs import Checkpoint, writer

            save = writer(user_path(out), format, self.tree, photos, options.get("boxes"))
            checkpoint = Checkpoint(user_path(out))
        save(shown(self._tables(photos, accuracy, checkpoint, **options), each))
        if checkpoint:
            checkpoint.remove()

    def stream(
        self, photos: Photos, accuracy: float = DEFAULT_ACCURACY, **options: Unpack[Options]
    ) -> Iterator[pd.DataFrame]:
        """`predict`'s table in pieces, for more photos than fit in memory."""
        return self._tables(photos, accuracy, None, **options)

    def probabilities(self, photos: Photos, *, boxes: str | Path | None = None) -> pd.DataFrame:
        """Every node's probability: a row per photo, a column per node, named by its path."""
        columns = [self.tree.full_name(node) for node in range(len(self.tree))]
        blocks = self._blocks([sample] for sample in list_samples(photos, boxes))
        with self.running():
            parts = sharded(self.encoder, blocks, lambda _, found: self.score(found).probabilities)
            tables = (pd.DataFrame(np.vstack(p), _names(block), columns) for block, p in parts)
            return pd.concat(shown(tables, id))

    def score(self, results: Results) -> Scored:
        """Classify what the encoder made of some photos."""
        errors = [str(result) if isinstance(result, HrnError) else "" for result in results]
        blank = np.zeros(self.encoder.width, np.float32)
        features = np.stack([getattr(result, "features", blank) for result in results])
        probabilities, whitened = self.classify(features)
        probabilities[np.array(errors) != ""] = np.nan
        return Scored(probabilities, whitened, errors)

    def _blocks(self, rows: Iterable[Sequence[Sample]]) -> Iterator[Block]:
        size = min(ROWS_AT_ONCE, _SCORES_AT_ONCE // len(self.tree))
        return batched(rows, size * distributed.world_size())

    def _tables(
        self,
        photos: Photos,
        accuracy: float,
        checkpoint: "Checkpoint | None",
        per: str = "photo",
        only: "Names | None" = None,
        boxes: str | Path | None = None,
    ) -> Iterator[pd.DataFrame]:
        if per not in ("photo", "observation"):
            raise unknown("--per", per, ["photo", "observation"])
        thresholds, allowed, pool = self.thresholds(accuracy), None, None
        if only is not None:
            from hrn.inference.checklist import allowed_nodes

            allowed = allowed_nodes(self.tree, only)
        samples = list_samples(photos, boxes)
        rows: Iterable[Sequence[Sample]] = ([sample] for sample in samples)
        if per == "observation":
            from hrn.inference.observations import Pooling, observations, with_observations

            rows, pool = observations(samples), Pooling(self.tree)
        for block, ranking in self._rankings(self._blocks(rows), allowed, pool, checkpoint):
            table = ranking.table(self.tree, _names(block), thresholds)
            if pool:
                yield with_observations(table, block)
            else:
                yield with_samples(table, [row[0] for row in block], boxes is not None)

    def _rankings(
        self,
        blocks: Iterator[Block],
        allowed: np.ndarray | None,
        pool: Callable[[np.ndarray, np.ndarray], np.ndarray] | None,
        checkpoint: "Checkpoint | None",
    ) -> Iterator[tuple[Block, Ranking]]:
        """Each block's ranking: from the checkpoint as far as that goes, and then computed."""
        job = checkpoint and self.fingerprint() + (b"" if allowed is None else allowed.tobytes())
        keys: deque[bytes] = deque()

        def keyed(block: Block) -> Block:
            """A block's key is taken before its photos are read, as they may change meanwhile."""
            keys.append(digest(job + _stamps(block)) if job else b"")
            return block

        blocks, done = map(keyed, blocks), 0
        for block in blocks:
            stored = checkpoint.get(keys[0]) if checkpoint else None
            if (ranking := distributed.from_first(stored)) is None:
                blocks = chain([block], blocks)
                break
            done += len(block)
            keys.popleft()
            yield block, ranking
        if done:
            log.info(f"Going on after the {done:,} rows that were already answered.")
        watch = ShiftWatch(self.tree)

        def rank(rows: Block, results: Results) -> Ranking:
            probabilities, whitened, errors = self.score(results)
            watch.see(probabilities)
            if pool:
                spans = [slice(*ends) for ends in pairwise(np.cumsum([0, *map(len, rows)]))]
                probabilities = np.stack([pool(probabilities[at], whitened[at]) for at in spans])
                errors = [" ".join(dict.fromkeys(filter(None, errors[at]))) for at in spans]
            return Ranking.of(self.tree, probabilities, errors, allowed)

        with self.running():
            for block, parts in sharded(self.encoder, blocks, rank):
                ranking = Ranking(*map(np.concatenate, zip(*parts, strict=True)))
                key = keys.popleft()
                if checkpoint:
                    checkpoint.put(key, ranking)
                yield block, ranking
        if warning := watch.warning():
            log.warning(warning)


def sharded[R](
    encoder: Encoder, blocks: Iterable[Block], finish: Callable[[Block, Results], R]
) -> Iterator[tuple[Block, list[R]]]:
    """Each block, with what `finish` makes of each process's share of its rows and their features.

    The encoder runs ahead across blocks, and is never left waiting for one.
    """
    pending: deque[tuple[Block, Block]] = deque()

    def own_photos() -> Iterator[Photo]:
        for block in blocks:
            pending.append((block, own := block[distributed.share(len(block))]))
            yield from (sample.photo for row in own for sample in row)

    def gathered(block: Block, result: R | None) -> tuple[Block, list[R]]:
        names, parts = zip(*distributed.from_each((_names(block), result)), strict=True)
        if any(other != names[0] for other in names):
            raise HrnError("Under torchrun, give every process the same photos: hrn shares them.")
        return block, [part for part in parts if part is not None]

    results = progress.track(encoder.stream(own_photos()), "Reading photos", None)
    for first in results:
        block, own = pending.popleft()
        yield gathered(block, finish(own, [first, *islice(results, sum(map(len, own)) - 1)]))
    for block, _ in pending:  # A last block may have fewer rows than there are processes.
        yield gathered(block, None)


def shown(
    tables: Iterable[pd.DataFrame], each: Callable[[pd.DataFrame], object]
) -> Iterator[pd.DataFrame]:
    """`tables`, each after `each` has seen it. There must be one."""
    table = None
    for table in tables:
        each(table)
        yield table
    if table is None:
        raise HrnError("No photo was given.")


def _names(block: Block) -> list[str]:
    return [row[0].photo.name for row in block]


def _stamps(block: Block) -> bytes:
    """What changes with a block's photos. A file that has been at rest is not read for it."""

    def of(photo: Photo) -> bytes | None:
        try:
            on_disk = isinstance(photo.source, str | Path) and stamp(photo.source)
            return on_disk or photo.fingerprint()
        except (OSError, ValueError, HrnError):
            return None

    return ascii(
        [[(s.photo.name, s.photo.box, of(s.photo)) for s in row] for row in block]
    ).encode()
