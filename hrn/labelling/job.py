"""The files of a labelling job: what it starts from, and the table that it keeps up to date.

The journal is the record, and the table is written from it. A table is only ever replaced if it is
as hrn left it, or once a copy has been kept and its edits have entered the journal.
"""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from pathlib import Path
from shutil import copy2
from typing import Any, Self

import numpy as np
import pandas as pd
from filelock import FileLock

from hrn.data.collection import BOX_COLUMNS, sample_id
from hrn.data.read import Data, Levels, TreeSource, read_listing
from hrn.data.readers.columns import find_column, header_key, level_names, parse_levels
from hrn.data.readers.labels import Labels
from hrn.data.readers.listing import ADDED_COLUMNS, Listing
from hrn.data.readers.taxonomies import read_taxonomy
from hrn.data.sheets.writing import write_csv
from hrn.errors import HrnError
from hrn.files import replacing, unused_path, user_path
from hrn.images.photo import Photo, valid_unicode
from hrn.labelling.journal import (
    GIVEN,
    NOT_A_SUBJECT,
    PERSON,
    UNSURE,
    Answer,
    Change,
    Journal,
    State,
    read_note,
)
from hrn.labelling.predictions import LEAST_SPOT_CHECKS
from hrn.labelling.views import Views
from hrn.progress import log
from hrn.taxonomy import ROOT, Taxonomy, name_key

_STORAGE_FOLDER = re.compile(
    r"dcim|\d{3}[a-z_]{5}|(19|20)\d\d(( ?\d\d){1,2}( .*)?)?|photos?|images?|imgs?|pictures?|raw"
    r"|unlabell?ed|unsorted|(cam(era)?|card|site|station|trap|deployment|batch|day) ?(\d+|\b[a-z])"
)
"""Folders that say where or when photos were taken, as `name_key` spells them."""
_REMEMBERED_IDS = 100


@dataclass(frozen=True, eq=False)
class Samples:
    """The P photos, or boxes in photos, of a job."""

    listing: Listing
    paths: np.ndarray
    """[P] each photo as the output table names it: from that table's folder, or else in full."""
    ids: np.ndarray
    """[P] the same with the box, and unique."""

    @classmethod
    def of(cls, listing: Listing, folder: Path) -> Self:
        if not all(isinstance(source, str) for source in listing.sources):
            raise HrnError(
                f"{listing.problems.file} has a row without a photo's path. A table of labels can "
                "only name files: fill it in, or remove the row."
            )
        start, seen = os.path.join(os.path.normpath(folder), ""), Counter[str]()  # noqa: PTH118
        paths = [
            valid_unicode(os.path.normpath(source).removeprefix(start)).replace(os.sep, "/")
            for source in listing.sources
        ]
        ids = [sample_id(*pair, seen) for pair in zip(paths, _boxes(listing), strict=True)]
        return cls(listing, np.array(paths, object), np.array(ids, object))

    @property
    def name(self) -> str:
        return self.listing.name

    @cached_property
    def images(self) -> np.ndarray:
        """[P] each photo as the input names it, with its box."""
        return np.array(self.listing.ids, object)

    @cached_property
    def observations(self) -> np.ndarray:
        """[P] an integer for each observation. The boxes of one photo share one."""
        named = self.listing.observations
        return pd.factorize(np.where(named == "", "\n" + self.paths, named))[0]

    @cached_property
    def columns(self) -> pd.DataFrame:
        """All that the input says about each photo, but for its name and its label."""
        listing = self.listing
        table = listing.table.iloc[listing.rows].reset_index(drop=True)
        roles: dict[str, Any] = {}
        if listing.splits is not None:
            roles["split"] = listing.splits
        if (listing.observations != "").any():
            roles["observation"] = listing.observations
        if listing.groups:
            roles["group"] = listing.groups[-1]
        if not np.isnan(listing.boxes).all():
            text = np.where(np.isnan(listing.boxes), "", listing.boxes.astype(str))
            roles |= dict(zip(BOX_COLUMNS, text.T, strict=True))
        replaced = {*map(header_key, [*roles, *listing.label_columns])}
        if _sources(listing) is not None:
            replaced |= {*ADDED_COLUMNS}
        first = listing.images[:20].tolist()
        own = [
            header_key(name) not in replaced and cells[:20].tolist() != first
            for name, cells in table.items()
        ]
        return pd.concat([pd.DataFrame(roles, table.index), table.loc[:, own]], axis=1)

    def photo(self, row: int) -> Photo:
        return self.listing.photos[row]

    def find(self, name: str | os.PathLike[str]) -> int:
        """The row of a photo, named as `ask` or the table does, or by a path to it."""
        for key in (str(name), os.path.abspath(str(name))):  # noqa: PTH100 - which takes out each ..
            if key in self._rows:
                return self._rows[key]
        raise HrnError(
            f"'{name}' is not among the photos, which are named like '{self.images[0]}'."
        )

    @cached_property
    def _rows(self) -> dict[str, int]:
        rows = enumerate(zip(self.listing.sources, _boxes(self.listing), strict=True))
        whole = {os.path.normpath(source): row for row, (source, box) in rows if not box}
        named = (zip(names, count()) for names in (self.ids, self.images))
        return whole | {name: row for pairs in named for name, row in pairs}


