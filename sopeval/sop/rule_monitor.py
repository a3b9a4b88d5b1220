"""Hold a conversation's calls to an SOP's Rules, live or from a log. It needs no labels and no tools."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property

from sopeval.core.records import ToolCall, Violation
from sopeval.core.tools import ToolSpec, result_value
from sopeval.core.values import Json, as_object, normalize_name, values_equal
from sopeval.sop.conditions import UNKNOWN, Values, comparisons, evaluate, failure_of
from sopeval.sop.model import Rule, Sop, find_field


class _Seen:
    """A call, with its arguments by `normalize_name`."""

    def __init__(self, call: ToolCall, place: int) -> None:
        self.call, self.place = call, place
        self.arguments = {normalize_name(name): value for name, value in call.arguments.items()}

    @cached_property
    def result(self) -> Json:
        return UNKNOWN if self.call.result is None else result_value(self.call.result.strip())

    def shares(self, other: "_Seen", names: Iterable[str]) -> bool:
        keys = map(normalize_name, names)
        return all(values_equal(self.arguments.get(key), other.arguments.get(key)) for key in keys)

    def agrees(self, other: "_Seen") -> bool:
        return self.shares(other, self.arguments.keys() & other.arguments.keys())

    def came_back_before(self, other: "_Seen") -> bool:
        """False for two calls of one turn: the second was written before the first had a result."""
        return self.call.turn is None or other.call.turn is None or self.call.turn < other.call.turn


class RuleMonitor:
    """The Rules' view of one conversation. Give it each call in order, and then ask it to `finish`."""

    def __init__(self, sop: Sop, specs: Mapping[str, ToolSpec] | None = None) -> None:
        """With `specs`, an argument that a tool does not take cannot stand in for an input or an output."""
        self._sop, self._specs = sop, specs or {}
        self._seen: dict[str, list[_Seen]] = defaultdict(list)
        self._count = 0
        self.violations: list[Violation] = []
        self.applied: set[Rule] = set()
        """The rules that some call was subject to. A Never rule always applies."""
        self.applied.update(rule for rule in sop.rules if rule.kind == "never")

    def broken_by(self, call: ToolCall, facts: Values) -> list[Rule]:
        """Return the rules that this call would break if it were made now. `facts` are inputs and outputs."""
        if not (rules := self._sop.rules_by_tool.get(call.name)):
            return []
        seen = _Seen(call, self._count)
        return [rule for rule in rules if not self._allows(rule, seen, facts)]

    def observe(self, call: ToolCall, facts: Values) -> None:
        """Take in a call with its result. An attempt breaks a rule even if it fails or is refused."""
        self.violations += (
            Violation.of(rule.text, self._count, call) for rule in self.broken_by(call, facts)
        )
        rules = self._sop.rules_by_tool.get(call.name, ())
        self.applied.update(rule for rule in rules if call.ok or rule.kind != "after")
        self._seen[call.name].append(_Seen(call, self._count))
        self._count += 1

    def finish(self) -> list[Violation]:
        """Return every violation in the order of the calls, with each After rule that is still unmet."""
        owed = [
            Violation.of(rule.text, first.place, first.call)
            for rule in self._sop.rules
            if rule.kind == "after"
            for first in self._succeeded([rule.tool])
            if not any(
                n.place > first.place and n.shares(first, rule.same) for n in self._succeeded(rule.others)
            )
        ]
        return sorted([*self.violations, *owed], key=lambda violation: violation.call)

    def _succeeded(self, tools: Sequence[str]) -> list[_Seen]:
        return [seen for tool in tools for seen in self._seen.get(tool, ()) if seen.call.ok]

    def _allows(self, rule: Rule, seen: _Seen, facts: Values) -> bool:
        if rule.kind == "before":
            return any(
                e.came_back_before(seen) and e.shares(seen, rule.same) for e in self._succeeded(rule.others)
            )
        if rule.kind == "at most":
            return (
                sum(earlier.shares(seen, rule.same) for earlier in self._succeeded([rule.tool])) < rule.limit
            )
        if rule.kind == "only if":
            return evaluate(rule.conditions, self._evidence(rule, seen, facts)) is True
        return rule.kind == "after"

    def _evidence(self, rule: Rule, seen: _Seen, facts: Values) -> Values:
        """Return what a rule's conditions read: the facts, earlier results, and the call's own arguments."""
        spec = self._specs.get(rule.tool)
        taken = seen.arguments.keys() if spec is None else set(map(normalize_name, spec.arguments))
        known = dict(facts)
        for test in comparisons(rule.conditions):
            if test.tests_failure:
                latest = self._latest(test.name, seen, successful=False)
                known[failure_of(test.name)] = not latest.call.ok if latest else UNKNOWN
                continue
            for name in (test.name, *(operand.text for operand in test.operands if operand.kind == "name")):
                if "." in name or normalize_name(name) not in taken:
                    self._look_up(name, seen, known)
        return known | {name: value for name, value in seen.arguments.items() if name in taken}

    def _look_up(self, name: str, seen: _Seen, known: dict[str, Json]) -> None:
        """Put in `known` the value of `tool.field`, or of an output that comes from a tool."""
        tool, *path = name.split(".")
        output = None if path else self._sop.outputs_by_name.get(normalize_name(name))
        if output and output.tool:
            tool = output.tool
        elif not path:
            return
        latest = self._latest(tool, seen, successful=True)
        result, key = latest.result if latest else UNKNOWN, normalize_name(name)
        known.pop(key, None)
        with suppress(KeyError):  # a field that the result lacks is absent
            if result is UNKNOWN:
                known[key] = UNKNOWN
            else:
                known[key] = output.find_in(result) if output else find_field(as_object(result), path)

    def _latest(self, tool: str, seen: _Seen, *, successful: bool) -> _Seen | None:
        """Return the tool's latest call that came back before this one, and agrees on shared arguments."""
        calls = self._succeeded([tool]) if successful else self._seen.get(tool, [])
        fitting = (
            e for e in reversed(calls) if not e.call.refused and e.came_back_before(seen) and e.agrees(seen)
        )
        return next(fitting, None)


def off_path(tool: str) -> str:
    """Return the line that stands for a rule where a writing call is off the task's path."""
    return f"Call `{tool}` only where the task's path has it."
