"""Declare figures, draw those that apply to a report, and write them as files."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from matplotlib.figure import Figure

from sopeval.analysis.report.figures.base import NothingToDraw, render, styled
from sopeval.analysis.tables.base import Table
from sopeval.analysis.tables.registry import declared
from sopeval.core.errors import explain_os_error, notice

_MODULES = ("analysis.report.figures.modes", "experiments.horizon.figures", "experiments.knowing.figure")

Draw = Callable[[Mapping[str, Table]], Figure]


@dataclass(frozen=True)
class FigureKind:
    name: str
    table: str
    title: str
    caption: str
    order: int
    draw: Draw


def figure_kind(
    name: str, *, table: str, title: str, caption: str, order: int = 100
) -> Callable[[Draw], FigureKind]:
    """Declare a figure of the named table. Its function may raise NothingToDraw with the reason."""
    return lambda draw: FigureKind(name, table, title, caption, order, draw)


@dataclass(frozen=True)
class Drawing:
    name: str
    title: str
    caption: str
    """Where there is no figure, the reason."""
    figure: Figure | None


def drawings(tables: Mapping[str, Table]) -> Iterator[Drawing]:
    """Yield the figure of each table that has one, in order. Call this inside `styled()`."""
    for kind in sorted(declared(FigureKind, _MODULES), key=lambda kind: (kind.order, kind.name)):
        if kind.table in tables:
            try:
                if not tables[kind.table].readable.rows:
                    raise NothingToDraw(" ".join(tables[kind.table].readable.notes[:1]))
                yield Drawing(kind.name, kind.title, kind.caption, kind.draw(tables))
            except NothingToDraw as reason:
                yield Drawing(kind.name, kind.title, str(reason), None)


def write_figures(tables: Mapping[str, Table], folder: Path) -> list[Path]:
    """Write each figure as SVG and as PDF."""
    written = []
    with styled():
        for drawing in drawings(tables):
            if drawing.figure is None:
                notice(f"No {drawing.name} figure. {drawing.caption}")
                continue
            for artist in drawing.figure.findobj():
                artist.set_url(None)  # links lead to trials, which only the HTML report holds
            for kind in ("svg", "pdf"):
                path, content = folder / f"{drawing.name}.{kind}", render(drawing.figure, kind)
                with explain_os_error(f"--figures: cannot write {path}", "Name another folder."):
                    folder.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(content)
                written.append(path)
    if not written:
        notice(f"No figure applies to these trials, so nothing was written to {folder}.")
    return written
