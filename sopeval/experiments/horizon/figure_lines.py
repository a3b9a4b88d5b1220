"""What the figures of the long-horizon experiments share: a row of panels for each model, and lines."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, NullLocator, PercentFormatter
from matplotlib.transforms import offset_copy

from sopeval.analysis.report.figures.base import (
    COLOURS,
    MARKERS,
    WIDTH,
    NothingToDraw,
    distinct,
    label,
    new_figure,
)
from sopeval.analysis.tables.base import Row, Table

_MOST_ROWS = 16
_MOST_MARKERS = 12


@dataclass(frozen=True)
class Line:
    axes: Sequence[Axes]
    """The row of panels that it belongs in."""
    rows: list[Row]
    colour: str
    marker: str
    nudge: float
    """Points to the right, so that lines with equal values do not hide each other."""

    def plot(self, panel: int, x: str, y: str, *, dashed: bool = False) -> None:
        """Draw a column against another, with its interval if the table has one."""
        axes, xs, ys = self.axes[panel], self._values(x), self._values(y)
        marker = "" if dashed or len(xs) > _MOST_MARKERS else self.marker
        style = "--" if dashed else "-"
        drawn: list[Artist] = [*axes.plot(xs, ys, color=self.colour, marker=marker, ms=3.5, lw=1.2, ls=style)]
        if f"{y}_low" in self.rows[0]:
            low, high = self._values(f"{y}_low"), self._values(f"{y}_high")
            if marker:
                drawn.append(axes.vlines(xs, low, high, color=self.colour, alpha=0.35, linewidth=1))
            else:
                axes.fill_between(xs, low, high, color=self.colour, alpha=0.12, linewidth=0)
        for artist in drawn if marker else ():
            artist.set_transform(
                offset_copy(axes.transData, axes.get_figure(root=True), self.nudge, 0, "points")
            )

    def _values(self, name: str) -> list[float]:
        return [np.nan if row[name] is None else row[name] for row in self.rows]


class Chart:
    """A table's row goes on the line that `line` names, in the panels of its model and `subtitle`."""

    def __init__(
        self,
        rows: Sequence[Row],
        across: int,
        line: Callable[[Row], str],
        subtitle: Callable[[Row], str] = lambda _: "",
    ) -> None:
        def title(row: Row) -> str:
            return f"{model_name(row)}\n{label(subtitle(row))}".strip()

        titles, names = distinct(map(title, rows)), distinct(map(line, rows))
        if not titles:
            raise NothingToDraw("No trial has been scored.")
        if len(titles) > _MOST_ROWS:
            raise NothingToDraw(f"It would take {len(titles)} rows of panels. See the table.")
        self.figure: Figure = new_figure(WIDTH if across > 1 else 0.65 * WIDTH, 2.3 * len(titles) + 0.4)
        self._grid = self.figure.subplots(len(titles), across, squeeze=False)
        styles = dict(zip(names, zip(cycle(COLOURS), cycle(MARKERS)), strict=False))
        self.lines: list[Line] = []
        for heading, axes in zip(titles, self._grid, strict=True):
            axes[0].set_title(heading)
            for place, (name, style) in enumerate(styles.items()):
                if own := [row for row in rows if (title(row), line(row)) == (heading, name)]:
                    self.lines.append(Line(list(axes), own, *style, 2.5 * (place - (len(styles) - 1) / 2)))
        keys = [
            Line2D([], [], color=colour, marker=marker, markersize=4) for colour, marker in styles.values()
        ]
        self.figure.legend(keys, [label(name, 28) for name in names], loc="outside lower center", ncols=3)

    def panels(self, panel: int, x: str, y: str) -> Iterator[Axes]:
        for axes in self._grid[:, panel]:
            axes.set(xlabel=x, ylabel=y)
            axes.grid(axis="y")
            yield axes

    def rate_panels(self, panel: int, x: str, y: str) -> list[Axes]:
        found = list(self.panels(panel, x, y))
        for axes in found:
            axes.set_ylim(-0.03, 1.03)
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        return found


def model_name(row: Row, width: int = 60) -> str:
    return label(row["model"], width) + " (scripted, not a model)" * bool(row.get("scripted"))


def whole_x(axes: Axes) -> None:
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))


def log_x(axes: Axes, values: Sequence[int]) -> None:
    """Label the values that were tried, but none that would run into the one before."""
    ticks, gap = [min(values)], (max(values) / min(values)) ** (1 / 10)
    for value in sorted(set(values))[1:]:
        if value >= ticks[-1] * gap:
            ticks.append(value)
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())


def setting(row: Row) -> str:
    keys = row["keys_per_turn"]
    return f"{keys} key{'s' * (keys > 1)} a turn" + (", with working" if row["prompt"] == "cot" else "")


def curves(tables: Mapping[str, Table], *varied: str) -> list[Row]:
    """The rows of `horizon_curve` that differ from the plain task in nothing but `varied`."""
    if "horizon_curve" not in tables:
        raise NothingToDraw("It needs the table horizon_curve.")
    plain = {name: value for name, value in (("window", None), ("votes", 1)) if name not in varied}
    return [row for row in tables["horizon_curve"].rows if plain.items() <= row.items()]


def remedy_figure(tables: Mapping[str, Table], name: str, varied: str, line: Callable[[Row], str]) -> Figure:
    """Turn and task accuracy by length, with a line for each value of a remedy."""
    tried = {(row["model"], setting(row)) for row in tables[name].rows}
    chart = Chart(
        [row for row in curves(tables, varied) if (row["model"], setting(row)) in tried], 2, line, setting
    )
    for panel, column in enumerate(("turn_accuracy", "task_accuracy")):
        for each in chart.lines:
            each.plot(panel, "step", column)
        for axes in chart.rate_panels(panel, "step", column.replace("_", " ")):
            whole_x(axes)
    return chart.figure
