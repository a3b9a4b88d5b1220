"""From trials to a report: a verdict and tables."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from sopeval.analysis.options import Options
from sopeval.analysis.registry import table_kinds
from sopeval.analysis.table import Table
from sopeval.analysis.trials import Trials
from sopeval.analysis.verdict import Verdict, verdict
from sopeval.errors import unknown

EVERY_TABLE = "all"


@dataclass(frozen=True)
class Report:
    trials: Trials
    options: Options
    verdict: Verdict
    tables: dict[str, Table]


def build_report(trials: Trials, names: Sequence[str], options: Options) -> Report:
    """With no names, the main tables. `all` is every table that applies to these trials."""
    return Report(trials, options, verdict(trials, options), build_tables(trials, names, options))


def build_tables(trials: Trials, names: Sequence[str], options: Options) -> dict[str, Table]:
    kinds = table_kinds()
    for name in names:
        if name != EVERY_TABLE and name not in kinds:
            raise unknown("table", name, [*kinds, EVERY_TABLE])
    if not names or EVERY_TABLE in names:
        names = [name for name, kind in kinds.items() if (names or kind.main) and kind.applies(trials)]
    frame = trials.frame
    warnings = [
        f"{model} is a scripted executor, not a model. Its figures test the harness and the benchmark."
        for model in frame.loc[frame["scripted"].astype(bool), "model"].unique()
    ]
    if errors := int((frame["status"] == "error").sum()):
        warnings.append(f"{errors:,} of {len(frame):,} trials ended in an error, and are left out.")
    tables = {name: kinds[name].build(trials, options) for name in names}
    return {name: replace(table, notes=[*table.notes, *warnings]) for name, table in tables.items()}
