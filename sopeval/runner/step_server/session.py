"""One pass through an SOP: which step is open, and what has happened in each."""

import re
from collections.abc import Mapping

from sopeval.core.answers import Answer, pick_fields
from sopeval.core.errors import BadCall, ToolError
from sopeval.core.records import RUN_SOP, SUBMIT_ANSWER, DeliveredStep
from sopeval.core.tools import Toolbox, ToolResult, ToolSpec
from sopeval.core.values import Json, normalize_name, to_text, values_equal
from sopeval.domain.tools.tool import Dataset
from sopeval.runner.step_server.specs import RUN_SOP_TOOL, submit_spec
from sopeval.sop.model import Branch, Sop, Step
from sopeval.sop.monitor import Ledger, Made, Refusal, StepCheck

LARGEST_STEP_OUTPUT = 51_200  # bytes, as in sop-mcp
COMPLETE = "SOP execution complete."
_ACCEPTED = ToolResult('{"accepted": true}')


class SopRun:
    """A Toolbox of `run_sop`, the domain's tools and `submit_answer`. It holds a model to order alone.

    Carrying all three lets it tie each call to its step.
    """

    def __init__(self, sop: Sop, tools: Toolbox) -> None:
        self.sop = sop
        self.steps: list[DeliveredStep] = []
        self.answer: Answer | None = None
        self.failure: str | None = None
        """Why the run was ended unfinished."""
        self.due: int | None = 0
        """The step to report next: 0 starts the SOP, and None is after its end."""
        self._tools = tools
        self._reported: int | None = None

    @property
    def specs(self) -> list[ToolSpec]:
        submit = [submit_spec(self.sop)] if self.sop.answer_fields else []
        return [RUN_SOP_TOOL.spec, *self._tools.specs, *submit]

    async def call(self, name: str, arguments: Mapping[str, Json]) -> ToolResult:
        try:
            if self.answer is not None:
                if name == SUBMIT_ANSWER and values_equal(
                    pick_fields(arguments, list(self.answer)), self.answer
                ):
                    return _ACCEPTED
                raise ToolError("This run is over. It has its answer.")
            if self.failure:
                raise ToolError(f"This run is over. {self.failure}")
            if name == RUN_SOP:
                return ToolResult(to_text(self._report(**_checked(arguments))))
            if name == SUBMIT_ANSWER:
                self._submit(arguments)
                return _ACCEPTED
            if self.due:
                self.steps[-1].tool_calls.append(name)
            return await self._use(name, arguments)
        except ToolError as error:
            return ToolResult.failure(error)

    async def _use(self, name: str, arguments: Mapping[str, Json]) -> ToolResult:
        return await self._tools.call(name, arguments)

    def _submit(self, arguments: Mapping[str, Json]) -> None:
        fields = list(self.sop.answer_fields)
        answer = pick_fields(arguments, fields)
        if missing := [name for name in fields if name not in answer]:
            raise BadCall(f"{SUBMIT_ANSWER} needs a value for: {', '.join(missing)}.")
        self._admit_answer(arguments)
        self.answer = answer

    def _admit_answer(self, arguments: Mapping[str, Json]) -> None:
        """Raise ToolError if no answer can be taken yet."""

    def _report(self, sop_name: str, current_step: int, step_output: str) -> dict[str, Json]:
        total = len(self.sop.steps)
        if sop_name != self.sop.name:
            raise BadCall(f"There is no SOP named {sop_name!r}. Available: {self.sop.name}.")
        if len(step_output.encode()) > LARGEST_STEP_OUTPUT:
            raise BadCall(f"step_output is over {LARGEST_STEP_OUTPUT} bytes. Shorten it.")
        if not 0 <= current_step <= total:
            raise BadCall(f"current_step must be from 0 to {total}. {self._what_is_due()}")
        # Order comes first, so that no error asks for the results of a step that has not been released.
        if current_step not in (self.due, self._reported):
            raise BadCall(f"Steps come in order. {self._what_is_due()}")
        if current_step >= 1 and not step_output.strip():
            raise BadCall(f"step_output is required: give the results of step {current_step}.")
        if current_step == self.due:  # a repeated report gets the same reply again
            self._move_to(self._close(self.sop.steps[current_step - 1], step_output) if current_step else 1)
        return self._reply()

    def _close(self, step: Step, step_output: str) -> int | None:
        """Accept a step's report, or raise ToolError. Returns the step to release next, if any."""
        self.steps[-1].step_output = step_output
        return step.number + 1

    def _move_to(self, number: int | None) -> None:
        self._reported, self.due = self.due, None
        if number is not None and number <= len(self.sop.steps):
            self.due = number
            self._open(self.sop.steps[number - 1])

    def _open(self, step: Step) -> None:
        parts = [self._opening() if step.number == 1 else "", headed(step, self.sop)]
        self.steps.append(DeliveredStep(step=step.number, instruction="\n\n".join(parts).strip()))

    def _opening(self) -> str:
        return self.sop.preamble

    def _reply(self) -> dict[str, Json]:
        return {
            "sop_name": self.sop.name,
            "sop_version": self.sop.version,
            "current_step": self._reported,
            "total_steps": len(self.sop.steps),
            "instruction": self.steps[-1].instruction if self.due else COMPLETE,
        }

    def _what_is_due(self) -> str:
        if self.due is None:
            return COMPLETE
        if self.due == 0:
            return "Start with current_step 0."
        return f"Do step {self.due}, then report it with current_step {self.due}."


