"""`hrn.labeller`: ask for the labels that teach the most, and keep the answers."""

from collections.abc import Generator, Mapping, Sequence
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from PIL import Image

from hrn import progress
from hrn.data.read import Data, Levels, TreeSource
from hrn.errors import HrnError
from hrn.labelling.job import Job, open_job
from hrn.labelling.journal import (
    CHECKED,
    NOT_A_SUBJECT,
    PERSON,
    UNSURE,
    Answer,
    Change,
    ConflictError,
    State,
)
from hrn.labelling.predictions import Accuracy, Embedding, Evaluation, Predictions, SpotChecks
from hrn.labelling.views import Views
from hrn.limits import enforce
from hrn.taxonomy import ROOT, SEPARATOR, NodePath, name_key

if TYPE_CHECKING:
    from hrn.encoders.encoder import Encoder
    from hrn.encoders.names import TextTower
    from hrn.inference.classifier import Classifier

_LONGEST_NAME = 200
_EMBEDDING_GROWTH = 1.5


class Verdict(NamedTuple):
    """What a person says about the photo at `row`."""

    row: int
    kind: Literal["label", "reject", "unsure", "clear"]
    node: NodePath = ()
    """The label, or the proposal that is rejected."""
    seen: int | None = None
    """The version that the person was looking at. A later answer is then not overwritten."""


def labeller(
    data: Data,
    taxonomy: TreeSource | None = None,
    out: str | Path | None = None,
    *,
    levels: Levels | None = None,
    boxes: str | Path | None = None,
    folder_labels: bool | None = None,
    backbone: str | None = None,
    image_size: int | None = None,
    device: str | None = None,
) -> "Labeller":
    """Start labelling a folder, a table or a DataFrame, or go on where `out` left off.

    `out` is the table of labels, by default `labels.csv`, or a numbered name if that is another
    file's. Subfolders are labels, unless they look like dates or cameras; `folder_labels` decides.
    """
    job = open_job(data, taxonomy, out, levels, boxes, folder_labels)
    settings = {"backbone": backbone, "image_size": image_size, "device": device}
    return Labeller(job, {name: value for name, value in settings.items() if value is not None})


