"""Figures of each mode's outcomes: overall, by adherence threshold, and by domain."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from sopeval.analysis.report.cells import UNDEFINED, show
from sopeval.analysis.report.figures.base import (
    GAIN,
    INK,
    MUTED,
    RULE,
    WIDTH,
    NothingToDraw,
    baseline_of,
    distinct,
    label,
    link,
    list_by_model,
    mode_legend,
    mode_styles,
    model_panels,
    models,
    panels,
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
        raise NothingToDraw("No task has a scored trial under both the baseline and another mode.")
    baseline = rows[0]["baseline"]
    styles = mode_styles((row["mode"] for row in rows), baseline)
    figure, grid = model_panels(rows, styles)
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
        axes.set(xlim=(-0.05, 1.05), ylim=(-0.03, 1.03))
        axes.set_xticks([0, 0.25, 0.5, 0.75, 1], ["0", ".25", ".5", ".75", "1"])
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(axis="y")
    figure.supxlabel("threshold: the share of expected tools that must be called", fontsize=8, color=MUTED)
    mode_legend(figure, styles)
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
        _panel(axes, [row for row in rows if row["model"] == model], domains, modes)
        axes.set_title(label(names[model], characters), fontsize=7.5)
        axes.set_xticks(range(len(modes)), map(label, modes), color=INK)
        if slanted:
            for tick in axes.get_xticklabels():
                tick.set(rotation=35, horizontalalignment="right", rotation_mode="anchor")
    grid[0].set_yticks(range(len(domains)), map(label, domains))
    grid[0].set_ylim(len(domains) - 0.5, -0.5)
    return figure


def _panel(axes: Axes, rows: Sequence[Row], domains: list[str], modes: list[str]) -> None:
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