class LookaheadRun(SopRun):
    """The first step comes with an outline of the rest."""

    def _opening(self) -> str:
        ahead = [line for step in self.sop.steps[1:] for line in _outlined(step)]
        outline = ["Outline of the steps ahead. Each is released in full in its turn:", *ahead]
        return "\n\n".join([self.sop.preamble, "\n".join(outline)]) if ahead else self.sop.preamble


def headed(step: Step, sop: Sop) -> str:
    """A step as it is handed over on its own."""
    return f"Step {step.number} of {len(sop.steps)}\n\n{step.text}"


def _checked(arguments: Mapping[str, Json]) -> dict[str, Json]:
    if (output := arguments.get("step_output")) is not None:
        arguments = {**arguments, "step_output": to_text(output)}  # models often send the object itself
    checked: dict[str, Json] = RUN_SOP_TOOL.run(Dataset([]), arguments)
    return checked


def _outlined(step: Step) -> list[str]:
    return [f"- Step {step.number}: {step.title}", *(f"  - {_spelled(branch)}" for branch in step.branches)]


def _spelled(branch: Branch) -> str:
    tests = " and ".join(f"`{test.name}` {test.operator} `{test.value}`" for test in branch.conditions)
    settings = ", ".join(f"`{name}` = `{value}`" for name, value in branch.finish_with)
    action = (
        f"go to step {branch.go_to}" if branch.go_to else f"finish with {settings}" if settings else "finish"
    )
    return f"{f'If {tests}' if tests else 'Otherwise'}, {action}."


RETRIES = 3


class VerifiedRun(SopRun):
    """Steps are still released one by one, but only those on the SOP's branch are checked."""

    def __init__(
        self, sop: Sop, tools: Toolbox, inputs: Mapping[str, Json], id_name: str | None = None
    ) -> None:
        """`id_name` is the input that identifies the task. If not given, the first call sets it."""
        super().__init__(sop, tools)
        self._specs = {spec.name: spec for spec in tools.specs}
        self._ledger = Ledger(
            {normalize_name(name): value for name, value in inputs.items()},
            id_name and normalize_name(id_name),
        )
        self._on_branch = 1  # steps before this one are done, or passed over by a Next line
        self._unclaimed: list[Made] = []  # calls made ahead of their step
        self._refusals: list[str] = []
        self.check = StepCheck(sop.steps[0], self._specs, self._ledger)

    async def call(self, name: str, arguments: Mapping[str, Json]) -> ToolResult:
        try:
            return await super().call(name, arguments)
        except Refusal as refusal:
            return self.refuse(str(refusal))

    def refuse(self, reason: str) -> ToolResult:
        """Count a refusal against the open step. One too many ends the run."""
        self._refusals.append(reason)
        if self.steps:
            self.steps[-1].refusals.append(reason)
        if len(self._refusals) > RETRIES:
            self.failure = f"Refused {len(self._refusals)} times in a row. The last reason: {reason}"
            reason = f"{reason} No retries are left, so this run is over."
        return ToolResult.failure(BadCall(reason))

    async def _use(self, name: str, arguments: Mapping[str, Json]) -> ToolResult:
        if self.due and self.due < self._on_branch:
            raise Refusal(f'A Next line passes over step {self.due}. Report it with step_output "skipped".')
        if objection := self.check.objection(arguments):
            raise Refusal(objection)
        made = Made(name, arguments, await super()._use(name, arguments))
        for argument, value in arguments.items():
            if made.result.ok and normalize_name(argument) == self._ledger.id_name:
                self._ledger.values.setdefault(normalize_name(argument), value)
        is_due = self.due and self._is_for(self.check.step, name)
        (self.check.calls if is_due else self._unclaimed).append(made)
        return made.result

    def _admit_answer(self, arguments: Mapping[str, Json]) -> None:
        if self.due is not None:
            raise Refusal(f"The SOP has not ended. Call {RUN_SOP}. {self._what_is_due()}")

    def _close(self, step: Step, step_output: str) -> int | None:
        if step.number < self._on_branch:
            return super()._close(step, step_output)
        outputs = self.check.accept(step_output, fill=False)
        self.steps[-1].step_output = step_output
        return step.number + 1 if self._follow(step, outputs) else None

    def _follow(self, step: Step, outputs: Mapping[str, Json]) -> int | None:
        """Take in a step's outputs. Returns the step that its Next lines lead to, or None to finish."""
        for name, value in outputs.items():
            self._ledger.values[normalize_name(name)], self._ledger.steps[normalize_name(name)] = (
                value,
                step.number,
            )
        branch = step.branch_taken(self._ledger.values)
        target = branch.go_to if branch else step.number + 1
        self._on_branch = target or self._on_branch
        return target

    def _move_to(self, number: int | None) -> None:
        self._refusals = []
        super()._move_to(number)

    def _open(self, step: Step) -> None:
        super()._open(step)
        self.check = StepCheck(step, self._specs, self._ledger)
        if step.number >= self._on_branch:
            early, self._unclaimed = self._unclaimed, []
            for made in early:
                fits = self._is_for(step, made.name) and not self.check.objection(made.arguments)
                (self.check.calls if fits else self._unclaimed).append(made)

    def _is_for(self, step: Step, tool: str) -> bool:
        return any(use.name == tool for use in step.tools) or any(out.tool == tool for out in step.outputs)