def _boxes(listing: Listing) -> list[Any]:
    return [photo.box for photo in listing.photos]


def _sources(listing: Listing) -> np.ndarray | None:
    """[P] the `source` column, if `hrn label` or `hrn refine` wrote the input."""
    file = listing.problems.file
    source, proposed = (find_column(listing.table, name, file) for name in ("source", "proposed"))
    if source is None or proposed is None:
        return None
    return listing.table[source].map(name_key).to_numpy(object)[listing.rows]


def _given(listing: Listing, taxonomy: Taxonomy | None) -> tuple[list[Answer], Taxonomy | None]:
    """The answers that the input comes with, and their tree."""
    tree = taxonomy
    if tree is None and any(listing.labels.paths):
        tree = listing.labels.build_tree(listing.problems.file)
    nodes = np.full(len(listing.rows), ROOT) if tree is None else listing.nodes_in(tree)
    paths = [*(tree.paths if tree else ()), ()]
    sources = _sources(listing)
    answers = []
    for node, source in zip(nodes, [""] * len(nodes) if sources is None else sources, strict=True):
        if source == NOT_A_SUBJECT[0]:
            answers.append(Answer(NOT_A_SUBJECT, PERSON))
        elif source == UNSURE or (source == PERSON and node != ROOT):
            answers.append(Answer(paths[node], source))
        else:
            answers.append(Answer(paths[node], "" if node == ROOT else GIVEN))
    return answers, tree


def _folders_are_labels(listing: Listing, taxonomy: Taxonomy | None) -> bool:
    names = {path[-1] for path in listing.labels.paths if path}
    if taxonomy is not None:
        return not names or any(taxonomy.matches([name]) for name in names)
    storage = [name for name in names if _STORAGE_FOLDER.fullmatch(name_key(name))]
    return 2 * len(storage) <= len(names)


def _journal_of(out: Path) -> Path:
    return out.with_name(f"{out.name}.journal")


def _candidates(out: str | Path | None) -> Iterator[Path]:
    if out is not None:
        yield user_path(out).absolute()
    else:
        yield from (Path.cwd() / f"labels{f'-{n}' * (n > 1)}.csv" for n in count(1))


