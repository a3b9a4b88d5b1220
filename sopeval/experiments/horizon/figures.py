"""Figures of the long-horizon experiments: line charts with a row of panels for each model."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle

import numpy as np
from matplotlib import ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.transforms import offset_copy

from sopeval.analysis.report.figures.base import (
    COLOURS,
    MARKERS,
    MUTED,
    WIDTH,
    NothingToDraw,
    distinct,
    is_narrow,
    label,
    new_figure,
)
from sopeval.analysis.report.figures.registry import figure_kind
from sopeval.analysis.tables.base import Row, Table
from sopeval.experiments.horizon.tables_one_turn import PASS_MARK

_MOST_ROWS = 16
_MOST_MARKERS = 12


@dataclass(frozen=True)
class Series:
    """The table rows that form one line of a chart, and its style."""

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
        if marker:
            nudged = offset_copy(axes.transData, axes.get_figure(root=True), self.nudge, 0, "points")
            for artist in drawn:
                artist.set_transform(nudged)

    def _values(self, name: str) -> list[float]:
        return [np.nan if row[name] is None else row[name] for row in self.rows]


class Chart:
    """A grid of line charts, with a row of `across` panels for each model and `subtitle`.

    `line` names the series that a table row belongs to.
    """

    def __init__(
        self,
        rows: Sequence[Row],
        across: int,
        line: Callable[[Row], str],
        subtitle: Callable[[Row], str] = lambda _: "",
    ) -> None:
        def title(row: Row) -> str:
            return f"{model_name(row, 32 if is_narrow() else 60)}\n{label(subtitle(row))}".strip()

        titles, names = distinct(map(title, rows)), distinct(map(line, rows))
        if not titles:
            raise NothingToDraw("No trial has been scored.")
        if len(titles) > _MOST_ROWS:
            raise NothingToDraw(f"It would take {len(titles)} rows of panels. See the table.")
        shape = (len(titles) * across, 1) if is_narrow() else (len(titles), across)
        self.figure: Figure = new_figure(WIDTH if across > 1 else 0.65 * WIDTH, 2.3 * shape[0] + 0.4)
        self._grid = self.figure.subplots(*shape, squeeze=False).reshape(len(titles), across)
        styles = dict(zip(names, zip(cycle(COLOURS), cycle(MARKERS)), strict=False))
        self.lines: list[Series] = []
        for heading, axes in zip(titles, self._grid, strict=True):
            axes[0].set_title(heading)
            for place, (name, style) in enumerate(styles.items()):
                if own := [row for row in rows if (title(row), line(row)) == (heading, name)]:
                    self.lines.append(Series(list(axes), own, *style, 2.5 * (place - (len(styles) - 1) / 2)))
        keys = [
            Line2D([], [], color=colour, marker=marker, markersize=4) for colour, marker in styles.values()
        ]
        columns, characters = (2, 16) if is_narrow() else (3, 28)
        texts = [label(name, characters) for name in names]
        self.figure.legend(keys, texts, loc="outside lower center", ncols=columns)

    def panels(self, panel: int, x: str, y: str) -> Iterator[Axes]:
        """Label one column of panels, and yield them."""
        for axes in self._grid[:, panel]:
            axes.set(xlabel=x, ylabel=y)
            axes.grid(axis="y")
            yield axes

    def plot_rate(self, panel: int, x: str, y: str, x_label: str, y_label: str = "") -> list[Axes]:
        """Draw every series' rate `y` against `x` in one column of panels, and return those panels."""
        for line in self.lines:
            line.plot(panel, x, y)
        found = list(self.panels(panel, x_label, y_label or y.replace("_", " ")))
        for axes in found:
            axes.set_ylim(-0.03, 1.03)
            axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
        return found

    def plot_by_step(self, columns: Sequence[str]) -> None:
        """Draw each of these rates against the step, in a column of panels of its own."""
        for panel, column in enumerate(columns):
            for axes in self.plot_rate(panel, "step", column, "step"):
                axes.locator_params("x", nbins=6, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1)


def model_name(row: Row, width: int = 60) -> str:
    name, gap = label(row["model"], width), "\n" if is_narrow() else " "
    return f"{name}{gap}(scripted, not a model)" if row.get("scripted") else name


def _log_x(axes: Axes, values: Sequence[int]) -> None:
    """Make the x axis logarithmic, with a tick at each value that is not too near the one before."""
    ticks, gap = [min(values)], (max(values) / min(values)) ** (1 / 10)
    for value in sorted(set(values))[1:]:
        if value >= ticks[-1] * gap:
            ticks.append(value)
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
    axes.xaxis.set_minor_locator(ticker.NullLocator())


def _setting_label(row: Row) -> str:
    keys = row["keys_per_turn"]
    text = "1 key a turn" if keys == 1 else f"{keys} keys a turn"
    return f"{text}, with working" if row["prompt"] == "cot" else text


def _curves(tables: Mapping[str, Table], *varied: str) -> list[Row]:
    """Return the rows of `horizon_curve` that differ from the baseline only in `varied`."""
    if "horizon_curve" not in tables:
        raise NothingToDraw("It needs the table horizon_curve.")
    plain = {name: value for name, value in (("window", None), ("votes", 1)) if name not in varied}
    return [row for row in tables["horizon_curve"].rows if plain.items() <= row.items()]


