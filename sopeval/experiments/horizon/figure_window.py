"""What a sliding context window does to a running sum."""

from collections.abc import Mapping

from matplotlib.figure import Figure

from sopeval.analysis.report.figures.registry import figure_kind
from sopeval.analysis.tables.base import Row, Table
from sopeval.experiments.horizon.figure_lines import remedy_figure


@figure_kind(
    "horizon_window",
    table="window",
    title="Does a shorter history help?",
    caption="Accuracy when the model sees only its latest turns. Intervals are 95%.",
    order=201,
)
def draw_horizon_window(tables: Mapping[str, Table]) -> Figure:
    return remedy_figure(tables, "window", "window", _name)


def _name(row: Row) -> str:
    return "whole history" if row["window"] is None else f"window of {row['window']}"
