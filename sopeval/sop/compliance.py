"""Judge whether a trial did all that its task's path requires, and nothing that the SOP forbids."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from sopeval.core.records import Breach, ExpectedStep, StateChange, ToolCall, Trajectory, Violation
from sopeval.core.tools import ToolSpec, result_value
from sopeval.core.values import Json, as_object, normalize_name, values_equal
from sopeval.sop.conditions import Values
from sopeval.sop.conformance import Conformance, DueCall, fulfils, wrong_arguments
from sopeval.sop.engine import replay
from sopeval.sop.model import Sop
from sopeval.sop.rule_monitor import RuleMonitor, off_path


class Expectation(NamedTuple):
    """What is known of a task's path. None is unknown."""

    tools: list[str] | None
    steps: list[ExpectedStep] | None


class Compliance(NamedTuple):
    compliant: bool | None
    """None where nothing was broken, but too little is known of the task's path to say more."""
    breach: Breach | None
    """The first reason why it is not."""
    violations: list[Violation]


def with_alternatives(sop: Sop, expected: Expectation, calls: Sequence[ToolCall]) -> Expectation:
    """Return the expectation with, for each `a` or `b`, the tool that the agent chose."""
    called = {call.name: call for call in sorted(calls, key=lambda call: call.ok)}
    chosen = {
        (step.number, use.name): max(made, key=lambda call: call.ok)
        for step in sop.steps
        for use in step.tools
        if use.alternatives and (made := [called[name] for name in use.names if name in called])
    }
    if not chosen:
        return expected

    def swapped(step: int, due: ToolCall) -> ToolCall:
        if (call := chosen.get((step, due.name))) is None or call.name == due.name:
            return due
        return ToolCall(
            name=call.name, arguments={n: v for n, v in due.arguments.items() if n in call.arguments}
        )

    if expected.steps is None:
        names = {name: call.name for (_, name), call in chosen.items()}
        return Expectation(expected.tools and [names.get(name, name) for name in expected.tools], None)
    steps = [
        step.model_copy(update={"tool_calls": [swapped(step.step, due) for due in step.tool_calls]})
        for step in expected.steps
    ]
    return Expectation(list(dict.fromkeys(due.name for step in steps for due in step.tool_calls)), steps)


def assess(
    sop: Sop,
    trajectory: Trajectory,
    expected: Expectation,
    specs: Mapping[str, ToolSpec],
) -> Compliance:
    """Hold a trajectory to the Rules and to its task's path."""
    writes = {name for name, spec in specs.items() if spec.writes}
    calls, steps = trajectory.calls, expected.steps
    by_name = [ExpectedStep(step=0, tool_calls=[ToolCall(name=name) for name in expected.tools or ()])]
    match = _Matching(by_name if steps is None else steps, trajectory, writes if steps else ())
    monitor, facts = RuleMonitor(sop, specs), _facts_by_visit(sop, trajectory, steps or [])
    for place, call in enumerate(calls):
        monitor.observe(call, facts[match.visit_of.get(place, -1) if len(facts) > 1 else 0])
    stray = {*match.early, *_stray_writes(sop, calls, expected, match, writes)}
    found = [*monitor.finish(), *(Violation.of(off_path(calls[i].name), i, calls[i]) for i in stray)]
    violations = sorted(found, key=lambda violation: violation.call)
    if breach := "violation" if violations else match.breach:
        return Compliance(False, breach, violations)
    return Compliance(can_judge(sop, expected, writes) or None, None, [])


def can_judge(sop: Sop, expected: Expectation, writes: Collection[str]) -> bool:
    """True if enough is known of a task's path to call a trial compliant."""
    if sop.rules and not sop.names_tools:
        return True
    # Without the steps, the order and number of writes are unknown.
    return expected.tools is not None and (
        expected.steps is not None or set(expected.tools).isdisjoint(writes)
    )


def _facts_by_visit(sop: Sop, trajectory: Trajectory, steps: Sequence[ExpectedStep]) -> Sequence[Values]:
    """Return the inputs and right outputs at each visit, for rules that name a judgement or a loop's item."""
    inputs = {normalize_name(name): value for name, value in trajectory.inputs.items()}
    if not steps or not any(rule.conditions for rule in sop.rules):
        return [inputs]
    known, facts = inputs, []
    for step, (state, *_) in zip(steps, replay(sop, trajectory.inputs, steps), strict=True):
        facts.append(known | {normalize_name(name): value for name, value in step.outputs.items()})
        known = dict(state.facts)
    return facts


