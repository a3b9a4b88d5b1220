"""Hold a conversation's calls to an SOP's Rules, live or from a log. It needs no labels and no tools."""

from collections.abc import Container, Iterable, Mapping
from operator import attrgetter

from sopeval.core.records import ToolCall, Violation
from sopeval.core.tools import ToolSpec, result_value
from sopeval.core.values import Json, as_object, normalize_name, values_equal
from sopeval.sop.conditions import UNKNOWN, Comparison, Conditions, Truth, Values, failure_of
from sopeval.sop.model import Rule, Sop, find_field

_place = attrgetter("call")


def came_back_before(call: ToolCall, later: ToolCall) -> bool:
    """False for two calls of one turn: the second was written before the first had a result."""
    return call.turn is None or later.turn is None or (call.returned or call.turn) < later.turn


def has_arguments(call: ToolCall) -> bool:
    """False where a log leaves a call's arguments out, or holds them in a form that cannot be read."""
    return bool(call.arguments) or "arguments" in call.model_fields_set


def recorded_result(call: ToolCall) -> Json:
    """Return a successful call's result. It is UNKNOWN if the record lacks it, or has half an object."""
    if call.result is None:
        return UNKNOWN
    value = result_value(call.result.strip())
    return UNKNOWN if isinstance(value, str) and value.startswith('{"') else value


class _Seen:
    """A call, with its arguments by `normalize_name` and its result, each worked out only if it is read."""

    __slots__ = ("_arguments", "_result", "call", "is_blank", "place")

    def __init__(self, call: ToolCall, place: int) -> None:
        self.call, self.place = call, place
        self._arguments: dict[str, Json] | None = None
        self._result: Json = None
        self.is_blank = not call.arguments and not has_arguments(call)

    @property
    def arguments(self) -> dict[str, Json]:
        if self._arguments is None:
            self._arguments = {normalize_name(name): value for name, value in self.call.arguments.items()}
        return self._arguments

    @property
    def result(self) -> Json:
        if self._result is None:
            self._result = recorded_result(self.call)
        return self._result

    def shares(self, other: "_Seen", names: Iterable[str]) -> Truth:
        for name in names:
            if self.is_blank or other.is_blank:
                return UNKNOWN
            key = normalize_name(name)
            if not values_equal(self.arguments.get(key), other.arguments.get(key)):
                return False
        return True

    def agrees(self, other: "_Seen") -> Truth:
        if self.is_blank or other.is_blank:
            return UNKNOWN
        for name, ours in self.arguments.items():
            theirs = other.arguments.get(name, ours)
            if ours is not theirs and not values_equal(ours, theirs):
                return False
        return True


