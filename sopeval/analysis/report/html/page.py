"""Put the page together from its template, styles, scripts, figures and trials."""

import base64
import hashlib
import json
import math
import zlib
from collections import defaultdict
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path

import pandas as pd
from jinja2 import Environment, StrictUndefined
from markupsafe import Markup
from matplotlib.figure import Figure

from sopeval.analysis.outcomes import scored
from sopeval.analysis.report.build import Report, build_tables
from sopeval.analysis.report.cells import interval, show, trials_link
from sopeval.analysis.report.figures.base import render, styled
from sopeval.analysis.report.figures.registry import drawings
from sopeval.analysis.report.trace import Section, facts, trace
from sopeval.analysis.report.twin_view import Highlights, differences, highlights
from sopeval.analysis.rows import CAUSES
from sopeval.analysis.tables.base import DOMAIN_MEAN, POOLED
from sopeval.analysis.trials import Trials
from sopeval.core.errors import printable
from sopeval.core.records import Trial, TrialKey
from sopeval.core.store.reader import find_transcript
from sopeval.core.values import Json
from sopeval.sop.conformance import MISSES
from sopeval.version import __version__

_SCRIPTS = ("dom.js", "store.js", "trials.js", "trace.js", "main.js")
# Their figures are always in the page, or else the reason why they cannot be.
_DRAWN = ("summary", "matched", "cells", "lift", "thresholds", "cost")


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
    return files("sopeval.analysis.report.html").joinpath(name).read_text(encoding="utf-8")


def _inline(figure: Figure | None) -> Markup | None:
    """Return a figure as an SVG element. matplotlib has escaped its text."""
    if figure is None:
        return None
    svg = render(figure, "svg").decode()
    return Markup(svg[svg.index("<svg") :].replace(' target="_blank">', ">"))


_BLOCK_TRIALS = 200
_BLOCK_CHARACTERS = 2_000_000
_LISTED = [
    "model",
    "domain",
    "task_id",
    "mode",
    "repeat",
    "status",
    "coverage",
    "path",
    "cause",
    "strict_miss",
    "twin_of",
]


@dataclass(frozen=True)
class Packed:
    listing: str
    blocks: list[str]


@dataclass
class _Block:
    labels: list[int] = field(default_factory=list)
    traces: list[Json] = field(default_factory=list)
    texts: dict[str, int] = field(default_factory=dict)
    characters: int = 0

    def add(self, label: int, trial: Trial, folder: Path) -> list[Section]:
        """Store a trial's trace, and return it."""
        transcript = find_transcript(trial, folder)
        conversations = transcript.conversations if transcript else []
        traced = trace(trial, conversations)
        sections = [
            [
                section.step,
                section.title,
                [self._refer(e.kind, e.title, e.body, e.result, e.mark, e.note) for e in section.events],
            ]
            for section in traced
        ]
        self.labels.append(label)
        self.traces.append([self._refer(*facts(trial)), bool(conversations), sections])
        return traced

    @property
    def full(self) -> bool:
        return len(self.labels) >= _BLOCK_TRIALS or self.characters >= _BLOCK_CHARACTERS

    def _refer(self, *texts: str) -> list[int]:
        for text in texts:
            if text not in self.texts:
                self.texts[text] = len(self.texts)
                self.characters += len(text)
        return [self.texts[text] for text in texts]


def pack(trials: Trials, threshold: float) -> Packed:
    """Return the list of trials and their traces, in blocks that the page unpacks only when one is opened."""
    frame = pd.concat([trials.frame, trials.twins], ignore_index=True) if len(trials.twins) else trials.frame
    originals = _originals(frame)
    paired = {*originals, *originals.values()}
    compared: dict[int, Highlights] = {}
    domains, sources = frame["domain"].to_dict(), frame["source"].to_dict()
    filling: defaultdict[str, _Block] = defaultdict(_Block)
    blocks: list[str] = []
    places: dict[int, tuple[int, int]] = {}

    def close(block: _Block) -> None:
        places.update({label: (len(blocks), place) for place, label in enumerate(block.labels)})
        blocks.append(_encoded({"texts": list(block.texts), "traces": block.traces}))

    for label, trial in trials.typed(frame):
        sections = filling[domains[label]].add(label, trial, Path(sources[label]).parent)
        if label in paired:
            compared[label] = highlights(trial, sections)
        if filling[domains[label]].full:
            close(filling.pop(domains[label]))
    for block in filling.values():
        close(block)
    columns = {name: [_known(value) for value in frame[name].tolist()] for name in _LISTED}
    columns["outcome"] = _outcomes(frame, threshold)
    columns["place"] = [places[label] for label in frame.index]
    columns["original"] = [originals.get(label) for label in frame.index]
    rows = {twin: differences(compared[task], compared[twin]) for twin, task in originals.items()}
    columns["differences"] = [rows.get(label) for label in frame.index]
    return Packed(_encoded(columns), blocks)


def _originals(frame: pd.DataFrame) -> dict[int, int]:
    """Return the label of the original's trial, by that of each twin's."""
    labelled = frame[[*TrialKey._fields, "twin_of"]].assign(label=frame.index)
    twins = labelled.dropna(subset="twin_of")
    if twins.empty:
        return {}
    pairs = twins.assign(task_id=twins["twin_of"]).merge(labelled, on=list(TrialKey._fields))
    return dict(zip(pairs["label_x"].tolist(), pairs["label_y"].tolist(), strict=True))


def _outcomes(frame: pd.DataFrame, threshold: float) -> list[str]:
    counted = scored(frame, threshold)
    outcomes = pd.Series("error", index=frame.index)
    outcomes[counted.index] = "wrong"
    # A correct trial is neither grounded nor ungrounded where its expected tools are unknown.
    for column, name in (("raw", "correct"), ("grounded", "grounded"), ("ungrounded", "ungrounded")):
        outcomes[counted.index[counted[column] == 1]] = name
    return outcomes.tolist()


def _known(value: Json) -> Json:
    return None if isinstance(value, float) and math.isnan(value) else value


def _encoded(value: Json) -> str:
    """Return compressed JSON as base64, which cannot close its element whatever a model wrote."""
    return base64.b64encode(zlib.compress(json.dumps(value, separators=(",", ":")).encode())).decode()
