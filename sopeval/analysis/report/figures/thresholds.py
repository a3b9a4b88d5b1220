"""How each mode's grounded TSR falls as adherence is made stricter."""

from collections.abc import Mapping

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from sopeval.analysis.report.figures.base import MUTED, NothingToDraw, mode_legend, mode_styles, model_panels
from sopeval.analysis.report.figures.registry import figure_kind
from sopeval.analysis.tables.base import Table


@figure_kind(
    "thresholds",
    table="thresholds",
    title="Does the threshold matter?",
    caption=(
        "Grounded TSR as a trial must call more of its expected tools. At 0 it is raw TSR. "
        "A mode's line holds the tasks that it shares with the baseline."
    ),
    order=50,
)
def draw_thresholds(tables: Mapping[str, Table]) -> Figure:
    rows = [row for row in tables["thresholds"].rows if row["lift"] is not None]
    if not rows:
        raise NothingToDraw("No task has a scored trial under both the baseline and another mode.")
    baseline = rows[0]["baseline"]
    styles = mode_styles((row["mode"] for row in rows), baseline)
    figure, grid = model_panels(rows, styles)
    for model, axes in grid.items():
        # Modes that share different tasks with the baseline each have a baseline curve of their own.
        curves: dict[tuple[str, tuple[tuple[float, float], ...]], None] = {}
        for mode in styles:
            if own := [row for row in rows if (row["model"], row["mode"]) == (model, mode)]:
                for name, column in ((baseline, "baseline_tsr"), (mode, "mode_tsr")):
                    curves[name, tuple((row["threshold"], row[column]) for row in own)] = None
        for mode, points in curves:
            colour, marker = styles[mode]
            axes.plot(*zip(*points, strict=True), color=colour, marker=marker, markersize=3.5, linewidth=1.2)
        axes.set(xlim=(-0.05, 1.05), ylim=(-0.03, 1.03))
        axes.set_xticks([0, 0.25, 0.5, 0.75, 1], ["0", ".25", ".5", ".75", "1"])
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(axis="y")
    figure.supxlabel("threshold: the share of expected tools that must be called", fontsize=8, color=MUTED)
    mode_legend(figure, styles)
    return figure
