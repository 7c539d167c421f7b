"""Writing a trained model and its results into the run folder."""

from hrn.data.collection import Collection
from hrn.data.sheets.writing import write_csv
from hrn.files import write_json
from hrn.inference.assessment import Assessment
from hrn.inference.attended import save_thumbnails
from hrn.models.model_file import save_model
from hrn.runs import Run
from hrn.scoring.report import write_report
from hrn.training.fit import Fit
from hrn.training.illustrations import illustrations


def save_run(run: Run, fit: Fit, collection: Collection, assessment: Assessment) -> None:
    save_model(fit.model, run.model)
    save_thumbnails(fit.model, collection.split("train"), run)
    save_results(run, assessment)
    metrics, _, paths = assessment
    pictures = illustrations(fit.model, collection, paths, run)
    write_report(run.report, fit.model.config, collection, fit.history, metrics, paths, pictures)


def save_results(run: Run, assessment: Assessment) -> None:
    write_csv([assessment.predictions], run.predictions)
    write_json(run.metrics, assessment.metrics)
