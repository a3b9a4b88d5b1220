"""One agent's pass through an SOP on the step server: which step is open, and what happened in each."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from sopeval.core.answers import Answer, pick_fields
from sopeval.core.errors import BadCall, ToolError
from sopeval.core.records import RUN_SOP, SUBMIT_ANSWER, DeliveredStep
from sopeval.core.tools import Toolbox, ToolResult, ToolSpec, result_value
from sopeval.core.values import Json, as_object, normalize_name, number, to_text, values_equal
from sopeval.domain.tools.tool import Dataset
from sopeval.runner.step_server.specs import NEXT_STEP, RUN_SOP_TOOL, submit_spec
from sopeval.sop.conditions import render
from sopeval.sop.model import Branch, Sop, Step
from sopeval.sop.monitor import Monitor, Refusal
from sopeval.sop.step_report import read_report

LARGEST_STEP_OUTPUT = 51_200  # bytes, as in sop-mcp
COMPLETE = "SOP execution complete."
RETRIES = 3
# A step can use a fact without naming it ("add the four scores"), so this many are always kept.
RECENT_FACTS = 32
_ACCEPTED = ToolResult('{"accepted": true}')
_NAME = re.compile(r"`([^`\n]+)`|([\w-]+)")


@dataclass(frozen=True)
class Policy:
    """What a session does beyond releasing the steps in order."""

    look_ahead: bool = False
    """The first step comes with an outline of the rest."""
    verify: bool = False
    """A step is accepted only on the evidence of its calls, and an answer only at the SOP's end."""
    fresh: bool = False
    """Each reply holds the facts so far, so that its step can be done in a fresh context."""

    @property
    def scope(self) -> bool:
        """True if the server also picks the tools, reads their results and takes the branches."""
        return self.verify and self.fresh


POLICIES = {
    "mcp": Policy(),
    "mcp-lookahead": Policy(look_ahead=True),
    "mcp-verified": Policy(verify=True),
    "mcp-scoped": Policy(verify=True, fresh=True),
    "mcp-fresh": Policy(fresh=True),
}


