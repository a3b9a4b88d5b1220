"""A run that accepts a step only on the evidence of its calls, and an answer only at the SOP's end."""

from collections.abc import Mapping

from sopeval.errors import BadCall
from sopeval.records import RUN_SOP
from sopeval.sop.model import Sop, Step
from sopeval.steps.check import Ledger, Made, Refusal, StepCheck
from sopeval.steps.run import SopRun
from sopeval.tools.toolbox import Toolbox, ToolResult
from sopeval.values import Json, key

RETRIES = 3


class VerifiedRun(SopRun):
    """Steps are still released one by one, but only those on the SOP's branch are checked."""

    def __init__(
        self, sop: Sop, tools: Toolbox, inputs: Mapping[str, Json], id_name: str | None = None
    ) -> None:
        """`id_name` is the input that identifies the task. If not given, the first call sets it."""
        super().__init__(sop, tools)
        self._specs = {spec.name: spec for spec in tools.specs}
        self._ledger = Ledger({key(name): value for name, value in inputs.items()}, id_name and key(id_name))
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
            if made.result.ok and key(argument) == self._ledger.id_name:
                self._ledger.values.setdefault(key(argument), value)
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
            self._ledger.values[key(name)], self._ledger.steps[key(name)] = value, step.number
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
