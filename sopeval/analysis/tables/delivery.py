"""Where the lift of `mcp` over `prompt` comes from: presentation, instructions or enforcement."""

import pandas as pd

from sopeval.analysis.outcomes import scored
from sopeval.analysis.stats import lift_interval, paired_p_value
from sopeval.analysis.tables.base import MODEL, Column, Row, Table, with_interval
from sopeval.analysis.tables.registry import table
from sopeval.analysis.trials import Options, Trials

_NEEDED = ["prompt", "chunked", "prompt-meta", "mcp"]
# Each part, as a weighted sum of the modes' grounded success on one task.
_PARTS = {
    "presentation": {"chunked": 1, "prompt": -1},
    "instructions": {"prompt-meta": 1, "prompt": -1},
    "enforcement": {"mcp": 1, "chunked": -1, "prompt-meta": -1, "prompt": 1},
    "total": {"mcp": 1, "prompt": -1},
}
_COLUMNS = [
    MODEL,
    Column("part", "part", "name"),
    Column("contrast", "measured as", "text"),
    Column("pairs", "tasks", "count"),
    *with_interval("lift", "lift", "points", ("ci_low", "ci_high")),
    Column("p_value", "p", "p"),
]


def _has_ablations(trials: Trials) -> bool:
    return any(set(_NEEDED) <= set(modes) for _, modes in trials.frame.groupby("model")["mode"])


@table("delivery", applies=_has_ablations, main=True, order=25)
def delivery(trials: Trials, options: Options) -> Table:
    rows = []
    for model, own in scored(trials.frame, options.threshold).groupby("model"):
        means = own.groupby(["domain", "task_id", "mode"])["grounded"].mean().unstack("mode")
        tasks = means.reindex(columns=_NEEDED).dropna()
        if not tasks.empty:
            rows += [{"model": model, "part": part} | _part(tasks, part) for part in _PARTS]
    notes = [
        "The three parts add up to the total, on the tasks that have all four modes. Enforcement is the "
        "remainder, so it also holds any interaction of the other two. The p-values are not corrected."
    ]
    lacking = f"The split needs one model's trials of the same tasks under {', '.join(_NEEDED)}."
    return Table("Parts of the mcp lift", _COLUMNS, rows, notes if rows else [lacking])


def _part(tasks: pd.DataFrame, part: str) -> Row:
    weights = _PARTS[part]
    changes = tasks[list(weights)].to_numpy(dtype=float) @ list(weights.values())
    reach = len(weights) / 2  # the largest change on one task; the interval is for changes of at most 1
    low, high = lift_interval([changes / reach])
    terms = (f"{'+' if weight > 0 else '-'} {mode}" for mode, weight in weights.items())
    return {
        "contrast": " ".join(terms).removeprefix("+ "),
        "pairs": len(changes),
        "lift": float(changes.mean()),
        "ci_low": low * reach,
        "ci_high": high * reach,
        "p_value": paired_p_value(changes),
    }
