"""What a command prints when it has finished a run."""

from pathlib import Path

from sopeval.analysis.load import load_trials
from sopeval.analysis.options import Options
from sopeval.report.build import build_report
from sopeval.report.formats import as_text


def run_results(folder: Path) -> str:
    """The verdict and the main tables, as text."""
    return as_text(build_report(load_trials([folder]), [], Options()))
