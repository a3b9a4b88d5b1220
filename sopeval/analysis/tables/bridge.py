"""The table that climbs from the original SOP to step delivery, one change at a time."""

from itertools import pairwise

from sopeval.analysis.compare import has_contrast, models
from sopeval.analysis.tables.base import BASELINE, MODE, MODEL, Table
from sopeval.analysis.tables.lift import FIGURES, HOLM_NOTE, MEASURE, tested_rows
from sopeval.analysis.tables.registry import table
from sopeval.analysis.trials import Options, Trials

# Each adds one thing to the one before it.
_BRIDGE = {
    "plain": "the original SOP",
    "plain-tools": "tool descriptions",
    "prompt": "the RFC 2119 rewrite",
    "mcp": "step delivery",
}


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
    rows = tested_rows(rungs, {"raw": "raw", "grounded": "grounded"})
    ladder = ", ".join(f"{mode} ({adds})" for mode, adds in _BRIDGE.items())
    note = f"Each mode is set against the one before it: {ladder}."
    notes = [note, HOLM_NOTE if rows else "This needs one model's trials under two of those modes."]
    columns = [MODEL, BASELINE, MODE, MEASURE, *FIGURES]
    return Table("Bridge from the original SOP to step delivery", columns, rows, notes)
