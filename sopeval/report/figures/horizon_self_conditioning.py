"""Accuracy at one turn against the share of errors in its history."""

from collections.abc import Mapping

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from sopeval.analysis.table import Table
from sopeval.report.figures.horizon_lines import Chart, setting

TITLE = "Do errors breed errors?"
CAPTION = (
    "A falling line is self-conditioning. Turn 1 has no history, so its gap to the clean history is the cost "
    "of a long context alone. Intervals are 95%."
)
TABLE = "self_conditioning"
ORDER = 210


def draw(tables: Mapping[str, Table]) -> Figure:
    rows = tables[TABLE].rows
    chart = Chart(rows, 1, lambda row: f"turn {row['turn']}", setting)
    for line in chart.lines:
        line.plot(0, "error_rate", "turn_accuracy")
    for axes in chart.rate_panels(0, "wrong turns in the history", "turn accuracy"):
        axes.set_xticks([0, 0.25, 0.5, 0.75, 1])
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    return chart.figure
