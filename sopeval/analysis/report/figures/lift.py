"""Forest plots of each mode's lift, pooled and by domain."""

from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from sopeval.analysis.report.cells import show
from sopeval.analysis.report.figures.base import (
    GAIN,
    INK,
    LOSS,
    MUTED,
    NothingToDraw,
    distinct,
    label,
    link,
    list_by_model,
    models,
    panels,
)
from sopeval.analysis.report.figures.registry import figure_kind
from sopeval.analysis.tables.base import DOMAIN_MEAN, POOLED, Row, Table
from sopeval.analysis.verdict import is_shown

_KEY = "Lines are 95% intervals. A filled mark is significant at 5% after Holm's correction."


def _extent(rows: Sequence[Row]) -> tuple[float, float]:
    """Return axis limits that hold every interval, and zero."""
    ends = [row[name] for row in rows if row["lift"] is not None for name in ("ci_low", "lift", "ci_high")]
    if not ends:
        raise NothingToDraw("No task has a scored trial under both the baseline and another mode.")
    low, high = min(0, *ends), max(0, *ends)
    margin = max(0.06 * (high - low), 0.01)
    return low - margin, high + margin


def _plot(axes: Axes, rows: Mapping[int, Row], limits: tuple[float, float], ticks: int) -> None:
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


@figure_kind(
    "lift",
    table="lift",
    title="What each mode gains",
    caption=f"Lift in grounded TSR over the baseline, on the tasks that ran in both modes. {_KEY}",
    order=10,
)
def draw_lift(tables: Mapping[str, Table]) -> Figure:
    pooled = [row for row in tables["lift"].rows if row["domain"] == POOLED]
    limits = _extent(pooled)
    figure, axes, rows = list_by_model(pooled, spare=0.55)
    _plot(axes, rows, limits, ticks=8)
    for y, row in rows.items():
        axes.annotate(_figures(row), (1.02, y), xycoords=("axes fraction", "data"), va="center")
    axes.set_xlabel(f"lift over {label(pooled[0]['baseline'])}, in points")
    return figure


def _figures(row: Row) -> str:
    lift, low, high = (show(row[name], "points") for name in ("lift", "ci_low", "ci_high"))
    return lift if row["lift"] is None else f"{lift} [{low}, {high}]  n = {row['pairs']:,}"


@figure_kind(
    "lift_by_domain",
    table="lift",
    title="Where it gains",
    caption=f"The lift in each domain, and the mean of the domains. {_KEY}",
    order=30,
)
def draw_lift_by_domain(tables: Mapping[str, Table]) -> Figure:
    rows = [row for row in tables["lift"].rows if row["domain"] != POOLED]
    limits = _extent(rows)
    domains = sorted({row["domain"] for row in rows} - {DOMAIN_MEAN})
    if len(domains) == 1:
        raise NothingToDraw("There is one domain, so its lift is the pooled one.")
    heights = {domain: y for y, domain in enumerate([*domains, DOMAIN_MEAN])}
    comparisons = list(dict.fromkeys((row["model"], row["mode"]) for row in rows))
    modes = len(distinct(mode for _, mode in comparisons))
    across = 3 if modes % 3 == 0 else 4  # so that a row tends to hold one model
    names = models(rows)
    figure, grid = panels(len(comparisons), across, 0.75 + 0.17 * len(heights))
    for axes, (model, mode) in zip(grid, comparisons, strict=True):
        own = {heights[row["domain"]]: row for row in rows if (row["model"], row["mode"]) == (model, mode)}
        axes.axhline(len(domains) - 0.5, color=MUTED, linewidth=0.4)
        _plot(axes, own, limits, ticks=5)
        width = 68 // min(across, len(grid))
        axes.set_title(f"{label(names[model], width)}\n{label(mode, width)}", fontsize=7.5)
    grid[0].set_yticks(range(len(heights)), [*map(label, domains), "mean of domains"])
    grid[0].set_ylim(len(heights) - 0.4, -0.6)
    figure.supxlabel(f"lift over {label(rows[0]['baseline'])}, in points", fontsize=8, color=MUTED)
    return figure
