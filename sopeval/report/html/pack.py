"""Pack the trials and their traces, so that the page opens without reading them.

The list of trials is one compressed block. Traces are in many, each of one domain, and the page unpacks a
block only to show one of its trials. Within a block each distinct text stands once, which matters because
every trial repeats its SOP, and deflate looks back only 32 kB.
"""

import base64
import json
import math
import zlib
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from sopeval.analysis.outcomes import scored
from sopeval.analysis.trials import Record, Trials
from sopeval.report.trace.about import conversations_of, facts
from sopeval.report.trace.layout import trace
from sopeval.values import Json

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

    def add(self, label: int, record: Record, folder: Path) -> None:
        conversations = conversations_of(record, folder)
        sections = [
            [
                section.step,
                section.title,
                [self._refer(e.kind, e.title, e.body, e.result, e.mark, e.note) for e in section.events],
            ]
            for section in trace(record, conversations)
        ]
        self.labels.append(label)
        self.traces.append([self._refer(*facts(record)), bool(conversations), sections])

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
    frame = trials.frame
    domains, sources = frame["domain"].to_dict(), frame["source"].to_dict()
    filling: defaultdict[str, _Block] = defaultdict(_Block)
    blocks: list[str] = []
    places: dict[int, tuple[int, int]] = {}

    def close(block: _Block) -> None:
        places.update({label: (len(blocks), place) for place, label in enumerate(block.labels)})
        blocks.append(_encoded({"texts": list(block.texts), "traces": block.traces}))

    for label, record in trials.records(frame):
        filling[domains[label]].add(label, record, Path(sources[label]).parent)
        if filling[domains[label]].full:
            close(filling.pop(domains[label]))
    for block in filling.values():
        close(block)
    columns = {name: [_known(value) for value in frame[name].tolist()] for name in _LISTED}
    columns["outcome"] = _outcomes(frame, threshold)
    columns["place"] = [places[label] for label in frame.index]
    return Packed(_encoded(columns), blocks)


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
    """Base64 cannot close the element that holds it, whatever a model wrote."""
    return base64.b64encode(zlib.compress(json.dumps(value, separators=(",", ":")).encode())).decode()
