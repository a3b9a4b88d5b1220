"""Find the figures that apply to a report, draw them, and write them as files."""

import importlib
import pkgutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from matplotlib.figure import Figure

from sopeval.analysis.table import Table
from sopeval.errors import UsageError
from sopeval.report import figures
from sopeval.report.figures.style import NothingToDraw, render, styled
from sopeval.terminal import notice

_LAST = 100


@dataclass(frozen=True)
class Drawing:
    name: str
    title: str
    caption: str
    """Where there is no figure, the reason."""
    figure: Figure | None


def drawings(tables: Mapping[str, Table]) -> Iterator[Drawing]:
    """Each figure whose table is there, by its `ORDER`. Call this inside `styled()`."""
    names = [found.name for found in pkgutil.iter_modules(figures.__path__)]
    modules = {name: importlib.import_module(f"{figures.__name__}.{name}") for name in names}
    for name, module in sorted(modules.items(), key=lambda item: getattr(item[1], "ORDER", _LAST)):
        if getattr(module, "TABLE", None) in tables:
            try:
                if not tables[module.TABLE].rows:
                    raise NothingToDraw(" ".join(tables[module.TABLE].notes[:1]))
                yield Drawing(name, module.TITLE, module.CAPTION, module.draw(tables))
            except NothingToDraw as reason:
                yield Drawing(name, module.TITLE, str(reason), None)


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
                written.append(folder / f"{drawing.name}.{kind}")
                _write(written[-1], render(drawing.figure, kind))
    if not written:
        notice(f"No figure applies to these trials, so nothing was written to {folder}.")
    return written


def _write(path: Path, content: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        raise UsageError(f"--figures: cannot write {path}: {error.strerror}. Name another folder.") from None
