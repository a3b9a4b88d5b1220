"""Set a trial's tool calls against those of a faithful executor."""

from collections.abc import Sequence
from typing import Literal

from sopeval.core.values import Json, values_equal

Call = dict[str, Json]
Miss = Literal["skipped_tool", "wrong_argument", "failed_call", "wrong_order"]

MISSES: dict[Miss, str] = {
    "skipped_tool": "skipped a tool",
    "wrong_argument": "wrong argument",
    "failed_call": "call failed",
    "wrong_order": "wrong order",
}
_FEWEST_WORDS_OF_PROSE = 5


def strict_miss(steps: Sequence[Sequence[Call]], calls: Sequence[Call]) -> Miss | None:
    """Why a trial is not strictly adherent, or None if it is. `steps` has the expected calls of each step.

    Steps go in order, and the calls of one step in any order. Extra calls and retries do no harm.
    """
    start, in_order, met = 0, True, []
    for step in steps:
        end = start
        for expected in step:
            if expected in met:  # a result that is already known need not be fetched again
                continue
            places = [place for place, call in enumerate(calls) if fulfils(call, expected)]
            if not places:
                return _why_unmet(expected, steps, calls)
            met.append(expected)
            if later := [place for place in places if place >= start]:
                end = max(end, later[0] + 1)
            else:
                in_order = False
        start = end
    return None if in_order else "wrong_order"


def missing_fact(steps: Sequence[Sequence[Call]], calls: Sequence[Call]) -> Miss | None:
    """Why the model lacked the first result that it lacked, or None if it saw all that the SOP needs."""
    for step in steps:
        for expected in step:
            if not any(fulfils(call, expected) or _same_result(call, expected) for call in calls):
                return _why_unmet(expected, steps, calls)
    return None


def fulfils(call: Call, expected: Call) -> bool:
    """A call that fails for the faithful executor too, as for a missing record, is met by making it."""
    if call["name"] != expected["name"] or not same_arguments(call, expected):
        return False
    return call.get("ok") is not False or (expected.get("ok") is False and not call.get("fault"))


def same_arguments(call: Call, expected: Call) -> bool:
    """Ids, numbers and labels must be the task's. Prose and lists may differ if the result does not."""
    given, wanted = call.get("arguments"), expected.get("arguments")
    if given == wanted or not isinstance(wanted, dict):
        return True
    if not isinstance(given, dict):
        return False
    return all(
        values_equal(given.get(name), value) or (_can_be_reworded(value) and _same_result(call, expected))
        for name, value in wanted.items()
    )


def _can_be_reworded(value: Json) -> bool:
    if isinstance(value, str):
        return not value or len(value.split()) >= _FEWEST_WORDS_OF_PROSE or value.startswith(("[", "{"))
    return value is None or isinstance(value, list | dict)


def _same_result(call: Call, expected: Call) -> bool:
    field = "error" if expected.get("ok") is False else "result_hash"
    return call["name"] == expected["name"] and bool(call.get(field)) and call[field] == expected.get(field)


def _why_unmet(expected: Call, steps: Sequence[Sequence[Call]], calls: Sequence[Call]) -> Miss:
    others = [other for step in steps for other in step if other != expected]
    attempts = [
        call
        for call in calls
        if call["name"] == expected["name"] and not any(fulfils(call, other) for other in others)
    ]
    if not attempts:
        return "skipped_tool"
    return "failed_call" if any(same_arguments(call, expected) for call in attempts) else "wrong_argument"
