"""From trials to the tables of a report."""

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from sopeval.analysis.outcomes import Options
from sopeval.analysis.table import Table
from sopeval.analysis.tables import TABLES
from sopeval.errors import unknown


def build_tables(trials: pd.DataFrame, names: Sequence[str], options: Options) -> dict[str, Table]:
    """The named tables, or all of them, with the warnings that belong under each."""
    for name in names:
        if name not in TABLES:
            raise unknown("table", name, TABLES)
    warnings = [
        f"{model} is a scripted executor, not a model. Its figures test the harness and the benchmark."
        for model in trials.loc[trials["scripted"].astype(bool), "model"].unique()
    ]
    if errors := int((trials["status"] == "error").sum()):
        warnings.append(f"{errors:,} of {len(trials):,} trials ended in an error, and are left out.")
    if trials.empty:
        warnings.append("There are no trials.")
    tables = {name: TABLES[name](trials, options) for name in names or TABLES}
    return {name: replace(table, notes=[*table.notes, *warnings]) for name, table in tables.items()}
