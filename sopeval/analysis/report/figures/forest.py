"""The marks of a forest plot, which both figures of lifts use."""

from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator

from sopeval.analysis.report.figures.base import GAIN, INK, LOSS, MUTED, NothingToDraw, link
from sopeval.analysis.tables.base import Row
from sopeval.analysis.verdict import is_shown

KEY = "Lines are 95% intervals. A filled mark is significant at 5% after Holm's correction."


def extent(rows: Sequence[Row]) -> tuple[float, float]:
    """Limits that hold every interval, and zero."""
    ends = [row[name] for row in rows if row["lift"] is not None for name in ("ci_low", "lift", "ci_high")]
    if not ends:
        raise NothingToDraw("No task has a scored trial under both the baseline and another mode.")
    low, high = min(0, *ends), max(0, *ends)
    margin = max(0.06 * (high - low), 0.01)
    return low - margin, high + margin


def plot(axes: Axes, rows: Mapping[int, Row], limits: tuple[float, float], ticks: int) -> None:
    """Draw each row at its height."""
    axes.axvline(0, color=INK, linewidth=0.8)
    axes.set_xlim(limits)
    axes.xaxis.set_major_locator(MaxNLocator(ticks, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: f"{100 * x:+.3g}" if abs(x) > 1e-9 else "0"))
    axes.grid(axis="x")
    axes.spines["left"].set_visible(False)
    axes.tick_params(axis="y", length=0)
    for y, row in rows.items():
        if row["lift"] is None:
            axes.text(0, y, "  no pairs", color=MUTED, va="center")
        else:
            clear = is_shown(row)
            colour = MUTED if not clear else GAIN if row["lift"] > 0 else LOSS
            axes.plot([row["ci_low"], row["ci_high"]], [y, y], color=colour, linewidth=1.4)
            axes.plot(row["lift"], y, "o", color=colour, markerfacecolor=colour if clear else "white", ms=5)
        link(axes, row, (limits[0], y - 0.5), limits[1] - limits[0], 1)
