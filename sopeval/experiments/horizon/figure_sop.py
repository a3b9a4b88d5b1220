"""Grounded TSR and input tokens against the length of a generated SOP."""

from collections.abc import Mapping

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

from sopeval.analysis.report.figures.base import MUTED
from sopeval.analysis.report.figures.registry import figure_kind
from sopeval.analysis.tables.base import Row, Table
from sopeval.experiments.horizon.figure_lines import Chart, log_x


@figure_kind(
    "horizon_sop",
    table="sop_length",
    title="How long an SOP each mode can carry",
    caption=(
        "A mode's horizon is where its grounded TSR falls through the dotted line. Intervals are 95%. "
        "Tokens and steps are on logarithmic axes, so linear growth runs parallel to the grey line."
    ),
    order=230,
)
def draw_horizon_sop(tables: Mapping[str, Table]) -> Figure:
    rows = [row for row in tables["sop_length"].rows if row["trials"]]
    counted = [row for row in rows if row["input_tokens"]]
    chart = Chart(rows, 2 if counted else 1, lambda row: row["mode"], _forks)
    lengths = [row["steps"] for row in rows]
    for line in chart.lines:
        line.plot(0, "steps", "grounded_tsr")
    for axes in chart.rate_panels(0, "steps in the SOP", "grounded TSR"):
        axes.axhline(0.5, color=MUTED, linewidth=0.7, linestyle=":")
        log_x(axes, lengths)
    if not counted:
        return chart.figure
    for line in chart.lines:
        line.plot(1, "steps", "input_tokens")
    ends, per_step = (min(lengths), max(lengths)), 0.6 * min(r["input_tokens"] / r["steps"] for r in counted)
    for axes in chart.panels(1, "steps in the SOP", "input tokens in a trial"):
        axes.plot(ends, [per_step * steps for steps in ends], color=MUTED, linewidth=0.6)
        corner = (ends[1], per_step * ends[1])
        axes.annotate("linear", corner, (0, -14), textcoords="offset points", ha="right", color=MUTED)
        axes.set_yscale("log")
        low, high = axes.get_ylim()
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 100 * low else (1,)))
        axes.yaxis.set_major_formatter(EngFormatter(sep=""))
        axes.yaxis.set_minor_formatter(NullFormatter())
        log_x(axes, lengths)
    return chart.figure


def _forks(row: Row) -> str:
    return f"{row['branching']:.0%} of steps fork" if row["branching"] else ""