class Labeller:
    """A labelling job. The methods that return tables wait until the model has caught up."""

    def __init__(self, job: Job, settings: dict[str, Any]) -> None:
        """`settings` choose the backbone and the device, as in `hrn.train`."""
        self.job, self.settings, self.journal, self.out = job, settings, job.journal, job.out
        self.checks = SpotChecks.draw(job.samples.ids, job.samples.observations)
        self.errors: dict[int, str] = {}
        """Why each unreadable photo is so, by its row."""
        self.encoder: Encoder | None = None
        self.tower: TextTower | None = None
        self._texts: dict[NodePath, np.ndarray] = {}
        self._fitted_texts = self._texts
        count = len(job.samples.ids)
        self._features = np.empty((count, 0), np.float16)
        self._ready, self._unreadable = np.zeros(count, bool), np.zeros(count, bool)
        self._embedding = Embedding.blank(count)
        self._predictions = self._evaluated = Predictions.blank(self.journal.state, self._embedding)
        self.evaluation = Evaluation([], False)
        self._views: Views | None = None
        self._fitting = Lock()
        self._undo: list[int] = []
        self._redo: list[int] = []

    def __repr__(self) -> str:
        done = int((~self.journal.state.is_open).sum())
        return f"Labeller({done:,} of {len(self._ready):,} photos done, in {self.out})"

    def ask(self, count: int = 20) -> pd.DataFrame:
        """The photos to label next: `image`, `proposed` and `confidence`. Empty when all are done.

        About one in ten is a spot check, which comes without a proposal.
        """
        if count < 0:
            raise HrnError(f"Ask for a positive number of photos, not {count}.")
        views = self.update()
        rows, checks = views.questions(count, np.zeros(len(self._ready), bool))
        proposed = np.append(views.proposed[rows], np.full(len(checks), ROOT))
        rows = np.append(rows, checks)
        confidence = np.where(proposed == ROOT, np.nan, views.confidence[rows])
        return self._frame(rows, proposed=self._names(views, proposed), confidence=confidence)

    def tell(self, answers: Mapping[Any, str | Sequence[str] | None], *, new: bool = False) -> None:
        """Label photos with nodes at any rank. All are on disk when this returns, or none is.

        An answer is a name, a path such as `Corvidae > Blue Jay`, `not sure`, `not a subject`, or
        None to clear it. With a taxonomy, a name that it lacks is an error unless `new` is set.
        """
        state, create = self.journal.refresh(), new or not self.job.has_taxonomy
        verdicts = []
        for photo, answer in answers.items():
            row = self.job.samples.find(photo)
            if isinstance(answer, list | tuple):
                verdicts.append(Verdict(row, "label", tuple(answer)))
            elif pd.isna(answer) or not name_key(str(answer)):
                verdicts.append(Verdict(row, "clear"))
            elif name_key(str(answer)) == UNSURE:
                verdicts.append(Verdict(row, "unsure"))
            else:
                verdicts.append(Verdict(row, "label", _find(state, str(answer), create)))
        self._done(self.answer(verdicts, create))

    def undo(self) -> None:
        """Take back this labeller's last `tell`."""
        self._take_back(self._undo, self._redo, "undo")

    def redo(self) -> None:
        self._take_back(self._redo, self._undo, "redo")

    def suspects(self, count: int | None = None) -> pd.DataFrame:
        """Labels that are probably wrong, the most doubtful first; or the `count` most doubtful."""
        views = self.update()
        rows = views.suspects
        rows = rows[views.members["suspects"][rows]] if count is None else rows[:count]
        return self._frame(
            rows,
            label=self._names(views, views.state.labels[rows]),
            looks_like=self._names(views, views.ranked[0][rows, 0]),
            confidence=views.ranked[1][rows, 0],
        )

    def accuracy(self) -> Accuracy | None:
        """How often the proposed leaf is right, with its interval; None with few spot checks."""
        self.update()
        curve = self.evaluate().curve
        return curve[-1] if curve else None

    def has_plateaued(self) -> bool:
        """Whether more labels have stopped helping."""
        self.update()
        return self.evaluate().plateau

    def train(self, out: str | Path | None = None, **settings: Any) -> "Classifier":
        """`hrn.train` on the answers so far. The spot checks are its test split."""
        from hrn.training.run import train

        self.save()
        views, own = self.views(), self.settings | {"skip_unreadable": True}
        named = views.state.labels[~views.members["empty"]]
        if len(np.unique(named[named != ROOT])) < 2:
            raise HrnError("Label photos of at least two kinds first.")
        if not self.job.has_split(views):
            own["test_fraction"] = 0
        # With only coarse labels so far, the table's own tree makes those the classes.
        if len(np.unique(named[views.state.tree.at_leaf(named)])) > 1:
            own["taxonomy"] = self.job.tree(views.state)
        return train(self.out, out=out, **own | settings)

    def save(self) -> None:
        """Write the table, with the newest answers and the last fit's proposals."""
        self.job.write(self.views)

    def answer(self, verdicts: Sequence[Verdict], create: bool = False) -> int | None:
        """Commit `verdicts` as one change, and return its number. `create` allows new nodes."""

        def change(state: State) -> Change:
            late = [v for v in verdicts if v.seen is not None and state.changed[v.row] > v.seen]
            if late:
                name = self.job.samples.images[late[0].row]
                raise ConflictError(f"{name} has been answered in another tab meanwhile.")
            labels = dict.fromkeys(v.node for v in verdicts if v.kind == "label")
            spelled = {label: _spelled(state, label, create) for label in labels}
            answers = {}
            for row, kind, node, _ in verdicts:
                before = state.answers[row]
                after = _answered(before, kind, spelled.get(node, node))
                if after != before:
                    answers[self.job.samples.ids[row]] = before, after
            return Change(answers, _missing(state, list(spelled.values())))

        return self.journal.commit(change)

    def edit_tree(self, node: NodePath | None, to: NodePath | None) -> int | None:
        """Give `node` the path `to`, with its photos and all below it; return the change's number.

        That renames or moves it, or merges it with the node at `to`. Without `node`, `to` is added.
        Without `to`, the node is removed and its photos keep its parent as their label.
        """

        def change(state: State) -> Change:
            if node is None:
                return Change({}, _missing(state, [_spelled(state, to or (), True)]))
            old = _spelled(state, node, False)
            new = None if to is None else _spelled(state, to, True)
            if old == NOT_A_SUBJECT:
                raise HrnError("'not a subject' cannot be edited.")
            if to and new == old:
                new = (*old[:-1], _tidy(to[-1]))  # another spelling of the same name
            elif new and new[: len(old)] == old:
                raise HrnError(f"'{old[-1]}' cannot be moved into itself.")

            def moved(path: NodePath) -> NodePath:
                if path[: len(old)] != old:
                    return path
                if new == NOT_A_SUBJECT:
                    return new
                return old[:-1] if new is None else (*new, *path[len(old) :])

            answers = {}
            for row in np.flatnonzero(
                state.tree.contains(np.array(state.tree.index(old)), state.labels)
            ):
                before = state.answers[row]
                label = moved(state.tree.paths[state.labels[row]])
                source = before.source if new else PERSON if label else ""
                answers[self.job.samples.ids[row]] = before, Answer(label, source)
            gone = [path for path in state.tree.paths if path[: len(old)] == old]
            added = _missing(state, [moved(path) for path in gone])
            enforce("levels", max(map(len, added), default=0), "The tree")
            return Change(answers, added, gone)

        return self.journal.commit(change)

    def revert(self, number: int) -> tuple[int | None, list[int]]:
        """Undo a change. Returns the number of the change that does so, and its photos' rows."""
        inverse = self.journal.change(number).inverse()
        rows = self.journal.state.rows

        def change(state: State) -> Change:
            for photo, (expected, _) in inverse.answers.items():
                if photo in rows and state.answers[rows[photo]] != expected:
                    raise ConflictError(f"{photo} has been answered again since, so this stays.")
            return inverse

        return self.journal.commit(change), [rows[p] for p in inverse.answers if p in rows]

    def embed(self) -> Generator[int]:
        """Compute the features that are missing, yielding the row of each photo as it is done."""
        from hrn.encoders.names import TextTower
        from hrn.encoders.pretrained import pretrained_encoder, spelled_out
        from hrn.training.setup import resolve

        rows = self.checks.shuffled[self._waiting[self.checks.shuffled]]
        # Proposals need some labelled photos, and some unlabelled ones to be made for.
        first = rows[self.journal.state.labels[rows] != ROOT][:1000]
        rows = np.append(first, rows[~np.isin(rows, first)])
        if self.encoder is None:
            config, device = resolve(recipe="frozen", **self.settings)
            self.encoder = pretrained_encoder(config, device)
            self.tower = TextTower.of(self.encoder, spelled_out(config, device).backbone)
        photos = (self.job.samples.photo(row) for row in rows)
        for row, result in zip(rows.tolist(), self.encoder.stream(photos), strict=True):
            if isinstance(result, HrnError):
                self.errors[row], self._unreadable[row] = str(result), True
            else:
                self.add_features(row, result.features)
            yield row

    def add_features(self, rows: int | np.ndarray, features: np.ndarray) -> None:
        if not self._features.shape[1]:
            self._features = np.zeros((len(self._ready), features.shape[-1]), np.float16)
        self._features[rows], self._ready[rows] = features, True

    @property
    def waiting(self) -> int:
        """How many photos have not been looked at yet."""
        return int(self._waiting.sum())

    @property
    def _waiting(self) -> np.ndarray:
        return ~self._ready & ~self._unreadable

    @property
    def is_behind(self) -> bool:
        """Whether `fit` has something to do."""
        fitted, embedding = self._predictions, self._embedding
        outdated = fitted.state is not self.journal.state or fitted.embedding is not embedding
        return (outdated or self._fitted_texts is not self._texts) and bool(embedding.ready.any())

    def project(self) -> None:
        """Build the embedding anew, once all the features are there or a good many more."""
        from hrn.labelling.learner import build_embedding

        have, used = self._ready.sum(), self._embedding.ready.sum()
        if have > used and (not self.waiting or have >= max(24, _EMBEDDING_GROWTH * used)):
            rows = self.checks.shuffled[self._ready[self.checks.shuffled]]
            widths = [one.width for one in self.encoder.backbones] if self.encoder else None
            self._embedding = build_embedding(self._features, rows, widths, self.tower)

    def read_names(self) -> None:
        """Embed the names of the leaves that are new, if the encoder has a text tower.

        Without a taxonomy, the few names so far would claim the photos of all the others.
        """
        tree = self.journal.state.tree
        new = [leaf for leaf in tree.leaves.tolist() if tree.paths[leaf] not in self._texts]
        if self.encoder and self.tower and new and self.job.has_taxonomy:
            try:
                texts = self.tower.nodes(tree, new, self.encoder.backbones[0].device).numpy()
            except OSError as error:
                progress.log.warning("The names are not read: %s", error)
                self.tower, self._texts = None, {}
            else:
                self._texts = self._texts | {tree.paths[n]: texts[at] for at, n in enumerate(new)}

    def fit(self) -> None:
        """Bring the predictions up to date with the answers and the embedding."""
        with self._fitting:
            if self.is_behind:
                from hrn.labelling.learner import predict

                state, read, texts = self.journal.state, self._texts, None
                if read:
                    unread = np.mean(list(read.values()), axis=0)
                    paths = [state.tree.paths[leaf] for leaf in state.tree.leaves]
                    texts = np.stack([read.get(path, unread) for path in paths])
                self._predictions = predict(state, self._embedding, texts, *self._held_out(state))
                self._fitted_texts = read

    def evaluate(self) -> Evaluation:
        """Score the last fit on the spot checks. The result also stays as `evaluation`."""
        if (fitted := self._predictions) is not self._evaluated:
            from hrn.labelling.learner import evaluate

            self.evaluation = evaluate(fitted, *self._held_out(fitted.state))
            self._evaluated = fitted
        return self.evaluation

    def _held_out(self, state: State) -> tuple[np.ndarray, np.ndarray]:
        checks = self.checks.answered(state, self._unreadable)
        return checks, self.checks.with_observations(checks)

    def heat_map(self, row: int) -> Image.Image:
        """A photo, glowing where it speaks for its label or else for its best candidate."""
        from hrn.labelling.learner import heat_map

        if self.encoder is None or not self._predictions.embedding.ready[row]:
            raise HrnError("This photo has not been looked at yet.")
        return heat_map(self._predictions, self.encoder, self.job.samples.photo(row), row)

    def update(self) -> Views:
        """The views, once every photo has been looked at and every answer learned."""
        self.journal.refresh()
        if self.waiting:
            for _ in progress.track(self.embed(), "Embedding", self.waiting):
                pass
            for error in list(self.errors.values())[:3]:
                progress.log.warning("%s It is not asked about.", error)
        self.project()
        self.read_names()
        self.fit()
        return self.views()

    def views(self) -> Views:
        """The views as they are now, without waiting for anything."""
        views, state, predictions = self._views, self.journal.state, self._predictions
        current = views and views.state is state and views.predictions is predictions
        if not (views and current and views.unreadable.sum() == self._unreadable.sum()):
            views = self._views = Views(state, predictions, self.checks, self._unreadable.copy())
        return views

    def _done(self, change: int | None) -> None:
        if change:
            self._undo.append(change)
            self._redo.clear()
        self.fit()
        self.save()

    def _take_back(self, source: list[int], target: list[int], verb: str) -> None:
        if not source:
            raise HrnError(f"There is nothing to {verb}.")
        if change := self.revert(source.pop())[0]:
            target.append(change)
        self._done(None)

    def _frame(self, rows: np.ndarray, **columns: Any) -> pd.DataFrame:
        return pd.DataFrame({"image": self.job.samples.images[rows], **columns})

    @staticmethod
    def _names(views: Views, nodes: np.ndarray) -> list[str]:
        return [views.state.tree.full_name(node) for node in nodes]


