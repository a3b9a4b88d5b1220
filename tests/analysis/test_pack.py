"""The page's traces are the same however many processes make them."""

import base64
import json
import sys
import zlib

import pytest

import sopeval
from sopeval.analysis.report.html import pack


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
    monkeypatch.setattr(pack, "_TRIALS_A_WORKER", 5)
    monkeypatch.setattr(pack, "usable_cores", lambda: 3)
    shared = packed(trials)
    assert len(shared.blocks) > len(alone.blocks)
    assert unpacked(shared) == unpacked(alone) and any(unpacked(shared)[0]["differences"])


def test_half_a_surrogate_pair_is_packed():
    assert json.loads(zlib.decompress(base64.b64decode(pack.encoded(["caf\udce9"])))) == ["caf\udce9"]
