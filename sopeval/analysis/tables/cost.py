"""Tokens, money and time."""

from sopeval.analysis.options import Options
from sopeval.analysis.outcomes import scored
from sopeval.analysis.registry import table
from sopeval.analysis.table import MODE, MODEL, Column, Table, mean, ratio
from sopeval.analysis.trials import Trials

_MEANS = [
    Column("input_tokens", "input tokens", "number"),
    Column("output_tokens", "output tokens", "number"),
    Column("cost_usd", "cost", "usd"),
    Column("latency_s", "seconds", "number"),
]


@table("cost", order=60)
def cost(trials: Trials, options: Options) -> Table:
    rows = []
    for (model, mode), group in trials.frame.groupby(["model", "mode"]):
        counted = scored(group, options.threshold)
        means = {column.name: mean(counted[column.name]) for column in _MEANS}
        per_grounded = ratio(means["cost_usd"], mean(counted["grounded"]))
        rows.append({"model": model, "mode": mode, **means, "cost_per_grounded": per_grounded})
    columns = [MODEL, MODE, *_MEANS, Column("cost_per_grounded", "cost per grounded", "usd")]
    return Table("Mean cost of a trial", columns, rows, ["A dash is an unknown price or token count."])
