"""The arrangements of axes that figures share."""

import math
from collections.abc import Iterable, Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sopeval.analysis.table import Row
from sopeval.report.figures.style import LONGEST_NAME, WIDTH, NothingToDraw, label, models

_NARROW = 4.2
_MOST_PANELS = 48


def new_figure(width: float, height: float) -> Figure:
    return Figure(figsize=(width, height), layout="constrained")


def panels(
    count: int, across: int, height: float, *, width: float = WIDTH, sharex: bool = True
) -> tuple[Figure, list[Axes]]:
    """Small multiples on one y scale, at most `across` in a row, each `height` inches tall."""
    if count > _MOST_PANELS:
        raise NothingToDraw(f"It would take {count} panels, and {_MOST_PANELS} is the limit. See the table.")
    rows = math.ceil(count / across)
    across = math.ceil(count / rows)
    figure = new_figure(width, rows * height + 0.4)
    grid: list[Axes] = list(figure.subplots(rows, across, sharex=sharex, sharey=True, squeeze=False).flat)
    for spare in grid[count:]:
        spare.remove()
    for axes in grid[:count]:
        axes.tick_params(labelbottom=True)
    return figure, grid[:count]


def model_panels(
    rows: Iterable[Row], styles: Mapping[str, tuple[str, str]], *, sharex: bool = True
) -> tuple[Figure, dict[str, Axes]]:
    """A titled panel of grounded TSR for each model."""
    names = models(rows)
    figure, grid = panels(len(names), 4, 2.3, width=_width_for(len(names), styles), sharex=sharex)
    for axes, name in zip(grid, names.values(), strict=True):
        axes.set_title(label(name, min(48, 80 // min(4, len(grid)))), fontsize=7.5)
    grid[0].set_ylabel("grounded TSR")
    return figure, dict(zip(names, grid, strict=True))


def list_by_model(rows: Sequence[Row], spare: float) -> tuple[Figure, Axes, dict[int, Row]]:
    """Axes with a line for each row's mode under its model's name, and the rows by their height."""
    headings: dict[int, str] = {}
    placed: dict[int, Row] = {}
    for model, name in models(rows).items():
        headings[len(headings) + len(placed)] = name
        for row in (row for row in rows if row["model"] == model):
            placed[len(headings) + len(placed)] = row
    figure = new_figure(WIDTH, spare + 0.22 * (len(headings) + len(placed)))
    axes = figure.subplots()
    axes.set_yticks(list(placed), [label(row["mode"]) for row in placed.values()])
    axes.set_ylim(len(headings) + len(placed) - 0.4, -0.4)
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    for y, name in headings.items():
        axes.text(
            0,
            y,
            label(name, LONGEST_NAME),
            transform=axes.get_yaxis_transform(),
            va="center",
            weight="bold",
            bbox={"facecolor": "white", "linewidth": 0, "pad": 1},
            in_layout=False,
        )
    return figure, axes, placed


def _width_for(panel_count: int, modes: Mapping[str, tuple[str, str]]) -> float:
    """One panel is drawn narrow, unless the legend of its modes needs the room."""
    return _NARROW if panel_count == 1 and sum(len(mode) + 8 for mode in modes) < 56 else WIDTH
