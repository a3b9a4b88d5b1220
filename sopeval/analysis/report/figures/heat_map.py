"""Grounded TSR by domain and model, with a column for each mode."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sopeval.analysis.report.cells import UNDEFINED
from sopeval.analysis.report.figures.base import (
    INK,
    WIDTH,
    NothingToDraw,
    baseline_of,
    distinct,
    label,
    link,
    models,
    panels,
)
from sopeval.analysis.report.figures.registry import figure_kind
from sopeval.analysis.tables.base import Row, Table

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
