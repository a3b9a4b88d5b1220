"""pass^k: the chance that k repeats of a task all succeed."""

import numpy as np
from scipy.special import comb

from sopeval.analysis.compare import P_HOLM, P_VALUE, Pairs, apply_holm_within, compare, models
from sopeval.analysis.outcomes import Sample
from sopeval.analysis.stats import Floats
from sopeval.analysis.tables.base import (
    MODE,
    MODEL,
    Column,
    Row,
    Table,
    details,
    rate_cells,
    rate_columns,
    with_interval,
)
from sopeval.analysis.tables.registry import table
from sopeval.analysis.trials import Options, Trials

_COLUMNS = [
    MODEL,
    MODE,
    Column("k", "k", "name"),
    Column("tasks", "tasks", "count"),
    Column("left_out", "left out", "count"),
    *rate_columns("raw_pass", "raw pass^k", "no task has k scored repeats"),
    *rate_columns("grounded_pass", "grounded pass^k"),
    *with_interval(
        "lift", "lift", "points", ("ci_low", "ci_high"), "the row is the baseline, or has no pair"
    ),
    *details(P_VALUE),
    P_HOLM,
]


@table("repeats", applies=lambda t: bool(t.frame.duplicated(["model", "mode", "task"]).any()), order=54)
def repeats(trials: Trials, options: Options) -> Table:
    rows: list[Row] = []
    for model in models(trials, options.threshold):
        size = len(model.task_domains)
        for mode, sample in model.modes.items():
            tried = len({*sample["task"], *sample.errors["task"]})
            for k in range(1, np.bincount(sample["task"]).max(initial=1) + 1):
                raw, grounded = _passes(sample, "raw", k, size), _passes(sample, "grounded", k, size)
                counted = ~np.isnan(raw)
                row = {"model": model.name, "mode": mode, "k": k, "tasks": int(counted.sum())}
                row |= {"left_out": tried - int(counted.sum())}
                row |= _rate("raw_pass", raw[counted]) | _rate("grounded_pass", grounded[counted])
                pairs = []
                if mode != options.baseline and (baseline := model.modes.get(options.baseline)):
                    before = _passes(baseline, "grounded", k, size)
                    both = ~np.isnan(before + grounded)
                    sides = model.contrast(options.baseline, mode).equally_repeated("grounded")
                    change = np.subtract(*(_passes(side, "grounded", k, size) for side in reversed(sides)))
                    pairs = [Pairs(model.task_domains[both], before[both], grounded[both], change[both])]
                lift = compare(pairs)
                rows.append(row | {name: lift[name] for name in ("lift", "ci_low", "ci_high", "p_value")})
    apply_holm_within(rows, "k")
    note = (
        "pass^k is the chance that k repeats of a task all succeed. Tasks with fewer than k scored repeats "
        f"are left out. Lift is in points of grounded pass^k over {options.baseline}."
    )
    return Table("Reliability over repeats", _COLUMNS, rows, [note])


def _passes(sample: Sample, outcome: str, k: int, size: int) -> Floats:
    """By task number. NaN where a task has too few repeats, or its outcome is unknown."""
    counts = np.bincount(sample["task"], minlength=size)
    won = sample.task_sums(sample[outcome], size)
    defined = (counts >= k) & ~np.isnan(won)
    chances = np.full(size, np.nan)
    chances[defined] = comb(won[defined], k) / comb(counts[defined], k)
    return chances


def _rate(name: str, chances: Floats) -> Row:
    return rate_cells(name, float(chances.sum()), len(chances))
