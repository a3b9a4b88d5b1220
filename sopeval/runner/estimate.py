"""Estimate the tokens and cost of a plan's outstanding trials, for `--dry-run`."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from sopeval.core.errors import printable
from sopeval.core.records import Usage
from sopeval.core.store.reader import TRIALS_FILE, read_lines
from sopeval.core.store.writer import RunWriter
from sopeval.models.cost import cost_of
from sopeval.models.registry import known_prices
from sopeval.runner.backends import models_by_label
from sopeval.runner.plan import Plan
from sopeval.runner.progress import usd

_Cell = tuple[str, str]  # domain and mode


@dataclass(frozen=True)
class _TrialUsage:
    """The tokens and cost of one trial."""

    input_tokens: float
    output_tokens: float
    cost_usd: float | None = None


@dataclass(frozen=True)
class Estimate:
    model: str
    trials: int
    input_tokens: int
    output_tokens: int
    cost_usd: float | None
    measured: int
    """How many of the trials are estimated from similar ones in the folder."""


async def estimate(plan: Plan, folder: Path) -> list[Estimate]:
    """Return an estimate for each model, without calling one or changing the folder."""
    models_by_label(plan)
    with RunWriter(folder, plan.manifest()) as writer:
        finished = writer.finished
    measured = _measured(folder)
    rehearsed = {
        cell: _mean([_TrialUsage(*tokens) for tokens in await plan.rehearse(*cell)])
        for cell in dict.fromkeys((key.domain, key.mode) for key in plan.keys(plan.models[0].label))
    }
    estimates = []
    for model in plan.models:
        cells = Counter((key.domain, key.mode) for key in plan.keys(model.label) if key not in finished)
        prices = known_prices(model)
        uses = [
            (count, measured.get((model.label, cell)) or rehearsed[cell]) for cell, count in cells.items()
        ]
        costs = []
        for count, use in uses:
            usage = Usage(input_tokens=round(use.input_tokens), output_tokens=round(use.output_tokens))
            cost = cost_of(usage, prices) if use.cost_usd is None and prices else use.cost_usd
            costs.append(None if cost is None else count * cost)
        sent = round(sum(count * use.input_tokens for count, use in uses))
        written = round(sum(count * use.output_tokens for count, use in uses))
        known = sum(count for cell, count in cells.items() if (model.label, cell) in measured)
        estimates.append(Estimate(model.label, cells.total(), sent, written, _total(costs), known))
    return estimates


def as_text(estimates: Sequence[Estimate], size_flag: str) -> str:
    """Return the estimates as a table with notes. `size_flag` is the flag that makes the batch smaller."""
    total = Estimate(
        "total",
        sum(each.trials for each in estimates),
        sum(each.input_tokens for each in estimates),
        sum(each.output_tokens for each in estimates),
        _total([each.cost_usd for each in estimates]),
        sum(each.measured for each in estimates),
    )
    rows = [["model", "trials", "input tokens", "output tokens", "cost"]]
    for each in [*estimates, total] if len(estimates) > 1 else estimates:
        counts = (f"{count:,}" for count in (each.trials, each.input_tokens, each.output_tokens))
        cost = "unknown" if each.cost_usd is None else usd(each.cost_usd)
        rows.append([printable(each.model), *counts, cost])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
    lines += ["", f"{total.trials:,} trials to run. Tokens and cost are estimates."]
    if total.measured:
        lines.append(f"{total.measured:,} go by the same model, domain and mode in the run folder.")
    if total.measured < total.trials:
        lines.append(
            f"{total.trials - total.measured:,} go by a scripted run with no reasoning or wasted turn, "
            f"so expect more.\nFor a closer figure, first run with {size_flag} 2 into the same --out."
        )
    if total.cost_usd is None:
        lines.append("Where the cost is unknown, give --price IN,OUT, or `prices` in the config file.")
    return "\n".join(lines) + "\n"


def _total(costs: Sequence[float | None]) -> float | None:
    return None if None in costs else sum(cost or 0.0 for cost in costs)


def _mean(uses: Sequence[_TrialUsage]) -> _TrialUsage:
    cost = _total([use.cost_usd for use in uses])
    sent, written = fmean(use.input_tokens for use in uses), fmean(use.output_tokens for use in uses)
    return _TrialUsage(sent, written, None if cost is None else cost / len(uses))


def _measured(folder: Path) -> dict[tuple[str, _Cell], _TrialUsage]:
    """Return the mean usage of the folder's trials, by model and cell."""
    found: defaultdict[tuple[str, _Cell], list[_TrialUsage]] = defaultdict(list)
    path = folder / TRIALS_FILE
    for _, record in read_lines(path) if path.is_file() else ():
        usage = record.get("usage") or {}
        sent, written = usage.get("input_tokens"), usage.get("output_tokens")
        if record["status"] != "error" and sent is not None and written is not None:
            use = _TrialUsage(sent, written, record.get("cost_usd"))
            found[record["model"], (record["domain"], record["mode"])].append(use)
    return {key: _mean(uses) for key, uses in found.items()}
