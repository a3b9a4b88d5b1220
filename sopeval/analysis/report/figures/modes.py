"""Figures that compare modes: their lift, their outcomes and their cost."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter, MaxNLocator, PercentFormatter, StrMethodFormatter

from sopeval.analysis.report.cells import UNDEFINED, show, trials_link
from sopeval.analysis.report.figures.base import (
    GAIN,
    INK,
    LOSS,
    MUTED,
    RULE,
    WIDTH,
    NothingToDraw,
    baseline_of,
    distinct,
    label,
    link,
    list_by_model,
    model_panels,
    models,
    panels,
)
from sopeval.analysis.report.figures.registry import figure_kind
from sopeval.analysis.tables.base import DOMAIN_MEAN, POOLED, Row, Table
from sopeval.analysis.verdict import is_shown

_NO_PAIRS = "No task has a scored trial under both the baseline and another mode."
_KEY = "Lines are 95% intervals. A filled mark is significant at 5% after Holm's correction."


def _scored(table: Table) -> list[Row]:
    if rows := [row for row in table.rows if row["grounded_tsr"] is not None]:
        return rows
    raise NothingToDraw("No mode has scored trials whose expected tools are known.")


def _extent(rows: Sequence[Row]) -> tuple[float, float]:
    """Return axis limits that hold every interval, and zero."""
    ends = [row[name] for row in rows if row["lift"] is not None for name in ("ci_low", "lift", "ci_high")]
    if not ends:
        raise NothingToDraw(_NO_PAIRS)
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
    modes = len({mode for _, mode in comparisons})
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
    known = _scored(tables["summary"])
    known.sort(key=lambda row: (row["model"], row["mode"] != baseline_of(tables)))
    figure, axes, rows = list_by_model(known, spare=0.6)
    shares = [(row["grounded_tsr"], row["ungrounded_rate"], 1 - row["raw_tsr"]) for row in rows.values()]
    for place, (name, fill, ink) in enumerate(_PARTS):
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


@figure_kind(
    "thresholds",
    table="thresholds",
    title="Does the threshold matter?",
    caption=(
        "Grounded TSR as a trial must call more of its expected tools. At 0 it is raw TSR. "
        "A mode's line holds the tasks that it shares with the baseline."
    ),
    order=50,
)
def draw_thresholds(tables: Mapping[str, Table]) -> Figure:
    rows = [row for row in tables["thresholds"].rows if row["lift"] is not None]
    if not rows:
        raise NothingToDraw(_NO_PAIRS)
    baseline = rows[0]["baseline"]
    figure, grid, styles = model_panels(rows, baseline)
    for model, axes in grid.items():
        # Modes that share different tasks with the baseline each have a baseline curve of their own.
        curves: dict[tuple[str, tuple[tuple[float, float], ...]], None] = {}
        for mode in styles:
            if own := [row for row in rows if (row["model"], row["mode"]) == (model, mode)]:
                for name, column in ((baseline, "baseline_tsr"), (mode, "mode_tsr")):
                    curves[name, tuple((row["threshold"], row[column]) for row in own)] = None
        for mode, points in curves:
            colour, marker = styles[mode]
            axes.plot(*zip(*points, strict=True), color=colour, marker=marker, markersize=3.5, linewidth=1.2)
        axes.set(xlim=(-0.05, 1.05))
        axes.set_xticks([0, 0.25, 0.5, 0.75, 1], ["0", ".25", ".5", ".75", "1"])
    figure.supxlabel("threshold: the share of expected tools that must be called", fontsize=8, color=MUTED)
    return figure


_COLUMNS_ACROSS = 12
_NAMES_WIDTH = 1.9  # inches
_CHARACTERS_AN_INCH = 13
_DARK = 0.6


@figure_kind(
    "heat_map",
    table="cells",
    title="Grounded TSR by domain and model",
    caption="The percentage of trials that are correct and adherent. A dash has no scored trial.",
    order=40,
)
def draw_heat_map(tables: Mapping[str, Table]) -> Figure:
    rows = tables["cells"].rows
    if all(row["grounded_tsr"] is None for row in rows):
        raise NothingToDraw("No cell has scored trials whose expected tools are known.")
    names, domains = models(rows), sorted({row["domain"] for row in rows})
    modes = sorted(distinct(row["mode"] for row in rows), key=lambda mode: mode != baseline_of(tables))
    across = min(len(names), 4, max(1, _COLUMNS_ACROSS // len(modes)))
    width = min(WIDTH, _NAMES_WIDTH + across * max(2.0, len(modes)))
    characters = int((width - _NAMES_WIDTH) * _CHARACTERS_AN_INCH / across)
    slanted = len(modes) * (max(map(len, modes)) + 1) > characters
    figure, grid = panels(len(names), across, 0.45 + 0.5 * slanted + 0.22 * len(domains), width=width)
    for axes, model in zip(grid, names, strict=True):
        _heat_panel(axes, [row for row in rows if row["model"] == model], domains, modes)
        axes.set_title(label(names[model], characters), fontsize=7.5)
        axes.set_xticks(range(len(modes)), map(label, modes), color=INK)
        if slanted:
            for tick in axes.get_xticklabels():
                tick.set(rotation=35, horizontalalignment="right", rotation_mode="anchor")
    grid[0].set_yticks(range(len(domains)), map(label, domains))
    grid[0].set_ylim(len(domains) - 0.5, -0.5)
    return figure


def _heat_panel(axes: Axes, rows: Sequence[Row], domains: list[str], modes: list[str]) -> None:
    cells = {(domains.index(row["domain"]), modes.index(row["mode"])): row for row in rows}
    rates = np.full((len(domains), len(modes)), np.nan)
    for y, x in np.ndindex(rates.shape):
        rate = cells[y, x]["grounded_tsr"] if (y, x) in cells else None
        if rate is not None:
            rates[y, x] = rate
        text, dark = (UNDEFINED, False) if rate is None else (f"{100 * rate:.0f}", rate > _DARK)
        axes.text(
            x, y, text, ha="center", va="center_baseline", color="white" if dark else INK, in_layout=False
        )
    edges = [np.arange(count + 1) - 0.5 for count in (len(modes), len(domains))]
    axes.pcolormesh(*edges, rates, cmap="Blues", vmin=-0.05, vmax=1.05, edgecolors="white", linewidth=1)
    for (y, x), row in cells.items():
        link(axes, row, (x - 0.5, y - 0.5), 1, 1)
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)


@figure_kind(
    "cost",
    table="cost",
    title="What it costs",
    caption=(
        "Grounded TSR, with its 95% interval, against the mean cost of a trial. Up and to the left is "
        "better. A model with no known price is drawn against its tokens."
    ),
    order=60,
)
def draw_cost(tables: Mapping[str, Table]) -> Figure:
    scored = _scored(tables["cost"])
    if all(row["cost_usd"] is None and _tokens(row) is None for row in scored):
        raise NothingToDraw("The trials hold neither prices nor token counts.")
    figure, grid, styles = model_panels(scored, baseline_of(tables), sharex=False)
    for model, axes in grid.items():
        _cost_panel(axes, [row for row in scored if row["model"] == model], styles)
    return figure


def _tokens(row: Row) -> float | None:
    counts = row["input_tokens"], row["output_tokens"]
    return None if None in counts else float(sum(counts))


def _cost_panel(axes: Axes, rows: Sequence[Row], styles: Mapping[str, tuple[str, str]]) -> None:
    prices, tokens = [row["cost_usd"] for row in rows], [_tokens(row) for row in rows]
    priced = any(prices) and prices.count(None) <= tokens.count(None)
    costs = prices if priced else tokens
    for row, cost in zip(rows, costs, strict=True):
        if cost is not None:
            colour, marker = styles[row["mode"]]
            axes.plot([cost, cost], [row["grounded_tsr_low"], row["grounded_tsr_high"]], color=colour, lw=1)
            axes.plot(cost, row["grounded_tsr"], marker, color=colour, ms=6, url=trials_link(row), zorder=3)
    unit = "dollars" if priced else "tokens"
    unknown = [row["mode"] for row, cost in zip(rows, costs, strict=True) if cost is None]
    axes.set_xlabel(
        f"{unit} per trial" + (f"\n{label('unknown: ' + ', '.join(unknown), 24)}" if unknown else "")
    )
    axes.set(xlim=(0, 1.15 * max(cost or 0 for cost in costs) or 1))
    axes.xaxis.set_major_locator(MaxNLocator(3))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}") if priced else EngFormatter(sep=""))
