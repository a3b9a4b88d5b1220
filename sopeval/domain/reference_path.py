"""What a task should look like, as far as the SOP's markup, its rules and the task's row can tell.

Most users write no rules.py, so some values are unknown. An unknown value is never guessed: whatever
rests on it is unknown too.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sopeval.core.errors import ToolError
from sopeval.core.records import ExpectedStep, ToolCall
from sopeval.core.values import Json, normalize_name, number
from sopeval.domain.tools.environment import Environment
from sopeval.domain.tools.isolation import ToolCrash, ToolTimeout
from sopeval.sop.engine import CannotFollow, Executor, Unstated, successful_call
from sopeval.sop.model import Branch, Output, Sop, Step
from sopeval.sop.rules import Facts, Rules

# A tool that hangs would otherwise cost its whole time limit for every task, before the run has begun.
_MOST_TIMEOUTS = 2


@dataclass(frozen=True)
class Forecast:
    """None is unknown."""

    tools: list[str] | None
    steps: list[ExpectedStep] | None
    """An output or argument that is unknown is left out."""
    answer: dict[str, Json] | None


def forecast(
    sop: Sop,
    rules: Rules,
    inputs: Mapping[str, Json],
    tools: Environment,
    row: Mapping[str, str],
    timeouts: Counter[str],
) -> Forecast:
    """Follow the SOP. An output that no tool or rule gives is taken from the row's column of its name.

    `timeouts` counts each tool's hung calls, and is shared by a domain's tasks.
    """
    if not sop.steps:
        return Forecast(None, None, None)
    executor = _Forecaster(inputs, rules, tools, row, timeouts)
    done: list[ExpectedStep] = []
    ahead: list[Step | None] = [sop.steps[0]]
    while len(ahead) == 1 and (step := ahead[0]) is not None:
        done.append(executor.attempt(step))
        targets = (sop.after(step, branch) for branch in executor.leave(step))
        ahead = list({target and target.number: target for target in targets}.values())
    called = list(dict.fromkeys(call.name for expected in done for call in expected.tool_calls))
    # An SOP that names no tool says nothing of them, which is not to say that none is needed.
    says_which = any(step.required_tools for step in sop.steps)
    if len(ahead) > 1:
        return Forecast(_on_every_path(sop, ahead, called) if says_which else None, None, None)
    answer = None if executor.unsure_of_answer else executor.answer
    return Forecast(called if says_which else None, done, answer)


def _on_every_path(sop: Sop, starts: Sequence[Step | None], called: list[str]) -> list[str] | None:
    """The task's tools, if it makes no difference to them which path is taken from here."""
    always: dict[int, set[str]] = {0: set(called)}  # 0 is the end
    ever: dict[int, set[str]] = {0: set(called)}

    def joined(steps: Sequence[Step | None]) -> tuple[set[str], set[str]]:
        numbers = [step.number if step else 0 for step in steps]
        return set.intersection(*(always[n] for n in numbers)), set.union(*(ever[n] for n in numbers))

    for step in reversed(sop.steps):
        sure, possible = joined([sop.after(step, branch) for branch in step.exits])
        always[step.number] = sure.union(step.required_tools)
        ever[step.number] = possible.union(step.required_tools)
    sure, possible = joined(starts)
    written = (tool for step in sop.steps for tool in step.required_tools if tool in sure)
    return list(dict.fromkeys([*called, *written])) if sure == possible else None


class _Unknown(Unstated):
    """A value was needed that cannot be known."""


class _PartialFacts(Facts):
    def __init__(self, known: Mapping[str, Json], unknown: set[str]) -> None:
        super().__init__(known)
        self._unknown = unknown
        self.unseen: set[str] = set()
        """The step's tools whose results are unknown. Any name might be in one."""

    def __getitem__(self, name: str) -> Json:
        if normalize_name(name) not in self._values and (
            self.unseen or normalize_name(name) in self._unknown
        ):
            raise _Unknown
        return super().__getitem__(name)

    def results(self, tool: str) -> list[Json]:
        if tool in self.unseen:
            raise _Unknown
        return super().results(tool)

    def has(self, name: str) -> bool:
        return normalize_name(name) in self._values

    def forget(self, name: str) -> None:
        self._values.pop(normalize_name(name), None)