class StepSession:
    """A Toolbox of `run_sop`, the domain's tools and `submit_answer`, so that it can tie calls to steps."""

    def __init__(
        self, sop: Sop, tools: Toolbox, policy: Policy, inputs: Mapping[str, Json], id_name: str | None = None
    ) -> None:
        self.sop, self.policy = sop, policy
        self.steps: list[DeliveredStep] = []
        self.answer: Answer | None = None
        self.failure: str | None = None
        """Why the run was ended unfinished."""
        self.due: int | None = 0
        """The step to report next: 0 starts the SOP, and None is after its end."""
        self._tools = tools
        self._specs = {spec.name: spec for spec in tools.specs}
        self.monitor = Monitor(sop, inputs, self._specs, id_name)
        """It hears of calls and reports only under `verify`."""
        self._facts = _CarriedFacts(sop, self._specs)
        self._reported: int | None = None
        self._refusals = 0  # in the open step

    @property
    def specs(self) -> list[ToolSpec]:
        submit = [submit_spec(self.sop)] if self.sop.answer_fields else []
        return [RUN_SOP_TOOL.spec, *self._specs.values(), *submit]

    @property
    def offered(self) -> list[str]:
        """The tools for the open step: under `scope` its own, unless the SOP declares none."""
        if not self.due:
            return []
        if not (self.policy.scope and any(step.tools for step in self.sop.steps)):
            return list(self._specs)
        step = self.monitor.step
        return [name for name in step.named_tools or _names_in(step.text) if name in self._specs]

    @property
    def at_last_step(self) -> bool:
        """True if the answer can stand for the open step's report, which saves a turn."""
        return self.policy.scope and self.due == len(self.sop.steps)

    @property
    def can_close(self) -> bool:
        """True if the server can close the open step with nothing more from the agent."""
        return self.policy.scope and bool(self.due) and self.monitor.can_auto_close

    @property
    def shows_answer(self) -> bool:
        """True if the facts hold a whole answer that the server worked out, and the open step leaves it."""
        step = self.monitor.step
        stated = [name for branch in step.branches for name, _ in branch.finish_with]
        reopened = [*(output.name for output in step.outputs), *stated] if self.due else []
        fields = set(map(normalize_name, self.sop.answer_fields))
        return bool(fields) and fields <= self._facts.by_server - set(map(normalize_name, reopened))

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
            return await self._use(name, arguments)
        except ToolError as error:
            return ToolResult.failure(error)
        except Refusal as refusal:
            return self._refuse(str(refusal))

    def _refuse(self, reason: str) -> ToolResult:
        """Count a refusal against the open step. One too many ends the run."""
        self._refusals += 1
        if self.steps:
            self.steps[-1].refusals.append(reason)
        if self._refusals > RETRIES:
            self.failure = f"Refused {self._refusals} times in a row. The last reason: {reason}"
            reason = f"{reason} No retries are left, so this run is over."
        return ToolResult.failure(BadCall(reason))

    @property
    def _is_passed_over(self) -> bool:
        """True if the open step is released only to be reported as skipped."""
        return bool(self.due) and self.due != self.monitor.step.number

    async def _use(self, name: str, arguments: Mapping[str, Json]) -> ToolResult:
        if self.due:
            self.steps[-1].tool_calls.append(name)
        if not self.policy.verify:
            return await self._tools.call(name, arguments)
        if self.policy.scope and name not in (offered := self.offered):
            if not self.due:
                raise Refusal(f"No step is open. {self._what_is_due()}")
            raise Refusal(
                f"Step {self.due} does not use {name}. Its tools are: {', '.join(offered) or 'none'}."
            )
        if self._is_passed_over:
            raise Refusal(f'A Next line passes over step {self.due}. Report it with step_output "skipped".')
        if objection := self.monitor.objection(arguments):
            raise Refusal(objection)
        result = await self._tools.call(name, arguments)
        self.monitor.observe(result.of_call(name, arguments), in_step=self.policy.scope)
        return result

    def _submit(self, arguments: Mapping[str, Json]) -> None:
        fields = list(self.sop.answer_fields)
        answer = pick_fields(arguments, fields)
        if missing := [name for name in fields if name not in answer]:
            raise BadCall(f"{SUBMIT_ANSWER} needs a value for: {', '.join(missing)}.")
        if self.policy.verify and self.due and not self._is_passed_over:
            may_end = self.at_last_step or self.monitor.may_end
            if may_end or self.policy.scope:
                self.monitor.require_tools()
            if may_end:  # the answer stands for the step's report
                self.steps[-1].step_output = to_text(self.monitor.found | dict(arguments))
                self._move_to(None)
            elif self.policy.scope:
                raise Refusal(f"It is too early for {SUBMIT_ANSWER}. Report step {self.due} first.")
        if self.policy.verify and self.due is not None:
            raise Refusal(f"The SOP has not ended. Call {RUN_SOP}. {self._what_is_due()}")
        self.answer = answer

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
            self._move_to(self._close(current_step, step_output) if current_step else 1)
        return self._reply()

    def _close(self, number: int, step_output: str) -> int | None:
        """Accept a step's report, or raise Refusal. Returns the step to release next, if any."""
        if self.policy.fresh and not self.policy.verify:
            return self._take_on_trust(self.sop.steps[number - 1], step_output)
        if not self.policy.verify or self._is_passed_over:
            self.steps[-1].step_output = step_output
            return number + 1
        found = self.monitor.found
        visit = self.monitor.close(step_output, fill=self.policy.scope)
        following = self.monitor.progress.step
        if not self.policy.scope:
            self.steps[-1].step_output = step_output
            return number + 1 if following else None
        self.steps[-1].step_output = to_text(visit.outputs) if visit.outputs else step_output
        # With no outputs declared, a later step may need anything that this one saw or said.
        results = [{call.name: result_value(call.result or "")} for call in visit.calls if call.ok]
        notes = {f"step_{number}_results": results, f"step_{number}_output": step_output}
        learned = visit.outputs or {name: note for name, note in notes.items() if note}
        stated = dict(visit.exit.finish_with if visit.exit else ())
        target = following.number if following else None
        self._facts.add({**learned, **stated}, target, by_server=[*found, *stated])
        return target

    def _take_on_trust(self, step: Step, step_output: str) -> int | None:
        """Keep a report's outputs as facts, unchecked. Returns the step that it names as the next."""
        given = read_report(step_output, [*step.outputs, NEXT_STEP])
        needed = [*step.outputs, *([NEXT_STEP] if step.branches else [])]
        if missing := [output.name for output in needed if output.name not in given]:
            raise BadCall(f"The report of step {step.number} has no value for: {', '.join(missing)}.")
        target = number(given.get(NEXT_STEP.name, step.number + 1))
        if target is None or target != int(target) or 0 != target <= step.number:
            raise BadCall(f"{NEXT_STEP.name} must be the number of a step after step {step.number}.")
        self.steps[-1].step_output = step_output
        following = int(target) if 0 < target <= len(self.sop.steps) else None
        note = (as_object(step_output) or {}).get("step_output", step_output)
        outputs = {output.name: given[output.name] for output in step.outputs}
        self._facts.add(outputs or {f"step_{step.number}_output": note}, following)
        return following

    def _move_to(self, number: int | None) -> None:
        self._reported, self.due, self._refusals = self.due, None, 0
        if number is not None and number <= len(self.sop.steps):
            parts = [self._opening() if not self.steps else "", headed(self.sop.steps[number - 1], self.sop)]
            self.steps.append(DeliveredStep(step=number, instruction="\n\n".join(parts).strip()))
            self.due = number

    def _opening(self) -> str:
        ahead = [line for step in self.sop.steps[1:] if self.policy.look_ahead for line in _outlined(step)]
        if not ahead:
            return "" if self.policy.fresh else self.sop.preamble
        outline = ["Outline of the steps ahead. Each is released in full in its turn:", *ahead]
        return "\n\n".join([self.sop.preamble, "\n".join(outline)])

    def _reply(self) -> dict[str, Json]:
        reply = {
            "sop_name": self.sop.name,
            "sop_version": self.sop.version,
            "current_step": self._reported,
            "total_steps": len(self.sop.steps),
            "instruction": self.steps[-1].instruction if self.due else COMPLETE,
        }
        if not self.policy.fresh:
            return reply
        overview = {"overview": self.sop.preamble} if self._reported == 0 else {}
        return reply | overview | {"open_step": self.due, "tools": self.offered, "facts": self._facts.values}

    def _what_is_due(self) -> str:
        if self.due is None:
            return COMPLETE
        if self.due == 0:
            return "Start with current_step 0."
        return f"Do step {self.due}, then report it with current_step {self.due}."