def _answered(before: Answer, kind: str, node: NodePath) -> Answer:
    if kind == "label":
        return Answer(node, CHECKED if node == before.label else PERSON)
    if kind == "reject":
        return before._replace(rejected=(*before.rejected, node))
    return before._replace(source=UNSURE) if kind == "unsure" else Answer()


def _find(state: State, text: str, create: bool) -> NodePath:
    """The path that a name, a path or the end of a path stands for."""
    tree, names = state.tree, tuple(name.strip() for name in text.split(SEPARATOR.strip()))
    if not create or tree.matches(names):
        return tree.paths[tree.find(text)]
    # New names go under the node that the known ones stand for.
    for known in range(len(names) - 1, 0, -1):
        if tree.index(names[:known]) is None and tree.matches(names[:known]):
            return (*tree.paths[tree.find(SEPARATOR.join(names[:known]))], *names[known:])
    return names


def _tidy(name: str) -> str:
    name = " ".join(name.encode(errors="backslashreplace").decode().split())
    if not name_key(name) or len(name) > _LONGEST_NAME or SEPARATOR in name:
        raise HrnError(f"A name has 1 to {_LONGEST_NAME} characters and no '{SEPARATOR}'.")
    return name


def _spelled(state: State, path: NodePath, create: bool) -> NodePath:
    """`path` as the tree spells it, as far as it is there."""
    enforce("levels", len(path), "The tree")
    tree = state.tree
    ancestors = (tree.index(path[:depth]) for depth in range(len(path), -1, -1))
    deepest = next(node for node in ancestors if node is not None)
    start = () if deepest == ROOT else tree.paths[deepest]
    known = len(start)
    if not path or (known < len(path) and not create):
        raise ConflictError(
            f"'{SEPARATOR.join(path)}' is not in the tree. Was it edited meanwhile?"
        )
    if start == NOT_A_SUBJECT and known < len(path):
        raise HrnError("'not a subject' can have nothing under it.")
    return (*start, *map(_tidy, path[known:]))


def _missing(state: State, paths: Sequence[NodePath]) -> list[NodePath]:
    """Those of `paths` and their ancestors that have not been named yet."""
    wanted = {path[:depth] for path in paths for depth in range(1, len(path) + 1)}
    return sorted(wanted - state.paths - {NOT_A_SUBJECT})
