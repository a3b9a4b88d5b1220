"""A verified run whose every reply stands on its own: the step, its tools, and the facts so far."""

import re
from collections.abc import Mapping

from sopeval.records import SUBMIT_ANSWER
from sopeval.sop.model import Sop, Step
from sopeval.steps.check import Refusal
from sopeval.steps.verified import VerifiedRun
from sopeval.tools.toolbox import Toolbox, ToolResult
from sopeval.values import Json, key, to_text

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
            if (self._last_named or {}).get(key(name), 0) < next_step:
                del self._facts[name]

    def _find_last_named(self) -> dict[str, int]:
        last: dict[str, int] = {}
        for step in self.sop.steps:
            specs = [self._specs[use.name] for use in step.tools if use.name in self._specs]
            arguments = [name for spec in specs for name in spec.arguments]
            last |= {key(name): step.number for name in [*_names_in(step.text), *arguments]}
        return last | {key(name): len(self.sop.steps) + 1 for name in self.sop.answer_fields}

    def _opening(self) -> str:
        return ""

    def _reply(self) -> dict[str, Json]:
        overview = {"overview": self.sop.preamble} if self._reported == 0 else {}
        scope = {"open_step": self.due, "tools": self.offered, "facts": self._facts}
        return super()._reply() | overview | scope


def _names_in(text: str) -> list[str]:
    return [quoted or bare for quoted, bare in _NAME.findall(text)]
