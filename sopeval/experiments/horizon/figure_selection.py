"""Accuracy against tokens, for each way of choosing among repeats."""

from collections.abc import Mapping

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from sopeval.analysis.report.figures.base import NothingToDraw
from sopeval.analysis.report.figures.registry import figure_kind
from sopeval.analysis.tables.base import Table
from sopeval.experiments.horizon.figure_lines import Chart


@figure_kind(
    "horizon_selection",
    table="selection",
    title="What repeats buy",
    caption="Each point is a number of repeats. Up and to the left is better. Intervals are 95%.",
    order=250,
)
def draw_horizon_selection(tables: Mapping[str, Table]) -> Figure:
    rows = [row for row in tables["selection"].rows if row["tokens"] is not None]
    if not rows:
        raise NothingToDraw("The trials have no token counts.")
    chart = Chart(rows, 1, lambda row: row["method"], lambda row: row["mode"])
    for line in chart.lines:
        line.plot(0, "tokens", "accuracy")
    for axes in chart.rate_panels(0, "tokens for a task", "accuracy"):
        axes.set_xlim(left=0)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return chart.figure
