"""Strict adherence, and the test of a call against an expected one. They need only a record's own fields.

Adherence asks whether the agent saw what its path gives, so a known result need not be fetched again.
Compliance asks for more, and is in `judging`.
"""

from bisect import bisect_left
from collections.abc import Sequence

from sopeval.core.records import ExpectedStep, Miss, ToolCall
from sopeval.core.values import Json, values_equal

MISSES: dict[Miss, str] = {
    "skipped_tool": "skipped a tool",
    "wrong_argument": "wrong argument",
    "failed_call": "call failed",
    "wrong_order": "wrong order",
}
_FEWEST_WORDS_OF_PROSE = 5


def strict_miss(path: Sequence[ExpectedStep], calls: Sequence[ToolCall]) -> Miss | None:
    """Return why a trial is not strictly adherent, or None if it is.

    Steps go in order, and the calls of one step in any order. Extra calls and retries do no harm.
    """
    by_tool: dict[str, list[int]] = {}  # this runs on every record at load
    for place, call in enumerate(calls):
        by_tool.setdefault(call.name, []).append(place)
    start, in_order, met = 0, True, []
    for step in path:
        end = start
        for expected in step.tool_calls:
            if (fields := vars(expected)) in met:
                continue
            places = [p for p in by_tool.get(expected.name, ()) if fulfils(calls[p], expected)]
            if not places:
                return _miss(path, calls, expected)
            met.append(fields)
            if places[-1] >= start:
                end = max(end, places[bisect_left(places, start)] + 1)
            else:
                in_order = False
        start = end
    return None if in_order else "wrong_order"


def unseen_result(path: Sequence[ExpectedStep], calls: Sequence[ToolCall]) -> tuple[int, Miss] | None:
    """Return the index of the first expected call whose result the agent never saw, and why it did not."""
    for index, expected in enumerate(call for step in path for call in step.tool_calls):
        if not any(fulfils(call, expected) or _same_result(call, expected) for call in calls):
            return index, _miss(path, calls, expected)
    return None


def _miss(path: Sequence[ExpectedStep], calls: Sequence[ToolCall], expected: ToolCall) -> Miss:
    alike = (call for step in path for call in step.tool_calls if call.name == expected.name)
    others = [other for other in alike if vars(other) != vars(expected)]
    tries = [c for c in calls if c.name == expected.name and not any(fulfils(c, other) for other in others)]
    if not tries:
        return "skipped_tool"
    return "wrong_argument" if all(wrong_arguments(call, expected) for call in tries) else "failed_call"


def wrong_arguments(call: ToolCall, expected: ToolCall) -> list[str]:
    """Return the names of the expected arguments that a call did not pass.

    Ids, numbers and labels must be the task's. Prose and lists may differ if the result does not.
    """
    if call.arguments == expected.arguments:
        return []
    if not call.has_arguments:
        return list(expected.arguments)
    return [
        name
        for name, value in expected.arguments.items()
        if not values_equal(call.arguments.get(name), value)
        and not (can_be_reworded(value) and _same_result(call, expected))
    ]


def fulfils(call: ToolCall, expected: ToolCall) -> bool:
    """True if a call is the expected one, and failed only if that fails too, as for a missing record."""
    if call.name != expected.name or wrong_arguments(call, expected):
        return False
    return call.ok or not (expected.ok or call.fault)


def can_be_reworded(value: Json) -> bool:
    if isinstance(value, str):
        return not value or len(value.split()) >= _FEWEST_WORDS_OF_PROSE or value.startswith(("[", "{"))
    return value is None or isinstance(value, list | dict)


def _same_result(call: ToolCall, expected: ToolCall) -> bool:
    ours, theirs = (call.result_hash, expected.result_hash) if expected.ok else (call.error, expected.error)
    return call.name == expected.name and bool(ours) and ours == theirs
