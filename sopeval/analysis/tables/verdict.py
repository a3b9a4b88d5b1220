"""The verdict as a table, for scripts."""

from sopeval.analysis.tables.base import MODEL, Column, Table, details
from sopeval.analysis.tables.registry import table
from sopeval.analysis.trials import Options, Trials
from sopeval.analysis.verdict import verdict

_COLUMNS = [
    MODEL,
    *details(Column("mode", "use", "text"), Column("tasks_needed", "tasks needed", "count")),
    *(Column(name, name, "text") for name in ("headline", "details", "warnings")),
]


# A report that people read opens with the verdict, so it is never one of that report's tables.
@table("verdict", applies=lambda trials: False, order=0)
def verdict_table(trials: Trials, options: Options) -> Table:
    rows = [
        vars(finding) | {"details": " ".join(finding.details), "warnings": " ".join(finding.warnings)}
        for finding in verdict(trials, options).findings
    ]
    return Table("Verdict", _COLUMNS, rows)
