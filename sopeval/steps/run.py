"""One pass through an SOP: which step is open, and what has happened in each."""

from collections.abc import Mapping

from sopeval.answers import Answer, pick_fields
from sopeval.errors import BadCall, ToolError
from sopeval.records import RUN_SOP, SUBMIT_ANSWER, DeliveredStep
from sopeval.sop.model import Branch, Sop, Step
from sopeval.steps.specs import RUN_SOP_TOOL, submit_spec
from sopeval.tools.dataset import Dataset
from sopeval.tools.tool import ToolSpec
from sopeval.tools.toolbox import Toolbox, ToolResult
from sopeval.values import Json, same, to_text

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
                if name == SUBMIT_ANSWER and same(pick_fields(arguments, list(self.answer)), self.answer):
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
