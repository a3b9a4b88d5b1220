"""Reduce a record to one row of figures, so that a large run fits in memory."""

from collections.abc import Mapping
from functools import lru_cache

from sopeval.analysis.causes import cause
from sopeval.analysis.trials import Record
from sopeval.core.records import TrialKey, coverage
from sopeval.sop.conformance import strict_miss

NUMBERS = [
    "coverage", "strict", "input_tokens", "output_tokens", "cached_tokens", "cost_usd", "latency_s", "turns",
    "calls", "failed_calls", "longest_reply_tokens", "max_tokens", "unparsed_calls", "blind_answers",
]  # fmt: skip
COLUMNS = [
    *TrialKey._fields, "status", "correct", "path", "expected_tools", "branch", "strict_miss", "cause",
    "scripted", "verified", "winnable", "transcript_at", *NUMBERS,
]  # fmt: skip
_UNPARSED = ("unparsed_tool_call", "malformed_arguments")


@lru_cache(maxsize=65536)
def _shared(names: tuple[str, ...]) -> tuple[str, ...]:
    """One copy of a tuple that thousands of trials have."""
    return names


def row_of(record: Record) -> tuple[object, ...]:
    """The values of `COLUMNS`."""
    calls, usage, expected = record["tool_calls"], record["usage"], record["expected_tools"]
    path = _shared(tuple(call["name"] for call in calls))
    tools = None if expected is None else _shared(tuple(sorted(set(expected))))
    steps, miss, branch = None, None, tools
    if "expected_steps" in record:
        steps = [step["tool_calls"] for step in record["expected_steps"]]
        miss = strict_miss(steps, calls)
        branch = _shared(tuple(call["name"] for step in steps for call in step))
    results = [call.get("ok") for call in calls]
    oddities: Mapping[str, int] | None = record.get("oddities")
    return (
        *(record[name] for name in TrialKey._fields),
        record["status"],
        record["correct"],
        path,
        tools,
        branch,
        miss,
        cause(record, steps),
        bool(record.get("scripted")),
        bool(record.get("verified")),
        record.get("winnable"),
        record.get("transcript_at"),
        coverage(tools, path),
        None if steps is None else miss is None,
        usage["input_tokens"],
        usage["output_tokens"],
        usage["cached_tokens"],
        record.get("cost_usd"),
        record.get("latency_s"),
        record.get("turns"),
        len(calls),
        None if None in results else results.count(False),
        record.get("longest_reply_tokens"),
        record.get("max_tokens"),
        None if oddities is None else sum(oddities.get(name, 0) for name in _UNPARSED),
        None if oddities is None else oddities.get("answer_beside_calls", 0),
    )
