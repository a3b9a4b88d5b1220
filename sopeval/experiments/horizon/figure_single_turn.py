"""Each probe of the search for the most keys summed in one turn."""

from collections.abc import Mapping

from matplotlib.figure import Figure

from sopeval.analysis.report.figures.base import MUTED
from sopeval.analysis.report.figures.registry import figure_kind
from sopeval.analysis.tables.base import Table
from sopeval.experiments.horizon.figure_lines import Chart, log_x
from sopeval.experiments.horizon.search import PASS_MARK

_PROMPTS = {"direct": "answer only", "cot": "with working"}


@figure_kind(
    "horizon_single_turn",
    table="single_turn_probes",
    title="How much it can do in one turn",
    caption="Each point is a probe of the search, and the dotted line is the pass mark. Intervals are 95%.",
    order=220,
)
def draw_horizon_single_turn(tables: Mapping[str, Table]) -> Figure:
    rows = [row for row in tables["single_turn_probes"].rows if row["samples"]]
    chart = Chart(rows, 1, lambda row: _PROMPTS[row["prompt"]])
    for line in chart.lines:
        line.plot(0, "keys", "accuracy")
    for axes in chart.rate_panels(0, "keys in the turn", "accuracy"):
        axes.axhline(PASS_MARK, color=MUTED, linewidth=0.7, linestyle=":")
        log_x(axes, [row["keys"] for row in rows])
    return chart.figure
