"""Judge a logged conversation with no labels and no tools, by the Rules and by the results in the log."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from sopeval.core.records import ToolCall, Trajectory
from sopeval.core.tools import ToolSpec
from sopeval.core.values import Json, normalize_name, values_equal
from sopeval.sop.conditions import OPPOSITES, UNKNOWN, Comparison, Values, comparisons
from sopeval.sop.conformance import can_be_reworded
from sopeval.sop.engine import CannotFollow, Progress, starts
from sopeval.sop.executor import Observation, Oracle, perform
from sopeval.sop.model import Output, Sop, Step
from sopeval.sop.rule_monitor import RuleMonitor, came_back_before, has_arguments, off_path, recorded_result
from sopeval.sop.rules import Rules

MOST_FORKS = 200
_NAME_THE_WRITES = "Name the tools that write, with --writes."


class Finding(NamedTuple):
    """A line of the SOP that a conversation broke, or may have broken."""

    rule: str
    call: int | None
    """The offending call's index among the conversation's calls, or None where a call is missing."""
    tool: str | None


class Judgement(NamedTuple):
    violations: Sequence[Finding] = ()
    undecided: Sequence[Finding] = ()
    applied: Collection[str] = ()
    """The lines that the conversation was subject to."""
    reason: str | None = None
    """Why something is undecided."""

    @property
    def compliant(self) -> bool | None:
        return False if self.violations else None if self.reason else True


def step_line(step: Step, tool: str) -> str:
    """Return the line that stands for a rule where a step requires a tool."""
    names = next((use.names for use in step.tools if tool in use.names), [tool])
    return f"Step {step.number} ({step.title}): call `{'` or `'.join(names)}`."


class _Unsure(NamedTuple):
    """The names that some conditions read, and that a log may leave out."""

    unknown: Values
    unknown_beside_inputs: Values
    """The same, less those that may simply be missing from a full list of inputs."""
    words: set[str]
    """Literals, unless some call has an argument of that name."""

    def facts(self, trajectory: Trajectory, has_all_inputs: bool) -> dict[str, Json]:
        """Return the inputs, and UNKNOWN for each name that they lack."""
        facts = dict(self.unknown_beside_inputs if has_all_inputs else self.unknown)
        for call in trajectory.calls if self.words else ():
            for word in self.words.intersection(call.arguments):
                facts[word] = UNKNOWN
        for name, value in trajectory.inputs.items():
            facts[normalize_name(name)] = value
        return facts


class Follower:
    """Judges conversations by one SOP.

    Args:
        writes: Every tool that changes things, or None if that is not known.
        specs: The tools' specs, where a domain gives them.
    """

    def __init__(
        self, sop: Sop, writes: Collection[str] | None = None, specs: Mapping[str, ToolSpec] | None = None
    ) -> None:
        self.sop, self.writes, self._specs = sop, writes, specs
        self._rule_tests = [test for rule in sop.rules for test in comparisons(rule.conditions)]
        self._step_tests = [test for step in sop.steps for branch in step.branches for test in branch.tests]
        tests = [test for test in (*self._rule_tests, *self._step_tests) if not test.tests_failure]
        self._labels = {normalize_name(label) for o in sop.outputs_by_name.values() for label in o.labels}
        named = (
            *(test.name for test in tests if "." not in test.name),
            *(name for rule in sop.rules for name in rule.same),
            *(name for loop in sop.loops for name in (loop.item, loop.source)),
        )
        self._names = set(map(normalize_name, named))
        self._optional = {normalize_name(test.name) for test in tests if _tests_absence(test)}
        # The engine gives a step's outputs itself, and the monitor those that come from a tool.
        outputs = sop.outputs_by_name
        self._in_rules = self._unsure(self._rule_tests, [name for name in outputs if outputs[name].tool])
        self._in_steps = self._unsure(self._step_tests, outputs)

    def judge(
        self, trajectory: Trajectory, *, is_whole: bool = True, has_all_inputs: bool = False
    ) -> Judgement:
        """Return what a conversation broke, and what its log leaves open.

        Args:
            is_whole: False if the conversation was cut short, so that a missing call is no violation.
            has_all_inputs: Whether an input that the log lacks can be said to be missing.
        """
        sop, calls = self.sop, trajectory.calls
        facts = self._in_rules.facts(trajectory, has_all_inputs) if self._rule_tests else {}
        monitor = RuleMonitor(sop, self._specs, is_log=True)
        for call in calls:
            monitor.observe(call, facts)
        violations = [Finding(v.rule, v.call, v.tool) for v in monitor.finish(is_whole=is_whole)]
        undecided = [Finding(v.rule, v.call, v.tool) for v in monitor.undecided]
        reason = _lacking(undecided[0], calls, facts) if undecided else None
        if not sop.names_tools:
            reason = reason if sop.rules else "The SOP names no required tool, and has no Rules."
            return Judgement(violations, undecided, monitor.applied, reason)
        facts = self._in_steps.facts(trajectory, has_all_inputs)
        lists = (normalize_name(loop.source) for loop in sop.loops)
        facts = dict.fromkeys((name for name in lists if name not in sop.outputs_by_name), UNKNOWN) | facts
        steps = self._follow(calls, facts, is_whole, self.writes)
        if steps.violations and self.writes is None:
            # Any call may have been a write, so later calls were preferred. If none was, earlier ones count.
            as_reads = self._follow(calls, facts, is_whole, ())
            why = f"It depends on which calls had to wait for others. {_NAME_THE_WRITES}"
            steps = steps if as_reads.violations else Judgement((), steps.violations, steps.applied, why)
        return Judgement(
            [*violations, *steps.violations],
            [*undecided, *steps.undecided],
            monitor.applied.union(steps.applied),
            reason or steps.reason,
        )

    def _unsure(self, tests: Sequence[Comparison], given: Collection[str]) -> _Unsure:
        """Sort the names in the tests by what it means if a log lacks them. `given` ones need no log."""
        names: list[str] = []
        words: list[str] = []
        for test in tests:
            names += [] if test.tests_failure else test.names
            for operand in test.operands:
                key = normalize_name(operand.text)
                if operand.kind == "word" and key not in self._labels:
                    # A word seems to name an input, and not to be a label, if it is like `caller_id`.
                    stem, _, ending = key.rpartition("_")
                    is_alike = stem and ending in ("id", "ids", normalize_name(test.name).rpartition("_")[2])
                    (names if is_alike or test.is_ordering or key in self._names else words).append(key)
        keys = {normalize_name(name) for name in names if "." not in name}.difference(given)
        may_be_missing = self._optional.difference(self.sop.outputs_by_name)
        return _Unsure(
            dict.fromkeys(keys, UNKNOWN), dict.fromkeys(keys - may_be_missing, UNKNOWN), set(words)
        )

    def _follow(
        self, calls: Sequence[ToolCall], facts: Values, is_whole: bool, writes: Collection[str] | None
    ) -> Judgement:
        """Judge the steps: compliant if every possible path is met, and broken if none is."""
        try:
            paths = list(self._paths(facts, _LogOracle(self.sop, calls, writes, self._optional)))
        except CannotFollow as problem:
            return Judgement(reason=f"The steps cannot be followed: {problem}.")
        applied = {line for path in paths for line in path.lines}
        faults = [self._faults(path, calls, is_whole) for path in paths]
        applied.update(map(off_path, {call.name for call in calls}.intersection(self.writes or ())))
        applied.update(finding.rule for found in faults for finding in found)
        if all(faults):
            nearest = max(range(len(paths)), key=lambda i: (len(paths[i].used), -len(faults[i])))
            return Judgement(faults[nearest], (), applied)
        if possible := list(dict.fromkeys(finding for found in faults for finding in found)):
            why = "The path depends on an input, a judgement or a result that the log does not hold."
            return Judgement((), possible, applied, why)
        if missing := [path.missing for path in paths if path.missing]:
            return Judgement((), missing, applied, "The conversation was cut short.")
        reason = next((path.doubt for path in paths if path.doubt), None)
        if self.writes is None and not reason:
            listed = {tool for step in self.sop.steps for tool in step.named_tools}
            extra = set.intersection(*(set(path.leftovers(calls)) for path in paths))
            if tool := next((calls[i].name for i in sorted(extra) if calls[i].name in listed), None):
                reason = f"A call to `{tool}` is on no possible path. {_NAME_THE_WRITES}"
        return Judgement((), (), applied, reason)

    def _faults(self, path: "_Path", calls: Sequence[ToolCall], is_whole: bool) -> list[Finding]:
        if path.missing:  # the rest of the path is not known, and so neither is what lies off it
            stray, missing = list(path.early), [path.missing] if is_whole else []
        else:
            writes = (place for place in path.leftovers(calls) if calls[place].name in (self.writes or ()))
            stray, missing = [*path.early, *writes], []
        return [*(Finding(off_path(calls[i].name), i, calls[i].name) for i in sorted(set(stray))), *missing]

    def _paths(self, facts: Values, oracle: "_LogOracle") -> Iterator["_Path"]:
        """Yield each path that the log allows, as far as its end or its first missing call."""
        waiting = [(state, _Path()) for state in starts(self.sop, facts)]
        tested = [
            normalize_name(n) for t in self._step_tests for n in (t.name, *(o.text for o in t.operands))
        ]
        forks: set[tuple[object, ...]] = set()
        while waiting:
            progress, path = waiting.pop()
            if progress.step is None or path.missing:
                yield path
                continue
            states, path = oracle.perform(progress, path)
            for state in states[:1] if path.missing else states:
                key = (state.position, path, *(repr(state.facts.get(name, ...)) for name in tested))
                if len(states) > 1:
                    if key in forks:
                        continue
                    forks.add(key)
                waiting.append((replace(state, path=()), path))
            if len(forks) > MOST_FORKS:
                raise CannotFollow(f"what the log does not hold leaves over {MOST_FORKS} ways through them")


def _tests_absence(test: Comparison) -> bool:
    return OPPOSITES.get(test.operator, test.operator) in ("is missing", "is empty")


def _lacking(finding: Finding, calls: Sequence[ToolCall], facts: Values) -> str:
    """Return what the log lacks for an undecided rule."""
    quoted = map(normalize_name, finding.rule.split("`")[1::2])
    given = set(map(normalize_name, calls[finding.call or 0].arguments))
    if not all(map(has_arguments, calls)):
        return "The log does not hold a call's arguments as a JSON object."
    if name := next((key for key in quoted if facts.get(key) is UNKNOWN and key not in given), None):
        return f"The log does not hold `{name}`. If it is an input, put it in the conversation's `inputs`."
    return "The log lacks a result or a later call that a rule needs, or a value cannot be put in order."


@dataclass(frozen=True)
class _Path:
    """One way through the steps, and the logged calls that it has taken."""

    used: tuple[int, ...] = ()
    lines: frozenset[str] = frozenset()
    optional: frozenset[str] = frozenset()
    early: tuple[int, ...] = ()
    """The writes that came before something that they should follow."""
    missing: Finding | None = None
    doubt: str | None = None

    def leftovers(self, calls: Sequence[ToolCall]) -> Iterator[int]:
        """Yield the calls that are off this path. A failed try at a required call is not."""
        tried = {calls[place].name for place in self.used}
        for place, call in enumerate(calls):
            is_try = not call.ok and not call.refused and call.name in tried
            if not (place in self.used or call.name in self.optional or is_try):
                yield place


class _LogOracle(Oracle):
    """Gives each required tool the result of its next unused call in the log."""

    def __init__(
        self, sop: Sop, calls: Sequence[ToolCall], writes: Collection[str] | None, optional: Collection[str]
    ) -> None:
        self._required = [tool for step in sop.steps for tool in step.required_tools]
        super().__init__(Rules(), dict.fromkeys(self._required, _ANY_TOOL))
        self._sop, self._calls, self._writes, self._optional = sop, calls, writes, optional

    def perform(self, progress: Progress, path: _Path) -> tuple[list[Progress], _Path]:
        """Do the due step. Return the next states, and the path with the step's calls."""
        assert progress.step is not None
        uses = (use for use in progress.step.tools if use.optional)
        self._progress, self._earlier = progress, path.used
        self._path = replace(path, optional=path.optional.union(*(use.names for use in uses)))
        return perform(self._sop, progress, self), self._path

    def call(self, step: Step, tool: str, arguments: dict[str, Json]) -> Observation:
        line, calls = step_line(step, tool), self._calls
        self._path = path = replace(self._path, lines=self._path.lines | {line})
        if not (places := self._candidates(step, tool)):
            self._path = replace(path, missing=path.missing or Finding(line, None, tool))
            return Observation(UNKNOWN)
        call = calls[places[0]]
        self._take(step, places[0], is_failure_tested=tool in self._sop.tested_tools)
        if not call.ok:
            return Observation(None, call.error or "failed")
        is_needed_once = not self._sop.repeats_steps and self._required.count(tool) == 1
        if is_needed_once and any(calls[i].ok and calls[i].result != call.result for i in places[1:]):
            return Observation(UNKNOWN)  # the log does not say which of them the agent went by
        return Observation(recorded_result(call))

    def supply(self, step: Step, output: Output | None, reason: str) -> Json:
        return UNKNOWN

    def absent(self, step: Step, output: Output) -> Json:
        """Return an optional tool's output if it was called once. A lacking field may be a misspelling."""
        if output.tool in step.required_tools:
            return None if normalize_name(output.name) in self._optional else UNKNOWN
        made = [call for call in self._calls if call.name == output.tool and call.ok]
        with suppress(KeyError):
            if len(made) == 1 and (result := recorded_result(made[0])) is not UNKNOWN:
                return output.find_in(result)
        return UNKNOWN

    def _candidates(self, step: Step, tool: str) -> list[int]:
        """Return the unused calls that could be the step's, the likeliest first."""
        names, calls = next(use.names for use in step.tools if use.name == tool), self._calls
        items = {normalize_name(item.loop.item) for item in self._progress.items}
        free = (
            i for i, c in enumerate(calls) if c.name in names and not c.refused and i not in self._path.used
        )
        odd = {place: self._odd_arguments(calls[place]) for place in free}
        places = [place for place in odd if not odd[place]] or [i for i in odd if items.isdisjoint(odd[i])]
        is_retry_stated = tool in self._sop.tested_tools and any(b.limit is not None for b in step.branches)
        writes = self._writes
        awaited = (i for i in self._earlier if writes is None or tool in writes or calls[i].name in writes)
        last = max(awaited, default=-1)
        return sorted(places, key=lambda i: (not (calls[i].ok or is_retry_stated), i < last, i))

    def _odd_arguments(self, call: ToolCall) -> list[str]:
        """Return the arguments that differ from the known fact of the same name."""
        facts = self._progress.facts
        pairs = ((normalize_name(name), value) for name, value in call.arguments.items())
        known = ((key, value) for key, value in pairs if facts.get(key, UNKNOWN) is not UNKNOWN)
        return [k for k, value in known if not (can_be_reworded(facts[k]) or values_equal(value, facts[k]))]

    def _take(self, step: Step, place: int, *, is_failure_tested: bool) -> None:
        """Add a call to the path, with what is wrong or doubtful about it."""
        calls, path, call = self._calls, self._path, self._calls[place]
        pending = [i for i in self._earlier if i > place or not came_back_before(calls[i], call)]
        writes, doubt = self._writes or (), None
        early = [i for i in pending if i > place and calls[i].name in writes and call.name in writes]
        if call.name in writes and (early or any(calls[i].name not in writes for i in pending)):
            path = replace(path, early=(*path.early, place))
        elif any(i > place and calls[i].name in writes for i in pending):  # it read before the write
            path = replace(path, missing=path.missing or Finding(step_line(step, call.name), None, call.name))
        elif pending and self._writes is None:
            doubt = f"`{call.name}` did not wait for an earlier step. {_NAME_THE_WRITES}"
        if odd := self._odd_arguments(call):
            doubt = f"`{call.name}` got another `{odd[0]}` than the inputs or results give."
        if not (call.ok or is_failure_tested):
            doubt = f"`{call.name}` failed, and the log does not say whether the agent was at fault."
        self._path = replace(path, used=(*path.used, place), doubt=path.doubt or doubt)


_ANY_TOOL = ToolSpec(name="", description="", parameters={})
