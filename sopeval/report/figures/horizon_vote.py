"""What a majority vote at each turn does to a running sum."""

from collections.abc import Mapping

from matplotlib.figure import Figure

from sopeval.analysis.table import Row, Table
from sopeval.report.figures.horizon_lines import remedy_figure

TITLE = "Does voting help?"
CAPTION = "Accuracy when each turn's answer is the commonest of several replies. Intervals are 95%."
TABLE = "vote"
ORDER = 202


def draw(tables: Mapping[str, Table]) -> Figure:
    return remedy_figure(tables, TABLE, "votes", _name)


def _name(row: Row) -> str:
    return "one reply" if row["votes"] == 1 else f"{row['votes']} votes"
