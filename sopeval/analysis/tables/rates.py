"""Success, adherence and path consistency: `summary` over all domains, `cells` for each."""

from collections import Counter
from statistics import fmean

import pandas as pd

from sopeval.analysis.options import Options
from sopeval.analysis.outcomes import scored
from sopeval.analysis.registry import table
from sopeval.analysis.table import DOMAIN, MODE, MODEL, Column, Row, Table, mean, ratio
from sopeval.analysis.trials import Trials

_RATES = [
    Column("trials", "trials", "count"),
    Column("errors", "errors", "count"),
    Column("raw_tsr", "raw", "rate"),
    Column("grounded_tsr", "grounded", "rate"),
    Column("ungrounded_rate", "ungrounded", "rate"),
    Column("ungrounded_share", "ungrounded share", "rate"),
    Column("adherence", "adherence", "rate"),
    Column("acc_given_adherent", "right if adherent", "rate"),
    Column("path_consistency", "path consistency", "rate"),
    Column("distinct_paths", "distinct paths", "number"),
]


@table("summary", main=True, order=10)
def summary(trials: Trials, options: Options) -> Table:
    return _table("Summary", [MODEL, MODE], trials.frame, options)


@table("cells", order=30)
def cells(trials: Trials, options: Options) -> Table:
    return _table("Summary by domain", [MODEL, DOMAIN, MODE], trials.frame, options)


def _table(title: str, keys: list[Column], trials: pd.DataFrame, options: Options) -> Table:
    names = [column.name for column in keys]
    rows = [
        dict(zip(names, values, strict=True)) | _rates(group, options.threshold)
        for values, group in trials.groupby(names)
    ]
    note = f"Adherent: called at least {options.threshold:.0%} of the expected tools. Errors are in no rate."
    return Table(title, [*keys, *_RATES], rows, [note])


def _rates(group: pd.DataFrame, threshold: float) -> Row:
    counted = scored(group, threshold)
    raw, adherence = mean(counted["raw"]), mean(counted["adherent"])
    grounded, ungrounded = mean(counted["grounded"]), mean(counted["ungrounded"])
    paths = [Counter(cell) for _, cell in counted[counted["adherent"] == 1].groupby("domain")["path"]]
    return {
        "trials": len(counted),
        "errors": len(group) - len(counted),
        "raw_tsr": raw,
        "grounded_tsr": grounded,
        "ungrounded_rate": ungrounded,
        "ungrounded_share": ratio(ungrounded, raw),
        "adherence": adherence,
        "acc_given_adherent": ratio(grounded, adherence),
        "path_consistency": fmean(max(c.values()) / c.total() for c in paths) if paths else None,
        "distinct_paths": fmean(len(c) for c in paths) if paths else None,
    }
