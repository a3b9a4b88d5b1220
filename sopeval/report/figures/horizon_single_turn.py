"""Each probe of the search for the most keys summed in one turn."""

from collections.abc import Mapping

from matplotlib.figure import Figure

from sopeval.analysis.horizon.search import PASS_MARK
from sopeval.analysis.table import Table
from sopeval.report.figures.horizon_lines import Chart, log_x
from sopeval.report.figures.style import MUTED

TITLE = "How much it can do in one turn"
CAPTION = "Each point is a probe of the search, and the dotted line is the pass mark. Intervals are 95%."
TABLE = "single_turn_probes"
ORDER = 220
_PROMPTS = {"direct": "answer only", "cot": "with working"}


def draw(tables: Mapping[str, Table]) -> Figure:
    rows = [row for row in tables[TABLE].rows if row["samples"]]
    chart = Chart(rows, 1, lambda row: _PROMPTS[row["prompt"]])
    for line in chart.lines:
        line.plot(0, "keys", "accuracy")
    for axes in chart.rate_panels(0, "keys in the turn", "accuracy"):
        axes.axhline(PASS_MARK, color=MUTED, linewidth=0.7, linestyle=":")
        log_x(axes, [row["keys"] for row in rows])
    return chart.figure
