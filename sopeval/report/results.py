"""What a command prints when it has finished a run."""

from pathlib import Path

from sopeval.analysis.load import load_trials
from sopeval.analysis.options import Options
from sopeval.report.build import build_tables
from sopeval.report.formats import text


def run_results(folder: Path) -> str:
    """The verdict and the main tables, as text."""
    return text(build_tables(load_trials([folder]), [], Options()))
