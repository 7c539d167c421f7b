"""Writing a trained model and its results into the run folder."""

import numpy as np

from hrn.data.collection import Collection
from hrn.data.sheets.writing import write_csv
from hrn.files import write_json
from hrn.inference.assessment import Assessment
from hrn.inference.decisions import DEFAULT_ACCURACY, shortfall
from hrn.inference.explanation import explain
from hrn.metrics.paths import Paths
from hrn.models.method import Attending
from hrn.models.model import Model
from hrn.models.model_file import save_model
from hrn.reports.attended import save_thumbnails
from hrn.reports.report import Pictures, write_report
from hrn.runs import Run
from hrn.training.recipes import Trained


def save_run(run: Run, fit: Trained, collection: Collection, assessment: Assessment) -> None:
    save_model(fit.model, run.model)
    save_thumbnails(fit.model, collection.split("train"), run)
    save_results(run, assessment)
    metrics, _, paths, answers = assessment
    pictures = illustrations(fit.model, collection, paths, run)
    write_report(
        run.report,
        fit.model.config,
        collection,
        fit.history,
        metrics,
        paths,
        pictures,
        answers,
        fit.comparisons,
        shortfall(fit.model.calibration.held_out(), DEFAULT_ACCURACY),
    )


def save_results(run: Run, assessment: Assessment) -> None:
    write_csv([assessment.predictions], run.predictions)
    write_json(run.metrics, assessment.metrics)


def illustrations(
    model: Model, collection: Collection, paths: Paths, run: Run
) -> dict[str, Pictures]:
    """Sections of the report, by heading. `paths` are predicted for the test split."""
    sections = {"Where the model looked": _heat_maps(model, collection, paths, run)}
    if isinstance(method := model.head.method, Attending):
        from hrn.reports.attention_plots import attention_pictures  # t-SNE is slow to import

        sections["What the model attends to"] = attention_pictures(model, method, collection)
    return sections


def _heat_maps(model: Model, collection: Collection, paths: Paths, run: Run) -> Pictures:
    """Two random right answers and two wrong ones, or training photos where none is held out."""
    shown, rng = collection.split("test"), np.random.default_rng(model.config.seed)
    if len(shown):
        right = model.tree.contains(shown.nodes, paths.leaves)
        picks = [rng.permutation(np.flatnonzero(mask))[:2] for mask in (right, ~right)]
        shown = shown.select(np.concatenate(picks))
    else:
        shown = collection.select(rng.permutation(len(collection))[:3])
    return [
        (f"Label: {model.tree.full_name(node) or 'none'}", explain(model, photo, run=run).figure)
        for node, photo in zip(shown.nodes, shown.photos, strict=True)
    ]
