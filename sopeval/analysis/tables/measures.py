"""Paired tests of each measure over all domains: `accuracy`, `adherence` and the `bridge`."""

from itertools import pairwise

from sopeval.analysis.compare import (
    LIFT,
    P_HOLM,
    P_VALUE,
    PAIRS,
    Contrast,
    apply_holm_within,
    compare,
    contrasts,
    has_contrast,
    models,
    no_contrast,
)
from sopeval.analysis.tables.base import BASELINE, MODE, MODEL, Column, Row, Table, details, with_interval
from sopeval.analysis.tables.registry import table
from sopeval.analysis.trials import Options, Trials
from sopeval.analysis.verdict import by_construction

# Each adds one thing to the one before it.
_BRIDGE = {
    "plain": "the original SOP",
    "plain-tools": "tool descriptions",
    "prompt": "the RFC 2119 rewrite",
    "mcp": "step delivery",
}
_MEASURE = Column("measure", "measure", "name")
_FIGURES = [
    PAIRS,
    Column("baseline_rate", "baseline", "rate"),
    Column("mode_rate", "this mode", "rate"),
    *LIFT,
    *details(*with_interval("domain_mean", "domain mean", "points"), P_VALUE),
    P_HOLM,
]
_NOTE = "Lift is in points, over the pooled tasks. Holm's correction is over the rows of one measure."


@table("accuracy", applies=has_contrast, order=22)
def accuracy(trials: Trials, options: Options) -> Table:
    rows = _tested(
        contrasts(trials, options), {"raw": "raw", "grounded": "grounded", "ungrounded": "ungrounded"}
    )
    columns = [MODEL, MODE, BASELINE, _MEASURE, *_FIGURES]
    return Table("Raw and grounded accuracy", columns, rows, [_NOTE if rows else no_contrast(options)])


@table("adherence", applies=has_contrast, order=24)
def adherence(trials: Trials, options: Options) -> Table:
    rows = _tested(contrasts(trials, options), {"adherence": "adherent", "strict": "strict"})
    note = (
        "Strict: every expected call succeeded, with the task's arguments, in an order that the SOP allows."
    )
    notes = [note, _NOTE, *by_construction(trials.frame)] if rows else [no_contrast(options)]
    return Table("Adherence", [MODEL, MODE, BASELINE, _MEASURE, *_FIGURES], rows, notes)


@table(
    "bridge",
    applies=lambda t: has_contrast(t) and bool(t.frame["mode"].isin(["plain", "plain-tools"]).any()),
    order=21,
)
def bridge(trials: Trials, options: Options) -> Table:
    rungs = [
        model.contrast(lower, upper)
        for model in models(trials, options.threshold)
        for lower, upper in pairwise(mode for mode in _BRIDGE if mode in model.modes)
    ]
    rows = _tested(rungs, {"raw": "raw", "grounded": "grounded"})
    ladder = ", ".join(f"{mode} ({adds})" for mode, adds in _BRIDGE.items())
    note = f"Each mode is set against the one before it: {ladder}."
    notes = [note, _NOTE if rows else "This needs one model's trials under two of those modes."]
    columns = [MODEL, BASELINE, MODE, _MEASURE, *_FIGURES]
    return Table("Bridge from the original SOP to step delivery", columns, rows, notes)


def _tested(compared: list[Contrast], measures: dict[str, str]) -> list[Row]:
    rows = []
    for contrast in compared:
        for measure, outcome in measures.items():
            pairs = contrast.pairs(outcome)
            row, mean = compare([pairs]), compare(pairs.by_domain(), test=False)
            row |= {"baseline_rate": row.pop("baseline_tsr"), "mode_rate": row.pop("mode_tsr")}
            row |= {"domain_mean": mean["lift"], "domain_mean_low": mean["ci_low"]}
            rows.append(contrast.names | row | {"domain_mean_high": mean["ci_high"], "measure": measure})
    apply_holm_within(rows, "measure")
    return rows
