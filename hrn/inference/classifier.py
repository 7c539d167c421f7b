"""What `hrn.train` and `hrn.load` return."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch

from hrn import devices, distributed
from hrn.data.readers.tables import PhotoTable
from hrn.data.sheets.reading import TABLE_SUFFIXES
from hrn.data.sheets.writing import write_csv
from hrn.errors import HrnError
from hrn.files import user_path
from hrn.images.finding import find_photos, one_photo
from hrn.images.photo import Photo, Source
from hrn.inference.answers import answer_blocks, probability_blocks, require_answers_file
from hrn.inference.decisions import DEFAULT_ACCURACY
from hrn.models.model import Model
from hrn.models.model_file import load_model
from hrn.progress import log
from hrn.runs import Run, find_model, read_json

if TYPE_CHECKING:
    from hrn.reports.explanation import Explanation

type Photos = Source | Iterable[Source] | pd.DataFrame
"""Files, folders, PIL images, arrays, or tables that list photos."""


class Classifier:
    """A trained model, with the folder that it came from."""

    def __init__(self, model: Model, run: Run | None = None) -> None:
        self.model = model
        self.run = run
        self.tree = model.tree
        self.config = model.config

    def __repr__(self) -> str:
        return f"Classifier({self.config.method}, {self.config.backbone}, {self.tree})"

    @property
    def metrics(self) -> dict[str, Any] | None:
        """The figures on the run's test split, if the run folder is at hand."""
        return read_json(self.run.metrics) if self.run and self.run.metrics.exists() else None

    def predict(
        self, photos: Photos, accuracy: float = DEFAULT_ACCURACY, out: str | Path | None = None
    ) -> pd.DataFrame:
        """Answer at the deepest level at which `accuracy` of the answers should be right.

        An unreadable photo gets a row with its `error`. `out` also writes the table as CSV. The
        answers for a DataFrame keep its index.
        """
        if out is not None:
            require_answers_file(out := user_path(out))
        table = pd.concat(_some(self.stream(photos, accuracy)), ignore_index=True)
        if out is not None:
            write_csv([table], out)
        return table.set_axis(photos.index) if isinstance(photos, pd.DataFrame) else table

    def stream(self, photos: Photos, accuracy: float = DEFAULT_ACCURACY) -> Iterator[pd.DataFrame]:
        """`predict`'s table in pieces, for more photos than fit in memory."""
        with devices.explaining_memory():
            yield from answer_blocks(self.model, photos_in(photos), accuracy)

    def probabilities(self, photos: Photos) -> pd.DataFrame:
        """Every node's probability: a row per photo, a column per node, named by its path."""
        columns = [self.tree.full_name(node) for node in range(len(self.tree))]
        blocks = probability_blocks(self.model, photos_in(photos))
        return pd.concat(_some(pd.DataFrame(rows, names, columns) for names, rows, _ in blocks))

    def evaluate(
        self,
        data: str | Path | pd.DataFrame | None = None,
        *,
        dataset: str | None = None,
        levels: str | Sequence[str] | None = None,
        **reading: Any,
    ) -> dict[str, Any]:
        """The figures of `metrics.json`, on other photos or, by default, the run's test split.

        `reading` may hold `boxes`, `keep_names` and `skip_unreadable`, as for `hrn.train`.
        """
        from hrn.inference.assessment import assess
        from hrn.inference.saved_split import photos_to_score

        test, unknown = photos_to_score(self.tree, self.run, dataset, data, levels, **reading)
        if unknown:
            log.warning(
                f"{unknown:,} photos have a label that the model does not know. They are scored "
                "at the levels above it."
            )
        with devices.explaining_memory():
            return assess(self.model, test).metrics | {"unknown": unknown}

    def explain(
        self, photo: Source, node: str | None = None, out: str | Path | None = None
    ) -> "Explanation":
        """Show where the model looked, for its answer at each level or for `node`'s path."""
        from hrn.reports.explanation import explain

        with devices.explaining_memory():
            explanation = explain(self.model, one_photo(photo), node, self.run)
        if out is not None:
            explanation.save(out)
        return explanation

    def export(self, out: str | Path) -> Path:
        """Write one ONNX file that gives node probabilities without torch."""
        from hrn.inference.export import export

        export(self.model, path := user_path(out))
        return path


def load(model: str | Path | None = None, device: str | None = None) -> Classifier:
    """Open a run folder or a model file; by default the newest finished run under `runs/`."""
    chosen, path = devices.pick_device(device), find_model(model)
    distributed.join(chosen)
    run = Run(path.absolute().parent)
    with devices.explaining_memory(), torch.inference_mode(False):  # heat maps need gradients
        loaded = load_model(path).to_device(chosen)
    return Classifier(loaded, run if run.model == path.absolute() else None)


def photos_in(photos: Photos) -> Iterator[Photo]:
    """A table, in a file or in memory, stands for the photos that it lists."""
    if isinstance(photos, pd.DataFrame):
        yield from PhotoTable.from_frame(photos).photos()
    elif isinstance(photos, str | Path) and str(photos).lower().endswith(TABLE_SUFFIXES):
        yield from PhotoTable.from_file(user_path(photos)).photos()
    elif isinstance(photos, list | tuple):
        yield from chain.from_iterable(map(photos_in, photos))
    else:
        yield from find_photos(photos)


def _some(tables: Iterable[pd.DataFrame]) -> list[pd.DataFrame]:
    if not (found := list(tables)):
        raise HrnError("No photo was given.")
    return found
