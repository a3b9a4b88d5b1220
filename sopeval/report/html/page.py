"""Put the page together from its template, styles, scripts, figures and trials."""

import base64
import hashlib
from importlib.resources import files

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup
from matplotlib.figure import Figure

from sopeval.analysis.causes import CAUSES
from sopeval.analysis.strict import MISSES
from sopeval.analysis.table import DOMAIN_MEAN, POOLED
from sopeval.report.build import Report, build_tables
from sopeval.report.cells import interval, show
from sopeval.report.figures.export import drawings
from sopeval.report.figures.style import render, styled
from sopeval.report.html.pack import pack
from sopeval.report.links import trials_link
from sopeval.terminal import printable
from sopeval.version import __version__

_SCRIPTS = ("dom.js", "store.js", "trials.js", "trace.js", "main.js")
# Their figures are always in the page, or else the reason why they cannot be.
_DRAWN = ("summary", "cells", "lift", "thresholds", "cost")


def html_report(report: Report) -> str:
    frame, options = report.trials.frame, report.options
    script = "\n".join(map(_asset, _SCRIPTS))
    lacking = [name for name in _DRAWN if name not in report.tables and not frame.empty]
    tables = report.tables | (build_tables(report.trials, lacking, options) if lacking else {})
    with styled():
        figures = [(drawing, _inline(drawing.figure)) for drawing in drawings(tables)]
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "show": show,
        "interval": interval,
        "printable": printable,
        "trials_link": trials_link,
    }
    modes = set(frame["mode"])
    environment.tests["about_a_mode"] = lambda line: line.partition(": ")[0] in modes
    page = environment.from_string(_asset("page.html")).render(
        report=report,
        counts={"trial": len(frame)} | {name: frame[name].nunique() for name in ("model", "domain", "mode")},
        models=set(frame["model"]),
        modes=modes,
        pooled=(POOLED, DOMAIN_MEAN),
        figures=figures,
        packed=pack(report.trials, options.threshold),
        settings={
            "baseline": options.baseline,
            "threshold": options.threshold,
            "causes": {**MISSES, **CAUSES},
        },
        style=Markup(_asset("page.css")),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        version=__version__,
    )
    return page.encode("ascii", "xmlcharrefreplace").decode()  # so that stdout's encoding cannot harm it


def _asset(name: str) -> str:
    return files("sopeval.report.html").joinpath(name).read_text(encoding="utf-8")


def _inline(figure: Figure | None) -> Markup | None:
    """A figure as an element. matplotlib has escaped its text."""
    if figure is None:
        return None
    svg = render(figure, "svg").decode()
    return Markup(svg[svg.index("<svg") :].replace(' target="_blank">', ">"))
