"""What a mode gains over the baseline: `lift` by domain, `thresholds` as adherence gets stricter."""

from dataclasses import replace
from statistics import fmean

import numpy as np
import pandas as pd

from sopeval.analysis.options import Options
from sopeval.analysis.outcomes import differences, paired
from sopeval.analysis.registry import table
from sopeval.analysis.stats import holm, lift_interval, paired_p_value
from sopeval.analysis.table import BASELINE, DOMAIN, MODE, MODEL, Column, Row, Table
from sopeval.analysis.trials import Trials

POOLED, DOMAIN_MEAN = "ALL", "MEAN"
_COMPARISON = [
    Column("pairs", "pairs", "count"),
    Column("baseline_tsr", "base", "rate"),
    Column("mode_tsr", "mode", "rate"),
    Column("lift", "lift", "points"),
    Column("ci_low", "low", "points"),
    Column("ci_high", "high", "points"),
    Column("p_value", "p", "p"),
]


@table("lift", main=True, order=20)
def lift(trials: Trials, options: Options) -> Table:
    rows: list[Row] = []
    pooled_rows, mean_rows = [], []
    for pairs in paired(trials.frame, options):
        names = {"model": pairs.model, "mode": pairs.mode, "baseline": options.baseline}
        domains = {str(name): tasks for name, tasks in pairs.tasks.groupby(level="domain")}
        by_domain = [names | {"domain": name} | _compare([tasks]) for name, tasks in domains.items()]
        _correct(by_domain)
        pooled_rows.append(names | {"domain": POOLED} | _compare([pairs.tasks]))
        mean_rows.append(names | {"domain": DOMAIN_MEAN} | _compare(list(domains.values())))
        rows += [*by_domain, pooled_rows[-1], mean_rows[-1]]
    _correct(pooled_rows)
    _correct(mean_rows)
    note = f"Lift is in points, with its 95% interval. {POOLED} pools tasks; {DOMAIN_MEAN} averages domains."
    columns = [MODEL, DOMAIN, MODE, BASELINE, *_COMPARISON, Column("p_holm", "Holm", "p")]
    return Table("Lift in grounded TSR", columns, rows, [note if rows else _no_pairs(options)])


@table("thresholds", order=50)
def thresholds(trials: Trials, options: Options) -> Table:
    rows = [
        {"model": pairs.model, "mode": pairs.mode, "baseline": options.baseline, "threshold": threshold}
        | _compare([pairs.tasks])
        for threshold in sorted({*options.thresholds, options.threshold})
        for pairs in paired(trials.frame, replace(options, threshold=threshold))
    ]
    rows.sort(key=lambda row: (row["model"], row["mode"]))
    note = "Every row scores the same trials, so the p-values are not corrected."
    columns = [MODEL, MODE, BASELINE, Column("threshold", "threshold", "number"), *_COMPARISON]
    return Table("Lift by adherence threshold", columns, rows, [note if rows else _no_pairs(options)])


def _compare(groups: list[pd.DataFrame]) -> Row:
    """Compare two modes, with equal weight on each group of tasks."""
    if not any(len(tasks) for tasks in groups):
        return dict.fromkeys(column.name for column in _COMPARISON) | {"pairs": 0}
    changes = [differences(tasks) for tasks in groups]
    low, high = lift_interval(changes)
    return {
        "pairs": sum(len(tasks) for tasks in groups),
        "baseline_tsr": fmean(tasks["baseline"].mean() for tasks in groups),
        "mode_tsr": fmean(tasks["mode"].mean() for tasks in groups),
        "lift": fmean(change.mean() for change in changes),
        "ci_low": low,
        "ci_high": high,
        "p_value": paired_p_value(np.concatenate([change / len(change) for change in changes])),
    }


def _correct(family: list[Row]) -> None:
    tested = [row for row in family if row["p_value"] is not None]
    for row in family:
        row["p_holm"] = None
    for row, adjusted in zip(tested, holm([row["p_value"] for row in tested]), strict=True):
        row["p_holm"] = adjusted


def _no_pairs(options: Options) -> str:
    return f"A lift needs one model's trials under the baseline, {options.baseline}, and under another mode."
