"""Grounded TSR as adherence times accuracy among adherent trials, and each factor's part in a lift."""

from sopeval.analysis.compare import Contrast, models
from sopeval.analysis.consistency import NO_ADHERENT
from sopeval.analysis.tables.base import (
    ERRORS,
    MODE,
    MODEL,
    TRIALS,
    Column,
    Row,
    Table,
    details,
    rate_columns,
)
from sopeval.analysis.tables.registry import table
from sopeval.analysis.trials import Options, Trials

_NO_PARTS = "the row is the baseline, or one of the two modes has no adherent trial on a shared task"
_COLUMNS = [
    *(MODEL, MODE, *details(TRIALS, ERRORS)),
    *rate_columns("adherence", "adherence"),
    *rate_columns("acc_given_adherent", "x right if adherent", NO_ADHERENT),
    *rate_columns("grounded_tsr", "= grounded TSR"),
    Column("lift_from_adherence", "lift from adherence", "points", undefined=_NO_PARTS),
    Column("lift_from_accuracy", "lift from accuracy", "points", undefined=_NO_PARTS),
]


@table("decomposition", order=48)
def decomposition(trials: Trials, options: Options) -> Table:
    rows = []
    for model in models(trials, options.threshold):
        parts = {contrast.mode_name: _parts(contrast) for contrast in model.against(options.baseline)}
        for mode, sample in model.modes.items():
            rows.append(
                {"model": model.name, "mode": mode, "lift_from_adherence": None, "lift_from_accuracy": None}
                | sample.counts
                | sample.rate("adherence", sample["adherent"])
                | sample.rate("acc_given_adherent", sample["grounded"], among=sample["adherent"])
                | sample.rate("grounded_tsr", sample["grounded"])
                | parts.get(mode, {})
            )
    note = (
        f"The two parts, in points, add up to the pooled lift over {options.baseline}. Accuracy among "
        "adherent trials may fall merely because a mode makes the hard tasks adherent too."
    )
    return Table("Decomposition of grounded TSR", _COLUMNS, rows, [note])


def _parts(contrast: Contrast) -> Row:
    """Each factor's change, times the other factor's mean over the two modes."""
    adherent, grounded = contrast.pairs("adherent"), contrast.pairs("grounded")
    if not (adherent.baseline.any() and adherent.mode.any()):
        return {}
    before, after = float(adherent.baseline.mean()), float(adherent.mode.mean())
    right_before, right_after = float(grounded.baseline.mean()) / before, float(grounded.mode.mean()) / after
    return {
        "lift_from_adherence": (after - before) * (right_before + right_after) / 2,
        "lift_from_accuracy": (right_after - right_before) * (before + after) / 2,
    }
