"""Step, turn and task accuracy against the length of a running sum."""

from collections.abc import Mapping

from matplotlib.figure import Figure

from sopeval.analysis.table import Table
from sopeval.report.figures.horizon_lines import Chart, curves, setting, whole_x
from sopeval.report.figures.style import MUTED

TITLE = "How long it keeps a running sum"
CAPTION = (
    "The horizon is where task accuracy falls through the dotted line. Intervals are 95%. The "
    "dashed line is what a constant turn accuracy predicts. Above one key a turn, step accuracy is inferred."
)
TABLE = "horizon"
ORDER = 200


def draw(tables: Mapping[str, Table]) -> Figure:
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
