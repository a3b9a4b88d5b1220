"""What a sliding context window does to a running sum."""

from collections.abc import Mapping

from matplotlib.figure import Figure

from sopeval.analysis.table import Row, Table
from sopeval.report.figures.horizon_lines import remedy_figure

TITLE = "Does a shorter history help?"
CAPTION = "Accuracy when the model sees only its latest turns. Intervals are 95%."
TABLE = "window"
ORDER = 201


def draw(tables: Mapping[str, Table]) -> Figure:
    return remedy_figure(tables, TABLE, "window", _name)


def _name(row: Row) -> str:
    return "whole history" if row["window"] is None else f"window of {row['window']}"