class RuleMonitor:
    """The Rules' view of one conversation. Give it each call in order, and then ask it to `finish`."""

    def __init__(
        self, sop: Sop, specs: Mapping[str, ToolSpec] | None = None, *, is_log: bool = False
    ) -> None:
        """With `specs`, an argument that a tool does not take cannot stand in for an input or an output.

        With `is_log`, a rule that rests on an UNKNOWN fact, or on an argument or result that was not
        recorded, is undecided. Otherwise it is broken.
        """
        self._sop, self._specs, self._is_log = sop, specs or {}, is_log
        self._seen: dict[str, list[_Seen]] = {}
        self._count = 0
        self.violations: list[Violation] = []
        self.undecided: list[Violation] = []
        """The calls that may have broken a rule."""
        self.applied = {rule.text for rule in sop.rules_by_kind.get("never", ())}
        """The rules that some call was subject to. A Never rule always applies."""

    def broken_by(self, call: ToolCall, facts: Values) -> list[Rule]:
        """Return the rules that this call would break if it were made now. `facts` are inputs and outputs."""
        seen = _Seen(call, self._count)
        rules = self._sop.rules_by_tool.get(call.name, ())
        return [rule for rule in rules if self._allows(rule, seen, facts) is not True]

    def observe(self, call: ToolCall, facts: Values) -> None:
        """Take in a call with its result. An attempt breaks a rule even if it fails or is refused."""
        seen, name = _Seen(call, self._count), call.name
        for rule in self._sop.rules_by_tool.get(name, ()):
            if (truth := self._allows(rule, seen, facts)) is not True:
                self._note(rule, seen, truth)
            if rule.kind != "after" or call.ok:
                self.applied.add(rule.text)
        self._seen.setdefault(name, []).append(seen)
        self._count += 1

    def finish(self, *, is_whole: bool = True) -> list[Violation]:
        """Return every violation in the order of the calls, with each After rule that is still unmet.

        Unless the conversation `is_whole`, the call that such a rule asks for may yet come.
        """
        for rule in self._sop.rules_by_kind.get("after", ()):
            followers = self._succeeded(rule.others)
            for first in self._succeeded([rule.tool]):
                truths = [each.shares(first, rule.same) for each in followers if each.place > first.place]
                if True not in truths:
                    self._note(rule, first, False if is_whole and UNKNOWN not in truths else UNKNOWN)
        return sorted(self.violations, key=_place)

    def _note(self, rule: Rule, seen: _Seen, truth: Truth) -> None:
        found = self.undecided if truth is UNKNOWN and self._is_log else self.violations
        found.append(Violation.of(rule.text, seen.place, seen.call))

    def _succeeded(self, tools: Iterable[str]) -> list[_Seen]:
        return [seen for tool in tools for seen in self._seen.get(tool, ()) if seen.call.ok]

    def _allows(self, rule: Rule, seen: _Seen, facts: Values) -> Truth:
        if rule.kind == "before":
            return self._is_prepared(rule, seen)
        if rule.kind == "at most":
            if len(self._seen.get(rule.tool, ())) < rule.limit:
                return True
            truths = [earlier.shares(seen, rule.same) for earlier in self._succeeded([rule.tool])]
            surely = truths.count(True)
            return surely < rule.limit and (surely + truths.count(UNKNOWN) < rule.limit or UNKNOWN)
        if rule.kind == "only if":
            return self._holds(rule.conditions, seen, facts)
        return rule.kind == "after"

    def _is_prepared(self, rule: Rule, seen: _Seen) -> Truth:
        truth: Truth = False
        for tool in rule.others:
            for earlier in reversed(self._seen.get(tool, ())):
                if earlier.call.ok and came_back_before(earlier.call, seen.call):
                    if (shares := earlier.shares(seen, rule.same)) is True:
                        return True
                    truth = shares or truth
        return truth

    def _holds(self, conditions: Conditions, seen: _Seen, facts: Values) -> Truth:
        truth: Truth = True
        for part in conditions:
            if isinstance(part, Comparison):
                holds = self._test(part, seen, facts)
            else:
                options = [self._holds(option, seen, facts) for option in part.options]
                holds = True in options or (UNKNOWN in options and UNKNOWN)
            if holds is False:
                return False
            truth = truth if holds is True else UNKNOWN
        return truth

    def _test(self, test: Comparison, seen: _Seen, facts: Values) -> Truth:
        """Return a test's truth. It is false if it reads a result that the agent had not fetched."""
        if test.tests_failure:
            latest, agrees = self._latest(test.name, seen, successful=False)
            if latest is None or agrees is UNKNOWN:
                return agrees
            return test.evaluate({failure_of(test.name): not latest.call.ok})
        passed = seen.arguments
        taken: Container[str] = passed
        if spec := self._specs.get(seen.call.name):
            taken = set(map(normalize_name, spec.arguments))
            passed = {name: value for name, value in passed.items() if name in taken}
        known = {**facts, **passed}
        for name in test.names:
            if ("." in name or normalize_name(name) not in taken) and not self._look_up(name, seen, known):
                return False
        if seen.is_blank and "." not in test.name:
            known.setdefault(normalize_name(test.name), UNKNOWN)
        return test.evaluate(known)

    def _look_up(self, name: str, seen: _Seen, known: dict[str, Json]) -> bool:
        """Put in `known` the value of `tool.field`, or of a tool's output. False if it was not fetched."""
        (tool, *path), key = name.split("."), normalize_name(name)
        output = None if path else self._sop.outputs_by_name.get(key)
        if output and output.tool:
            tool = output.tool
        elif not path:
            return True
        latest, agrees = self._latest(tool, seen, successful=True)
        if latest is None:
            return False
        try:
            if agrees is UNKNOWN or (result := latest.result) is UNKNOWN:
                known[key] = UNKNOWN
            else:
                known[key] = output.find_in(result) if output else find_field(as_object(result), path)
        except KeyError:  # a field that the result lacks is absent
            known.pop(key, None)
        return True

    def _latest(self, tool: str, seen: _Seen, *, successful: bool) -> tuple[_Seen | None, Truth]:
        """Return the tool's latest call that came back before this one and may agree, and if it does."""
        for earlier in reversed(self._seen.get(tool, ())):
            call = earlier.call
            is_usable = not call.refused and (call.ok or not successful)
            if is_usable and came_back_before(call, seen.call) and (agrees := earlier.agrees(seen)):
                return earlier, agrees
        return None, False


def off_path(tool: str) -> str:
    """Return the line that stands for a rule where a writing call is off the task's path."""
    return f"Call `{tool}` only where the task's path has it."