class _Matching:
    """Pairs each expected call with a call of its own, in an order that respects writes and dependencies."""

    def __init__(self, path: Sequence[ExpectedStep], trajectory: Trajectory, writes: Collection[str]) -> None:
        self._path, self._calls, self._writes = path, trajectory.calls, writes
        self._inputs = set(map(normalize_name, trajectory.inputs))
        self._conformance = Conformance(path, self._calls)
        self._sources: dict[str, list[int]] = {}  # by a value's name, the calls that it came from
        self.due = self._conformance.due
        self.visit_of: dict[int, int] = {}
        """For each call that meets an expected one, by its place: that one's index in the path."""
        self.early: list[int] = []
        """The places of writes that came before something that they should follow."""
        self.breach: Breach | None = None
        last_write = -1
        for visit, step in enumerate(path):
            before = len(self.visit_of)
            # One step's calls to one tool may come in any order.
            for name, group in groupby(step.tool_calls, lambda due: due.name):
                earlier = list(self.visit_of) if name in writes else []
                places = [self._meet(DueCall(visit, due), last_write, earlier) for due in group]
                last_write = max(last_write, *places) if name in writes else last_write
            own = list(self.visit_of)[before:]
            self._sources |= dict.fromkeys(map(normalize_name, step.outputs), own)

    def _meet(self, due: DueCall, last_write: int, earlier: Sequence[int]) -> int:
        """Match one expected call, and return the place of the call that meets it, or -1."""
        calls, expected = self._calls, due.call
        free = (i for i, call in enumerate(calls) if call.name == expected.name and i not in self.visit_of)
        places = (place for place in free if fulfils(calls[place], expected) and not calls[place].refused)
        if (first := next(places, None)) is None:
            is_short = any(fulfils(calls[place], expected) for place in self.visit_of)
            self.breach = self.breach or (
                "skipped_tool" if is_short else self._conformance.why_unmet(expected)
            )
            return -1
        names = set(map(normalize_name, expected.arguments)) - self._inputs
        needed = [source for name in names for source in self._sources.get(name, ())]
        needed += (place for place in earlier if calls[place].name not in self._writes)

        def is_in_order(place: int) -> bool:
            return place > last_write and all(self._came_back(source, place) for source in needed)

        place = first if is_in_order(first) else next(filter(is_in_order, places), first)
        if not is_in_order(place):
            self.breach = self.breach or "wrong_order"
            self.early += [place] if expected.name in self._writes else []
        self.visit_of[place] = due.visit
        fields = as_object(result_value(calls[place].result or "")) or {}
        echoed = set(map(normalize_name, expected.arguments))
        self._sources |= {name: [place] for name in map(normalize_name, fields) if name not in echoed}
        return place

    def _came_back(self, source: int, place: int) -> bool:
        """True if one call's result had come back when another was made."""
        turn, later = self._calls[source].turn, self._calls[place].turn
        return source < place and (turn is None or later is None or turn < later)


def _stray_writes(
    sop: Sop, calls: Sequence[ToolCall], expected: Expectation, match: _Matching, writes: Collection[str]
) -> Iterator[int]:
    """Yield the place of each writing call that the path does not have."""
    if expected.tools is None and not sop.names_tools:
        return
    steps = sop.steps if expected.steps is None else [sop.steps[done.step - 1] for done in expected.steps]
    is_open = expected.tools is None
    allowed = {name for step in steps for use in step.tools if use.optional or is_open for name in use.names}
    allowed.update(expected.tools or () if expected.steps is None else ())
    for place, call in enumerate(calls):
        if call.name not in writes or place in match.visit_of:
            continue
        # A call that failed with none but the right arguments was a try at the expected one.
        is_try = not call.ok and any(
            due.name == call.name and not call.arguments.keys() & wrong_arguments(call, due)
            for _, due in match.due
        )
        if call.refused or not (is_try or call.name in allowed):
            yield place


def state_changes(expected: Json, actual: Json, path: str = "") -> Iterator[StateChange]:
    """Yield each place where a final state differs from the faithful executor's."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        for name in expected | actual:
            yield from state_changes(expected.get(name), actual.get(name), f"{path}.{name}".removeprefix("."))
    elif not values_equal(expected, actual):
        yield StateChange(path=path, expected=expected, actual=actual)