def open_job(
    data: Data,
    taxonomy: TreeSource | None,
    out: str | Path | None,
    levels: Levels | None,
    boxes: str | Path | None,
    folder_labels: bool | None,
) -> "Job":
    """Read the input, and find or start its journal. A job remembers how it was begun."""
    if out is not None and user_path(out).suffix.lower() != ".csv":
        raise HrnError(f"--out is a table, so its name ends in .csv, unlike {out}.")
    begun: dict[str, Any] = {
        "data": None if isinstance(data, pd.DataFrame) else str(user_path(data).absolute()),
        "taxonomy": None if taxonomy is None else read_taxonomy(taxonomy, levels).to_dict(),
        "levels": parse_levels(levels) or None,
        "boxes": boxes and str(user_path(boxes).absolute()),
        "folder_labels": folder_labels,
    }
    # A job's own table stands for that job.
    if begun["data"] and out in (None, data):
        earlier = read_note(_journal_of(table := Path(begun["data"])), "begun")
        if earlier and earlier["data"] and Path(earlier["data"]).exists():
            data, out, begun["data"] = earlier["data"], table, earlier["data"]
    for path in _candidates(out):
        earlier = read_note(_journal_of(path), "begun") or {}
        if not earlier and path.exists():
            continue
        same = earlier if earlier.get("data") == begun["data"] else {}
        settings = begun | {name: same.get(name) for name in begun if begun[name] is None}
        tree = settings["taxonomy"] and Taxonomy(**settings["taxonomy"])
        samples = Samples.of(_read(data, tree, settings), path.parent)
        known = earlier.get("ids", [])
        if 2 * len(set(known) & set(samples.ids)) >= len(known):
            return Job(samples, tree, path, settings)
    raise HrnError(
        f"{out} exists, and is not the table of a job on these photos. hrn leaves it as it is: "
        "choose another --out. To start from its labels, give it in place of the photos."
    )


def _read(data: Data, taxonomy: Taxonomy | None, settings: dict[str, Any]) -> Listing:
    listing = read_listing(data, taxonomy, settings["levels"], settings["boxes"])
    is_folder = not isinstance(data, pd.DataFrame) and user_path(data).is_dir()
    # The job's own table may well lie in the folder.
    listing.problems.warnings = [w for w in listing.problems.warnings if w.kind != "unused-table"]
    wanted = settings["folder_labels"]
    if not is_folder or (_folders_are_labels(listing, taxonomy) if wanted is None else wanted):
        if is_folder and wanted is None and any(listing.labels.paths):
            log.info(
                "The subfolders are read as labels. If they are none, pass --no-folder-labels."
            )
        return listing
    if wanted is None:
        log.info("The subfolders are not read as labels. If they are, pass --folder-labels.")
    return replace(listing, labels=Labels([()], np.zeros(len(listing.rows), np.int64), []))


