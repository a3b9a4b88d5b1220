"""Judge recorded calls against the expected path, for strict adherence, traces and diagnosis."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property
from typing import Literal, NamedTuple

from sopeval.core.records import ExpectedStep, ToolCall
from sopeval.core.values import Json, values_equal

Miss = Literal["skipped_tool", "wrong_argument", "failed_call", "wrong_order"]
MISSES: dict[Miss, str] = {
    "skipped_tool": "skipped a tool",
    "wrong_argument": "wrong argument",
    "failed_call": "call failed",
    "wrong_order": "wrong order",
}
_FEWEST_WORDS_OF_PROSE = 5


class DueCall(NamedTuple):
    visit: int
    """Its step's index in the expected path, where one step may stand several times."""
    call: ToolCall


class CallMark(NamedTuple):
    """How one recorded call stands to the nearest expected call of its tool."""

    kind: Literal["met", "repeated", "wrong_argument", "failed", "unexpected"]
    due: DueCall | None = None
    wrong: Sequence[str] = ()
    """The names of the arguments that differ."""


class Conformance:
    """A trial's calls set against its expected path. Each result is worked out only when it is read."""

    def __init__(self, path: Sequence[ExpectedStep], calls: Sequence[ToolCall]) -> None:
        self.path, self.calls = path, calls

    @cached_property
    def due(self) -> list[DueCall]:
        return [DueCall(visit, call) for visit, step in enumerate(self.path) for call in step.tool_calls]

    @property
    def strict_miss(self) -> Miss | None:
        """Why the trial is not strictly adherent, or None if it is.

        Steps go in order, and the calls of one step in any order. Extra calls and retries do no harm.
        """
        by_tool: dict[str, list[int]] = {}  # this runs on every record at load
        for place, call in enumerate(self.calls):
            by_tool.setdefault(call.name, []).append(place)
        start, in_order, met = 0, True, []
        for step in self.path:
            end = start
            for expected in step.tool_calls:
                if (fields := vars(expected)) in met:  # a known result need not be fetched again
                    continue
                places = [p for p in by_tool.get(expected.name, ()) if fulfils(self.calls[p], expected)]
                if not places:
                    return self.why_unmet(expected)
                met.append(fields)
                if places[-1] >= start:
                    end = max(end, places[bisect_left(places, start)] + 1)
                else:
                    in_order = False
            start = end
        return None if in_order else "wrong_order"

    @property
    def missing_fact(self) -> tuple[DueCall, Miss] | None:
        """The first expected call whose result the agent never saw, and why. None if it saw them all."""
        for due in self.due:
            if not any(fulfils(call, due.call) or _same_result(call, due.call) for call in self.calls):
                return due, self.why_unmet(due.call)
        return None

    @cached_property
    def marks(self) -> list[CallMark]:
        """A mark for each call. Of several expected calls that fit alike, it meets the first unmet one."""
        marks, met = [], set[int]()
        for call in self.calls:
            options = [
                (len(wrong := wrong_arguments(call, due.call)), index in met, index, wrong)
                for index, due in enumerate(self.due)
                if due.call.name == call.name
            ]
            if not options:
                marks.append(CallMark("unexpected"))
                continue
            _, is_repeat, index, wrong = min(options)
            due = self.due[index]
            if fulfils(call, due.call):
                met.add(index)
                marks.append(CallMark("repeated" if is_repeat else "met", due))
            else:
                marks.append(CallMark("wrong_argument" if wrong else "failed", due, wrong))
        return marks

    @property
    def never_called(self) -> list[DueCall]:
        """The expected calls that were not even tried. One that a later step repeats is needed only once."""
        tried = [(mark.due.call.name, mark.due.call.arguments) for mark in self.marks if mark.due]
        return [due for due in self.due if (due.call.name, due.call.arguments) not in tried]

    @property
    def never_repeated(self) -> list[DueCall]:
        """`never_called` for a path with loops, where a call is needed as often as it stands."""
        tried = {id(mark.due) for mark in self.marks}
        return [due for due in self.due if id(due) not in tried]

    @cached_property
    def places(self) -> list[int | None]:
        """For each expected call, the place of the first call that fulfils it and no earlier one."""
        free, places = dict(enumerate(self.calls)), []
        for _, due in self.due:
            place = next((i for i, call in free.items() if fulfils(call, due) and not call.refused), None)
            free.pop(-1 if place is None else place, None)
            places.append(place)
        return places

    def why_short(self, due: DueCall) -> Miss:
        """Return why an expected call has no call in `places`."""
        taken = set(self.places)
        tries = [c for place, c in enumerate(self.calls) if c.name == due.call.name and place not in taken]
        tries = [call for call in tries if not any(fulfils(call, other.call) for other in self.due)]
        if not tries:
            return "skipped_tool"
        return "wrong_argument" if all(wrong_arguments(call, due.call) for call in tries) else "failed_call"

    def why_unmet(self, expected: ToolCall) -> Miss:
        alike = (call for step in self.path for call in step.tool_calls if call.name == expected.name)
        others = [other for other in alike if vars(other) != vars(expected)]
        tries = [
            call
            for call in self.calls
            if call.name == expected.name and not any(fulfils(call, other) for other in others)
        ]
        if not tries:
            return "skipped_tool"
        return "wrong_argument" if all(wrong_arguments(call, expected) for call in tries) else "failed_call"


def wrong_arguments(call: ToolCall, expected: ToolCall) -> list[str]:
    """Return the names of the expected arguments that a call did not pass.

    Ids, numbers and labels must be the task's. Prose and lists may differ if the result does not.
    """
    if call.arguments == expected.arguments:
        return []
    if "arguments" not in call.model_fields_set:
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
