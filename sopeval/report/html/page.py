"""Put the page together from its template, styles, scripts, figures and trials."""

import base64
import hashlib
from importlib.resources import files

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup
from matplotlib.figure import Figure

from sopeval.analysis.causes import CAUSES
from sopeval.analysis.strict import MISSES
from sopeval.report.build import Report
from sopeval.report.cells import interval, show
from sopeval.report.figures.export import drawings
from sopeval.report.figures.style import render, styled
from sopeval.report.html.pack import pack
from sopeval.report.links import trials_link
from sopeval.terminal import printable
from sopeval.version import __version__

_SCRIPTS = ("dom.js", "store.js", "trials.js", "trace.js", "main.js")


def html_report(report: Report) -> str:
    frame = report.trials.frame
    script = "\n".join(map(_asset, _SCRIPTS))
    with styled():
        figures = [(drawing, _inline(drawing.figure)) for drawing in drawings(report.tables)]
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "show": show,
        "interval": interval,
        "printable": printable,
        "trials_link": trials_link,
    }
    return environment.from_string(_asset("page.html")).render(
        report=report,
        counts={"trial": len(frame)} | {name: frame[name].nunique() for name in ("model", "domain", "mode")},
        models=set(frame["model"]),
        figures=figures,
        packed=pack(report.trials, report.options.threshold),
        settings={"baseline": report.options.baseline, "causes": MISSES | CAUSES},
        style=Markup(_asset("page.css")),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        version=__version__,
    )


def _asset(name: str) -> str:
    return files("sopeval.report.html").joinpath(name).read_text(encoding="utf-8")


def _inline(figure: Figure | None) -> Markup | None:
    """A figure as an element. matplotlib has escaped its text."""
    if figure is None:
        return None
    svg = render(figure, "svg").decode()
    return Markup(svg[svg.index("<svg") :].replace(' target="_blank">', ">"))
