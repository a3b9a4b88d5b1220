"""How each mode's trials divide into grounded, ungrounded and wrong."""

from collections.abc import Mapping

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from sopeval.analysis.report.cells import show
from sopeval.analysis.report.figures.base import (
    GAIN,
    INK,
    RULE,
    NothingToDraw,
    baseline_of,
    link,
    list_by_model,
)
from sopeval.analysis.report.figures.registry import figure_kind
from sopeval.analysis.tables.base import Row, Table

_PARTS = (("grounded", GAIN, "white"), ("ungrounded", "#f0b95a", INK), ("wrong", RULE, INK))
_NARROWEST_LABELLED = 0.09


@figure_kind(
    "outcomes",
    table="summary",
    title="Right answers, and how they were reached",
    caption="An ungrounded answer is correct, but came without the tool calls that the SOP asks for.",
    order=20,
)
def draw_outcomes(tables: Mapping[str, Table]) -> Figure:
    known = [row for row in tables["summary"].rows if row["grounded_tsr"] is not None]
    if not known:
        raise NothingToDraw("No mode has scored trials whose expected tools are known.")
    known.sort(key=lambda row: (row["model"], row["mode"] != baseline_of(tables)))
    figure, axes, rows = list_by_model(known, spare=0.6)
    for place, (name, fill, ink) in enumerate(_PARTS):
        shares = [_shares(row) for row in rows.values()]
        widths, starts = [parts[place] for parts in shares], [sum(parts[:place]) for parts in shares]
        bars = axes.barh(list(rows), widths, left=starts, height=0.78, color=fill, label=name)
        texts = [show(width, "rate") if width >= _NARROWEST_LABELLED else "" for width in widths]
        axes.bar_label(bars, texts, label_type="center", color=ink, fontsize=7.5)
    for y, row in rows.items():
        link(axes, row, (0, y - 0.5), 1, 1)
    axes.set_xlim(0, 1)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside upper right", ncols=len(_PARTS))
    return figure


def _shares(row: Row) -> list[float]:
    return [row["grounded_tsr"], row["ungrounded_rate"], 1 - row["raw_tsr"]]