class Job:
    def __init__(
        self, samples: Samples, taxonomy: Taxonomy | None, out: Path, settings: dict[str, Any]
    ) -> None:
        self.samples, self.out, self.has_taxonomy = samples, out, taxonomy is not None
        answers, tree = _given(samples.listing, taxonomy)
        samples.listing.problems.settle()
        self._levels = list(tree.levels) if tree else level_names(settings["levels"] or [])
        rows, paths = dict(zip(samples.ids, count())), frozenset(tree.paths if tree else ())
        start = State(0, rows, answers, np.zeros(len(answers), np.int64), paths)
        self.journal = Journal(_journal_of(out), start)
        self._writing = FileLock(out.with_name(f".{out.name}.lock"))
        self._written: Views | None = None
        some_ids = samples.ids[:: len(samples.ids) // _REMEMBERED_IDS + 1].tolist()
        self.journal.write_note("begun", settings | {"ids": some_ids})
        with self._writing:
            self._adopt_edits()

    def levels(self, depth: int) -> list[str]:
        return [*self._levels, *(f"level{n + 1}" for n in range(len(self._levels), depth))]

    def tree(self, state: State) -> Taxonomy:
        """The nodes of `state` under the levels' names, without `NOT_A_SUBJECT`."""
        paths = [path for path in state.tree.paths if path != NOT_A_SUBJECT]
        return Taxonomy(self.levels(len(state.tree.levels)), paths)

    def table(self, views: Views) -> pd.DataFrame:
        """A row per photo. Only people's labels stand in the levels, which `hrn train` reads."""
        state, tree = views.state, views.state.tree
        levels = self.levels(len(tree.levels))
        paths = [() if path == NOT_A_SUBJECT else path for path in (*tree.paths, ())]
        names = np.array([(*path, *[""] * len(levels))[: len(levels)] for path in paths], object)
        proposed = np.where(views.members["unsure"], ROOT, views.proposed)
        source = np.select(
            [
                views.members["empty"],
                np.isin(state.sources, [GIVEN, UNSURE]),
                state.labels != ROOT,
                proposed != ROOT,
            ],
            [NOT_A_SUBJECT[0], state.sources, PERSON, "proposed"],
            "",
        )
        full_names = np.array([*map(tree.full_name, range(len(tree))), ""], object)
        columns = {
            "image": self.samples.paths,
            **dict(zip(levels, names[state.labels].T, strict=True)),
            "source": source,
            "proposed": full_names[proposed],
            "confidence": np.where(
                proposed == ROOT, np.nan, views.confidence.astype(float).round(3)
            ),
        }
        if (held := self._held_out(views)) is not None:
            columns["split"] = np.where(held, "test", "train")
        taken = set(map(header_key, columns))
        own = self.samples.columns.rename(
            columns=lambda name: f"input_{name}" if header_key(name) in taken else name
        )
        return pd.concat([pd.DataFrame(columns), own], axis=1)

    def _held_out(self, views: Views) -> np.ndarray | None:
        """[P] the spot checks as a test split, unless the input says how to split."""
        listing, checks = self.samples.listing, views.checks.answered(views.state, views.unreadable)
        if listing.splits is not None or listing.groups or len(checks) < LEAST_SPOT_CHECKS:
            return None
        return views.checks.with_observations(checks)

    def has_split(self, views: Views) -> bool:
        return self.samples.listing.splits is not None or self._held_out(views) is not None

    def for_predict(self) -> pd.DataFrame:
        """The photos with the input's own columns, and none of the labeller's."""
        images = pd.DataFrame({"image": map(valid_unicode, self.samples.listing.sources)})
        return pd.concat(
            [images, self.samples.columns.drop(columns="image", errors="ignore")], axis=1
        )

    def write(self, views: Callable[[], Views]) -> None:
        """Replace the table, if anything has changed. `views` gives the present ones."""
        with self._writing:
            if views() is self._written and self.out.exists():
                return
            present, now = self._adopt_edits(), views()
            try:
                with replacing(self.out) as partial:
                    write_csv([self.table(now)], partial)
                    # Noted first, with the one before, so that either is known after a crash.
                    written = [_digest(partial), now.state.version]
                    self.journal.write_note("tables", [*present, written])
            except OSError as error:
                raise HrnError(
                    f"Cannot write {self.out}: {error.strerror}. The answers are safe in "
                    f"{self.journal.path.name}. Make room, or close the table in other programs."
                ) from error
            self._written = now

    def _adopt_edits(self) -> list[list[Any]]:
        """Take over the labels that someone has changed in the table itself.

        Returns the digest and the version of the table that is there, if any.
        """
        if not self.out.exists():
            return []
        known, digest = read_note(self.journal.path, "tables") or [], _digest(self.out)
        if unchanged := [entry for entry in known if entry[0] == digest]:
            return unchanged[-1:]
        written = self.journal.state_at(known[-1][1] if known else 0)
        try:
            listing = read_listing(self.out, keep_names=[path[-1] for path in written.tree.paths])
            paths = [*written.tree.paths, *listing.labels.paths]
            edited, _ = _given(listing, Taxonomy(self.levels(max(map(len, paths))), paths))
            listing.problems.settle()
        except HrnError as error:
            raise HrnError(
                f"{error}\nMend {self.out.name}, or move it away: it is then written anew from "
                f"{self.journal.path.name}, which holds every answer."
            ) from error

        def said(answer: Answer) -> tuple[Any, ...]:
            return *map(name_key, answer.label), answer.source == UNSURE

        def change(state: State) -> Change:
            answers = {}
            for photo, answer in zip(Samples.of(listing, self.out.parent).ids, edited, strict=True):
                row = state.rows.get(photo)
                if row is not None and said(answer) != said(written.answers[row]):
                    source = PERSON if answer.source == GIVEN else answer.source
                    answers[photo] = state.answers[row], Answer(answer.label, source)
            return Change(answers)

        copy2(self.out, copy := unused_path(self.out.with_stem(f"{self.out.stem}-edited")))
        self.journal.commit(change)
        self.journal.write_note("tables", known := [[digest, self.journal.state.version]])
        log.warning(f"{self.out} was edited. Its labels are taken over, and it is kept as {copy}.")
        return known


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