class _CarriedFacts:
    """What a fresh context is told of earlier steps, the newest last."""

    def __init__(self, sop: Sop, specs: Mapping[str, ToolSpec]) -> None:
        self.values: dict[str, Json] = {}
        self.by_server: set[str] = set()
        """The normalized names of those that the server read from a result or a Next line."""
        self._sop, self._specs = sop, specs
        self._last_named: dict[str, int] = {}

    def add(self, learned: Mapping[str, Json], following: int | None, by_server: Iterable[str] = ()) -> None:
        """Add facts, and drop old ones that nothing ahead names, so that tokens grow linearly with steps."""
        self.values = {name: value for name, value in self.values.items() if name not in learned} | dict(
            learned
        )
        self.by_server = (self.by_server - set(map(normalize_name, learned))).union(
            map(normalize_name, by_server)
        )
        ahead = following or len(self._sop.steps) + 1
        for name in list(self.values)[:-RECENT_FACTS]:
            self._last_named = self._last_named or self._find_last_named()
            if self._last_named.get(normalize_name(name), 0) < ahead:
                del self.values[name]

    def _find_last_named(self) -> dict[str, int]:
        last: dict[str, int] = {}
        for step in self._sop.steps:
            specs = [self._specs[use.name] for use in step.tools if use.name in self._specs]
            arguments = [name for spec in specs for name in spec.arguments]
            last |= {normalize_name(name): step.number for name in [*_names_in(step.text), *arguments]}
        return last | {normalize_name(name): len(self._sop.steps) + 1 for name in self._sop.answer_fields}


def headed(step: Step, sop: Sop) -> str:
    """Return a step as it is handed over on its own."""
    return f"Step {step.number} of {len(sop.steps)}\n\n{step.text}"


def _checked(arguments: Mapping[str, Json]) -> dict[str, Json]:
    if (output := arguments.get("step_output")) is not None:
        arguments = {**arguments, "step_output": to_text(output)}  # models often send the object itself
    checked: dict[str, Json] = RUN_SOP_TOOL.run(Dataset([]), arguments)
    return checked


def _names_in(text: str) -> list[str]:
    return list(dict.fromkeys(quoted or bare for quoted, bare in _NAME.findall(text)))


def _outlined(step: Step) -> list[str]:
    return [f"- Step {step.number}: {step.title}", *(f"  - {_spelled(branch)}" for branch in step.branches)]


def _spelled(branch: Branch) -> str:
    settings = ", ".join(f"`{name}` = `{value}`" for name, value in branch.finish_with)
    action = (
        f"go to step {branch.go_to}" if branch.go_to else f"finish with {settings}" if settings else "finish"
    )
    return f"{f'If {render(branch.conditions)}' if branch.conditions else 'Otherwise'}, {action}."