# A step can use a fact without naming it ("add the four scores"), so this many are always kept.
RECENT_FACTS = 32
_NAME = re.compile(r"`([^`\n]+)`|([\w-]+)")


class ScopedRun(VerifiedRun):
    """The server takes the branches, and reads from tool results whatever they hold."""

    def __init__(
        self, sop: Sop, tools: Toolbox, inputs: Mapping[str, Json], id_name: str | None = None
    ) -> None:
        super().__init__(sop, tools, inputs, id_name)
        self._facts: dict[str, Json] = {}
        self._declares_tools = any(step.tools for step in sop.steps)
        self._last_named: dict[str, int] | None = None

    @property
    def offered(self) -> list[str]:
        """The open step's tools. An SOP that declares none may use any."""
        if not self.due:
            return []
        step = self.check.step
        declared = [
            *(use.name for use in step.tools),
            *(output.tool for output in step.outputs if output.tool),
        ]
        if not self._declares_tools:
            return list(self._specs)
        return [name for name in dict.fromkeys(declared or _names_in(step.text)) if name in self._specs]

    @property
    def at_last_step(self) -> bool:
        """Whether the answer can stand for the open step's report, which saves a turn."""
        return self.due == len(self.sop.steps)

    @property
    def can_close(self) -> bool:
        """Whether the open step needs nothing more from the model."""
        return bool(self.due) and self.check.needs_no_report

    async def _use(self, name: str, arguments: Mapping[str, Json]) -> ToolResult:
        if name not in (offered := self.offered):
            if not self.due:
                raise Refusal(f"No step is open. {self._what_is_due()}")
            raise Refusal(
                f"Step {self.due} does not use {name}. Its tools are: {', '.join(offered) or 'none'}."
            )
        return await super()._use(name, arguments)

    def _is_for(self, step: Step, tool: str) -> bool:
        return True  # no other call gets through

    def _admit_answer(self, arguments: Mapping[str, Json]) -> None:
        if self.at_last_step:
            self.check.require_tools()
            self.steps[-1].step_output = to_text(self.check.found | dict(arguments))
            self._move_to(None)
        elif self.due:
            self.check.require_tools()
            raise Refusal(f"It is too early for {SUBMIT_ANSWER}. Report step {self.due} first.")
        super()._admit_answer(arguments)

    def _close(self, step: Step, step_output: str) -> int | None:
        outputs = self.check.accept(step_output, fill=True)
        self.steps[-1].step_output = to_text(outputs) if outputs else step_output
        target = self._follow(step, outputs)
        branch = step.branch_taken(self._ledger.values)
        learned = (outputs or self._notes(step, step_output)) | dict(branch.finish_with if branch else ())
        for name, value in learned.items():
            self._facts.pop(name, None)  # so that the newest stands last
            self._facts[name] = value
        self._forget(target or len(self.sop.steps) + 1)
        return target

    def _notes(self, step: Step, step_output: str) -> dict[str, Json]:
        """With no outputs declared, a later step may need anything that this one saw or said."""
        results = [{call.name: call.value} for call in self.check.calls if call.result.ok]
        notes = {f"step_{step.number}_results": results, f"step_{step.number}_output": step_output}
        return {name: note for name, note in notes.items() if note}

    def _forget(self, next_step: int) -> None:
        """Drop old facts that nothing ahead names, so that tokens grow only in step with the SOP's length."""
        old = list(self._facts)[:-RECENT_FACTS]
        if old and self._last_named is None:
            self._last_named = self._find_last_named()
        for name in old:
            if (self._last_named or {}).get(normalize_name(name), 0) < next_step:
                del self._facts[name]

    def _find_last_named(self) -> dict[str, int]:
        last: dict[str, int] = {}
        for step in self.sop.steps:
            specs = [self._specs[use.name] for use in step.tools if use.name in self._specs]
            arguments = [name for spec in specs for name in spec.arguments]
            last |= {normalize_name(name): step.number for name in [*_names_in(step.text), *arguments]}
        return last | {normalize_name(name): len(self.sop.steps) + 1 for name in self.sop.answer_fields}

    def _opening(self) -> str:
        return ""

    def _reply(self) -> dict[str, Json]:
        overview = {"overview": self.sop.preamble} if self._reported == 0 else {}
        scope = {"open_step": self.due, "tools": self.offered, "facts": self._facts}
        return super()._reply() | overview | scope


def _names_in(text: str) -> list[str]:
    return [quoted or bare for quoted, bare in _NAME.findall(text)]
