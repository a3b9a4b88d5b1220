"""Rows and traces are the same however many processes make them."""

import base64
import json
import sys
import zlib
from pathlib import Path

import pytest

import sopeval
from sopeval.analysis import reading
from sopeval.analysis.report.html import pack
from sopeval.core import cores
from tests.support.runs import assert_refused, trial, write_trials


def packed(trials):
    with pack.packing(trials, 0.5) as wait:
        return wait()


def unpacked(packed):
    """Return the list's columns, with each trial's trace in words in place of its place."""
    listing, *blocks = (
        json.loads(zlib.decompress(base64.b64decode(x))) for x in (packed.listing, *packed.blocks)
    )
    traces = []
    for block, place in listing.pop("place"):
        texts, (facts, _, sections) = blocks[block]["texts"], blocks[block]["traces"][place]
        events = [(title, [texts[n] for n in fields]) for _, title, fields in sections]
        traces.append(([texts[n] for n in facts], events))
    return listing, traces, packed.transcripts


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux traces in several processes")
def test_several_processes_trace_as_one_does(monkeypatch):
    domains = ["dangerous_goods", "order_fulfillment"]
    trials = sopeval.run("run", models="reference", domains=domains, limit=3, twins=True, floors=False)
    alone = packed(trials)
    monkeypatch.setattr(pack, "_TRIALS_A_CORE", 5)
    monkeypatch.setattr(cores, "usable_cores", lambda: 3)
    shared = packed(trials)
    assert len(shared.blocks) > len(alone.blocks)
    assert unpacked(shared) == unpacked(alone) and any(unpacked(shared)[0]["differences"])


def test_half_a_surrogate_pair_is_packed():
    assert json.loads(zlib.decompress(base64.b64decode(pack.encoded(["caf\udce9"])))) == ["caf\udce9"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reads in several processes")
def test_several_processes_read_as_one_does(monkeypatch, cli):
    answered = {"expected": {"x": "yes"}, "answer": {"x": "Yes"}, "correct": False}
    records = [trial(n, tool_troubles={"a": "crashed"} if n < 2 else {}, **answered) for n in range(20)]
    records += [trial(0, called="a"), trial(0, experiment="sums", measures={"turns": 3})]
    path = Path(write_trials(records))
    path.write_text(path.read_text() + '{"model": "cut sh')
    alone = sopeval.load_trials(path, rescore=True)
    monkeypatch.setattr(reading, "_LINES_A_CORE", 5)
    monkeypatch.setattr(cores, "usable_cores", lambda: 3)
    shared = sopeval.load_trials(path, rescore=True)
    assert len(reading._parts(path)) == 3
    assert shared.frame.equals(alone.frame) and shared.experiments.equals(alone.experiments)
    assert (len(shared.frame), len(shared.experiments), len(shared.warnings)) == (20, 1, 5)
    assert shared.warnings == alone.warnings

    records[12] = records[19] = trial(1, correct="maybe")
    assert_refused(cli("report", write_trials(records)), "line 13")