class _Forecaster(Executor):
    def __init__(
        self,
        inputs: Mapping[str, Json],
        rules: Rules,
        tools: Environment,
        row: Mapping[str, str],
        timeouts: Counter[str],
    ) -> None:
        super().__init__(inputs, rules, {spec.name: spec for spec in tools.specs})
        self._tools = tools
        self._row = row
        self._timeouts = timeouts
        self._pending: set[str] = set()
        self._unknown: set[str] = set()
        self._doubtful_answers: set[str] = set()
        self._guided = False

    @property
    def unsure_of_answer(self) -> bool:
        """An answer that leans on the row's own columns does not show that the task can be won."""
        return self._guided or bool(self._doubtful_answers)

    def attempt(self, step: Step) -> ExpectedStep:
        facts = _PartialFacts(self.known, self._unknown)
        calls = [call for tool in step.required_tools for call in self._make_calls(tool, step, facts)]
        outputs = {}
        self._pending = {normalize_name(output.name) for output in step.outputs}
        # An output that only the Next lines state must wait for the values that they test.
        for output in sorted(step.outputs, key=self._has_source, reverse=True):
            name = normalize_name(output.name)
            try:
                outputs[output.name] = self.known[name] = self._work_out(output, step, facts)
            except _Unknown:
                self._unknown.add(name)
                self.known.pop(name, None)
                facts.forget(name)
                self._doubtful_answers |= {name} if output.is_answer else set()
            else:
                self._unknown.discard(name)
                facts.add(name, self.known[name])
                if output.is_answer:
                    self._set_answer(output.name, self.known[name])
                    if self._guided:  # it may be the label itself, which is no finding of the SOP's
                        del outputs[output.name]
            self._pending.discard(name)
        return ExpectedStep(step=step.number, tool_calls=calls, outputs=outputs)

    def leave(self, step: Step) -> list[Branch | None]:
        """The exits that the task may take. Where there is just one, its answers are set."""
        exits = self._possible_exits(step)
        for name, value in (pair for branch in exits if branch for pair in branch.finish_with):
            if len(exits) == 1:
                self._set_answer(name, value)
            else:
                self._doubtful_answers.add(normalize_name(name))
        return exits

    def _has_source(self, output: Output) -> bool:
        return bool(output.tool) or normalize_name(output.name) in self._rules.outputs

    def _set_answer(self, name: str, value: Json) -> None:
        self.answer[name] = value
        self._doubtful_answers.discard(normalize_name(name))

    def _make_calls(self, tool: str, step: Step, facts: _PartialFacts) -> list[ToolCall]:
        try:
            planned = self._calls_to(tool, step, facts)
        except Unstated:
            facts.unseen.add(tool)
            required = self._specs[tool].required if tool in self._specs else []
            known = [name for name in required if facts.has(name)]
            return [ToolCall(name=tool, arguments=self._filled(tool, known, facts) if known else {})]
        if self._timeouts[tool] >= _MOST_TIMEOUTS or not self._worth_calling(tool, step):
            facts.unseen.add(tool)
            return [ToolCall(name=tool, arguments=arguments) for arguments in planned]
        calls = []
        for arguments in planned:
            try:
                facts.add_result(tool, result := self._tools.run(tool, arguments))
                calls.append(successful_call(tool, arguments, result))
            except ToolError as error:
                facts.unseen |= {tool} if isinstance(error, ToolCrash) else set()
                self._timeouts[tool] += isinstance(error, ToolTimeout)
                calls.append(ToolCall(name=tool, arguments=arguments, ok=False, error=str(error)))
        return calls

    def _worth_calling(self, tool: str, step: Step) -> bool:
        """A user's tool may act on the world, so it is left alone unless something reads its result."""
        has_rules = bool(self._rules.outputs or self._rules.tool_calls)
        is_ours = self._tools.tools[tool].timeout is None
        return is_ours or has_rules or any(output.tool == tool for output in step.outputs)

    def _work_out(self, output: Output, step: Step, facts: _PartialFacts) -> Json:
        try:
            if output.tool:
                self._check_result(output, output.tool, step, facts)
            elif not self._has_source(output) and len(self._possible_exits(step)) > 1:
                raise _Unknown  # the Next lines may state it, but not which of them does
            return self._value_of(output, step, facts)
        except Unstated:
            for column, cell in self._row.items():
                if cell and normalize_name(column) == normalize_name(output.name):
                    self._guided = True
                    return cell
            raise _Unknown from None

    def _check_result(self, output: Output, tool: str, step: Step, facts: _PartialFacts) -> None:
        """An output is null if its call fails. That says nothing of an optional tool, or a misspelt name."""
        results = facts.results(tool)
        if tool not in step.required_tools:
            raise _Unknown
        if results and self._tools.tools[tool].timeout is not None:
            try:
                output.find_in(results[-1])
            except KeyError:
                raise _Unknown from None

    def _possible_exits(self, step: Step) -> list[Branch | None]:
        known, unknown = self.known, self._unknown | self._pending
        exits: list[Branch | None] = []
        for branch in step.exits:
            tests = branch.conditions if branch else ()
            decided = [test for test in tests if normalize_name(test.name) not in unknown]
            for test in decided:
                if test.operator not in ("is", "is not"):
                    _refuse_dressed_number(test.name, known.get(normalize_name(test.name)), step)
            if all(test.holds(known) for test in decided):
                exits.append(branch)
                if len(decided) == len(tests):
                    break
        return exits


def _refuse_dressed_number(name: str, value: Json, step: Step) -> None:
    """Every comparison with `$1,200` would be false, and the task would silently take the wrong branch."""
    if isinstance(value, str) and number(value) is None and any(map(str.isdigit, value)):
        raise CannotFollow(
            f"step {step.number} compares `{name}` with a number, but it is {value!r}. "
            "Write it as a plain number, such as 1200.5"
        )
