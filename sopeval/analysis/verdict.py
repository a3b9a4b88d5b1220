"""Say in plain words what the tables show."""

from dataclasses import dataclass

from sopeval.analysis.options import Options
from sopeval.analysis.trials import Trials


@dataclass(frozen=True)
class Finding:
    model: str
    mode: str | None
    """The mode to use, or None where the run cannot tell."""
    headline: str
    details: list[str]
    warnings: list[str]


@dataclass(frozen=True)
class Verdict:
    findings: list[Finding]
    warnings: list[str]
    """About the report as a whole."""


def verdict(trials: Trials, options: Options) -> Verdict:
    scripted = trials.frame.loc[trials.frame["scripted"].astype(bool), "model"].unique()
    headline = "A scripted executor, not a model. Its figures test the harness and the benchmark."
    return Verdict([Finding(model, None, headline, [], []) for model in scripted], trials.warnings)
