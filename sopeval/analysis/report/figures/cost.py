"""Plot a trial's cost against grounded TSR, with a panel for each model."""

from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter, StrMethodFormatter

from sopeval.analysis.report.cells import trials_link
from sopeval.analysis.report.figures.base import (
    NothingToDraw,
    baseline_of,
    label,
    mode_legend,
    mode_styles,
    model_panels,
)
from sopeval.analysis.report.figures.registry import figure_kind
from sopeval.analysis.tables.base import Row, Table


@figure_kind(
    "cost",
    table="cost",
    title="What it costs",
    caption=(
        "Grounded TSR, with its 95% interval, against the mean cost of a trial. Up and to the left is "
        "better. A model with no known price is drawn against its tokens."
    ),
    order=60,
)
def draw_cost(tables: Mapping[str, Table]) -> Figure:
    scored = [row for row in tables["cost"].rows if row["grounded_tsr"] is not None]
    if not scored:
        raise NothingToDraw("No mode has scored trials whose expected tools are known.")
    if all(row["cost_usd"] is None and _tokens(row) is None for row in scored):
        raise NothingToDraw("The trials hold neither prices nor token counts.")
    styles = mode_styles((row["mode"] for row in scored), baseline_of(tables))
    figure, grid = model_panels(scored, styles, sharex=False)
    for model, axes in grid.items():
        _panel(axes, [row for row in scored if row["model"] == model], styles)
    mode_legend(figure, styles)
    return figure


def _tokens(row: Row) -> float | None:
    counts = row["input_tokens"], row["output_tokens"]
    return None if None in counts else float(sum(counts))


def _panel(axes: Axes, rows: Sequence[Row], styles: Mapping[str, tuple[str, str]]) -> None:
    prices, tokens = [row["cost_usd"] for row in rows], [_tokens(row) for row in rows]
    priced = any(prices) and prices.count(None) <= tokens.count(None)
    costs = prices if priced else tokens
    for row, cost in zip(rows, costs, strict=True):
        if cost is not None:
            colour, marker = styles[row["mode"]]
            axes.plot([cost, cost], [row["grounded_tsr_low"], row["grounded_tsr_high"]], color=colour, lw=1)
            axes.plot(cost, row["grounded_tsr"], marker, color=colour, ms=6, url=trials_link(row), zorder=3)
    unit = "dollars" if priced else "tokens"
    unknown = [row["mode"] for row, cost in zip(rows, costs, strict=True) if cost is None]
    axes.set_xlabel(
        f"{unit} per trial" + (f"\n{label('unknown: ' + ', '.join(unknown), 24)}" if unknown else "")
    )
    axes.set(xlim=(0, 1.15 * max(cost or 0 for cost in costs) or 1), ylim=(-0.03, 1.03))
    axes.xaxis.set_major_locator(MaxNLocator(3))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}") if priced else EngFormatter(sep=""))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="y")
