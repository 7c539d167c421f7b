"""A sweep's files. They bear the experiment's name, so that several can share a folder's cells."""

from pathlib import Path

from hrn.data.sheets.writing import write_csv
from hrn.files import write_text
from hrn.progress import log

from .experiment import Experiment
from .markup import as_latex, as_markdown
from .plot import write_plot
from .results import Result, tidy
from .sections import sections_of
from .tables import tables_of


def write_report(folder: Path, experiment: Experiment, results: list[Result]) -> None:
    stem = folder / experiment.name
    write_csv([tidy(results)], f"{stem}.csv")
    if not (sections := sections_of(results)):
        log.warning("No photo was held out, so there is nothing to score.")
        return
    tables = tables_of(results, experiment)
    write_text(Path(f"{stem}.md"), as_markdown(experiment.title, tables))
    write_text(Path(f"{stem}.tex"), as_latex(tables))
    write_plot(Path(f"{stem}.png"), sections)
    log.info(f"Saved the results as {stem}.csv, .md, .tex and .png.")