def _mitigation_figure(
    tables: Mapping[str, Table], name: str, varied: str, line: Callable[[Row], str]
) -> Figure:
    """Draw turn and task accuracy by length, with a line for each value of `varied`."""
    tried = {(row["model"], _setting_label(row)) for row in tables[name].rows}
    rows = [row for row in _curves(tables, varied) if (row["model"], _setting_label(row)) in tried]
    chart = Chart(rows, 2, line, _setting_label)
    chart.plot_by_step(["turn_accuracy", "task_accuracy"])
    return chart.figure


@figure_kind(
    "horizon",
    table="horizon",
    title="How long it keeps a running sum",
    caption=(
        "The horizon is where task accuracy falls through the dotted line. Intervals are 95%. The "
        "dashed line is what a constant turn accuracy predicts. Above one key a turn, step accuracy "
        "is inferred."
    ),
    order=200,
)
def draw_horizon(tables: Mapping[str, Table]) -> Figure:
    rows = _curves(tables)
    columns = ["step_accuracy", "task_accuracy"]
    if any(row["keys_per_turn"] > 1 for row in rows):
        columns.insert(1, "turn_accuracy")
    chart = Chart(rows, len(columns), _setting_label)
    chart.plot_by_step(columns)
    for line in chart.lines:
        line.plot(-1, "step", "predicted_task_accuracy", dashed=True)
        line.axes[-1].axhline(0.5, color=MUTED, linewidth=0.7, linestyle=":")
    return chart.figure


@figure_kind(
    "horizon_window",
    table="window",
    title="Does a shorter history help?",
    caption="Accuracy when the model sees only its latest turns. Intervals are 95%.",
    order=201,
)
def draw_horizon_window(tables: Mapping[str, Table]) -> Figure:
    return _mitigation_figure(tables, "window", "window", _window_label)


def _window_label(row: Row) -> str:
    return "whole history" if row["window"] is None else f"window of {row['window']}"


@figure_kind(
    "horizon_vote",
    table="vote",
    title="Does voting help?",
    caption="Accuracy when each turn's answer is the commonest of several replies. Intervals are 95%.",
    order=202,
)
def draw_horizon_vote(tables: Mapping[str, Table]) -> Figure:
    return _mitigation_figure(tables, "vote", "votes", _votes_label)


def _votes_label(row: Row) -> str:
    return "one reply" if row["votes"] == 1 else f"{row['votes']} votes"


@figure_kind(
    "horizon_self_conditioning",
    table="self_conditioning",
    title="Do errors breed errors?",
    caption=(
        "A falling line is self-conditioning. Turn 1 has no history, so its gap to the clean history is "
        "the cost of a long context alone. Intervals are 95%."
    ),
    order=210,
)
def draw_horizon_self_conditioning(tables: Mapping[str, Table]) -> Figure:
    rows = tables["self_conditioning"].rows
    chart = Chart(rows, 1, lambda row: f"turn {row['turn']}", _setting_label)
    for axes in chart.plot_rate(0, "error_rate", "turn_accuracy", "wrong turns in the history"):
        axes.set_xticks([0, 0.25, 0.5, 0.75, 1])
        axes.xaxis.set_major_formatter(ticker.PercentFormatter(1))
    return chart.figure


_PROMPTS = {"direct": "answer only", "cot": "with working"}


@figure_kind(
    "horizon_single_turn",
    table="single_turn_probes",
    title="How much it can do in one turn",
    caption="Each point is a probe of the search, and the dotted line is the pass mark. Intervals are 95%.",
    order=220,
)
def draw_horizon_single_turn(tables: Mapping[str, Table]) -> Figure:
    rows = [row for row in tables["single_turn_probes"].rows if row["samples"]]
    chart = Chart(rows, 1, lambda row: _PROMPTS[row["prompt"]])
    for axes in chart.plot_rate(0, "keys", "accuracy", "keys in the turn"):
        axes.axhline(PASS_MARK, color=MUTED, linewidth=0.7, linestyle=":")
        _log_x(axes, [row["keys"] for row in rows])
    return chart.figure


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
    chart = Chart(rows, 2 if counted else 1, lambda row: row["mode"], _branching_label)
    lengths = [row["steps"] for row in rows]
    for axes in chart.plot_rate(0, "steps", "grounded_tsr", "steps in the SOP", "grounded TSR"):
        axes.axhline(0.5, color=MUTED, linewidth=0.7, linestyle=":")
        _log_x(axes, lengths)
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
        axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if high < 100 * low else (1,)))
        axes.yaxis.set_major_formatter(ticker.EngFormatter(sep=""))
        axes.yaxis.set_minor_formatter(ticker.NullFormatter())
        _log_x(axes, lengths)
    return chart.figure


def _branching_label(row: Row) -> str:
    return f"{row['branching']:.0%} of steps fork" if row["branching"] else ""


@figure_kind(
    "horizon_selection",
    table="selection",
    title="What repeats buy",
    caption="Each point is a number of repeats. Up and to the left is better. Intervals are 95%.",
    order=250,
)
def draw_horizon_selection(tables: Mapping[str, Table]) -> Figure:
    rows = [row for row in tables["selection"].rows if row["tokens"] is not None]
    if not rows:
        raise NothingToDraw("The trials have no token counts.")
    chart = Chart(rows, 1, lambda row: row["method"], lambda row: row["mode"])
    for axes in chart.plot_rate(0, "tokens", "accuracy", "tokens for a task"):
        axes.set_xlim(left=0)
        axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    return chart.figure
