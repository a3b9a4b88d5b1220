"""What a majority vote at each turn does to a running sum."""

from collections.abc import Mapping

from matplotlib.figure import Figure

from sopeval.analysis.report.figures.registry import figure_kind
from sopeval.analysis.tables.base import Row, Table
from sopeval.experiments.horizon.figure_lines import remedy_figure


@figure_kind(
    "horizon_vote",
    table="vote",
    title="Does voting help?",
    caption="Accuracy when each turn's answer is the commonest of several replies. Intervals are 95%.",
    order=202,
)
def draw_horizon_vote(tables: Mapping[str, Table]) -> Figure:
    return remedy_figure(tables, "vote", "votes", _name)


def _name(row: Row) -> str:
    return "one reply" if row["votes"] == 1 else f"{row['votes']} votes"
