"""A forest plot of each mode's lift, over all domains."""

from collections.abc import Mapping

from matplotlib.figure import Figure

from sopeval.analysis.report.cells import show
from sopeval.analysis.report.figures import forest
from sopeval.analysis.report.figures.base import label, list_by_model
from sopeval.analysis.report.figures.registry import figure_kind
from sopeval.analysis.tables.base import POOLED, Row, Table


@figure_kind(
    "lift",
    table="lift",
    title="What each mode gains",
    caption=f"Lift in grounded TSR over the baseline, on the tasks that ran in both modes. {forest.KEY}",
    order=10,
)
def draw_lift(tables: Mapping[str, Table]) -> Figure:
    pooled = [row for row in tables["lift"].rows if row["domain"] == POOLED]
    limits = forest.extent(pooled)
    figure, axes, rows = list_by_model(pooled, spare=0.55)
    forest.plot(axes, rows, limits, ticks=8)
    for y, row in rows.items():
        axes.annotate(_figures(row), (1.02, y), xycoords=("axes fraction", "data"), va="center")
    axes.set_xlabel(f"lift over {label(pooled[0]['baseline'])}, in points")
    return figure


def _figures(row: Row) -> str:
    lift, low, high = (show(row[name], "points") for name in ("lift", "ci_low", "ci_high"))
    return lift if row["lift"] is None else f"{lift} [{low}, {high}]  n = {row['pairs']:,}"
