"""One pass through an SOP: which step is open, and what has happened in each."""

from collections.abc import Mapping

from sopeval.errors import BadCall, ToolError
from sopeval.records import RUN_SOP, DeliveredStep
from sopeval.sop.model import Sop
from sopeval.tools.dataset import Dataset
from sopeval.tools.tool import ToolSpec, make_tool
from sopeval.tools.toolbox import DomainTools, ToolResult
from sopeval.values import Json, to_text

LARGEST_STEP_OUTPUT = 51_200  # bytes, as in sop-mcp
COMPLETE = "SOP execution complete."

# Only checks and converts the arguments: the state that acts on them is in SopRun.
_RUN_SOP = make_tool(
    RUN_SOP,
    "Get the next step of an SOP. Start with current_step 0. After each step, call again with that "
    "step's number as current_step and its results as step_output.",
    {"sop_name": str, "current_step": int, "step_output": str},
    lambda _, arguments: arguments,
    defaults={"current_step": 0, "step_output": ""},
)


class SopRun:
    """A Toolbox of `run_sop` and the domain's tools. Carrying both lets it tie each call to its step."""

    def __init__(self, sop: Sop, tools: DomainTools) -> None:
        self.steps: list[DeliveredStep] = []
        self._sop = sop
        self._tools = tools
        self._finished = -1  # the last step reported; 0 starts the SOP

    @property
    def specs(self) -> list[ToolSpec]:
        return [_RUN_SOP.spec, *self._tools.specs]

    async def call(self, name: str, arguments: Mapping[str, Json]) -> ToolResult:
        if name != RUN_SOP:
            if self.steps and self.steps[-1].step_output is None:
                self.steps[-1].tool_calls.append(name)
            return await self._tools.call(name, arguments)
        if (output := arguments.get("step_output")) is not None:
            arguments = {**arguments, "step_output": to_text(output)}  # models often send the object itself
        try:
            return ToolResult(to_text(self._report(**_RUN_SOP.run(Dataset([]), arguments))))
        except ToolError as error:
            return ToolResult.failure(error)

    def _report(self, sop_name: str, current_step: int, step_output: str) -> dict[str, Json]:
        total = len(self._sop.steps)
        if sop_name != self._sop.name:
            raise BadCall(f"There is no SOP named {sop_name!r}. Available: {self._sop.name}.")
        if current_step >= 1 and not step_output.strip():
            raise BadCall(f"step_output is required: give the results of step {current_step}.")
        if len(step_output.encode()) > LARGEST_STEP_OUTPUT:
            raise BadCall(f"step_output is over {LARGEST_STEP_OUTPUT} bytes. Shorten it.")
        if not 0 <= current_step <= total:
            raise BadCall(f"current_step must be from 0 to {total}. {self._what_is_due()}")
        if current_step == self._finished + 1:
            self._advance(step_output)
        elif current_step != self._finished:  # a repeated report gets the same reply again
            raise BadCall(f"Steps come in order. {self._what_is_due()}")
        return {
            "sop_name": self._sop.name,
            "sop_version": self._sop.version,
            "current_step": current_step,
            "total_steps": total,
            "instruction": COMPLETE if current_step == total else self.steps[-1].instruction,
        }

    def _advance(self, step_output: str) -> None:
        if self.steps:
            self.steps[-1].step_output = step_output
        self._finished += 1
        if self._finished < len(self._sop.steps):
            step = self._sop.steps[self._finished]
            opening = [self._sop.preamble] if step.number == 1 else []
            instruction = "\n\n".join([*opening, f"Step {step.number} of {len(self._sop.steps)}", step.text])
            self.steps.append(DeliveredStep(step=step.number, instruction=instruction.strip()))

    def _what_is_due(self) -> str:
        if self._finished == len(self._sop.steps):
            return COMPLETE
        if self._finished < 0:
            return "Start with current_step 0."
        return f"Do step {self._finished + 1}, then report it with current_step {self._finished + 1}."
