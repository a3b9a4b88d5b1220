"""Accuracy at one turn against the share of errors in its history."""

from collections.abc import Mapping

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from sopeval.analysis.report.figures.registry import figure_kind
from sopeval.analysis.tables.base import Table
from sopeval.experiments.horizon.figure_lines import Chart, setting


@figure_kind(
    "horizon_self_conditioning",
    table="self_conditioning",
    title="Do errors breed errors?",
    caption=(
        "A falling line is self-conditioning. Turn 1 has no history, so its gap to the clean history is "
        "the cost of a long context alone. Intervals are 95%."
    ),
    order=210,
)
def draw_horizon_self_conditioning(tables: Mapping[str, Table]) -> Figure:
    rows = tables["self_conditioning"].rows
    chart = Chart(rows, 1, lambda row: f"turn {row['turn']}", setting)
    for line in chart.lines:
        line.plot(0, "error_rate", "turn_accuracy")
    for axes in chart.rate_panels(0, "wrong turns in the history", "turn accuracy"):
        axes.set_xticks([0, 0.25, 0.5, 0.75, 1])
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    return chart.figure
