"""Step, turn and task accuracy against the length of a running sum."""

from collections.abc import Mapping

from matplotlib.figure import Figure

from sopeval.analysis.report.figures.base import MUTED
from sopeval.analysis.report.figures.registry import figure_kind
from sopeval.analysis.tables.base import Table
from sopeval.experiments.horizon.figure_lines import Chart, curves, setting, whole_x


@figure_kind(
    "horizon",
    table="horizon",
    title="How long it keeps a running sum",
    caption=(
        "The horizon is where task accuracy falls through the dotted line. Intervals are 95%. The "
        "dashed line is what a constant turn accuracy predicts. Above one key a turn, step accuracy "
        "is inferred."
    ),
    order=200,
)
def draw_horizon(tables: Mapping[str, Table]) -> Figure:
    rows = curves(tables)
    several = any(row["keys_per_turn"] > 1 for row in rows)
    columns = ["step_accuracy", *(["turn_accuracy"] if several else []), "task_accuracy"]
    chart = Chart(rows, len(columns), setting)
    for panel, column in enumerate(columns):
        for line in chart.lines:
            line.plot(panel, "step", column)
        for axes in chart.rate_panels(panel, "step", column.replace("_", " ")):
            whole_x(axes)
    for line in chart.lines:
        line.plot(-1, "step", "predicted_task_accuracy", dashed=True)
        line.axes[-1].axhline(0.5, color=MUTED, linewidth=0.7, linestyle=":")
    return chart.figure
