"""The `submit_answer` tool, which ends a trial in every mode."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sopeval.answers import Answer, gather, pick_fields
from sopeval.errors import BadCall
from sopeval.models.base import Call
from sopeval.records import SUBMIT_ANSWER
from sopeval.sop.model import Sop
from sopeval.steps.specs import submit_spec
from sopeval.tools.tool import ToolSpec
from sopeval.tools.toolbox import Toolbox, ToolResult
from sopeval.values import Json


@dataclass(frozen=True)
class AnyAnswer:
    """Adds a `submit_answer` that takes any answer at any time, where no server has a say."""

    tools: Toolbox
    sop: Sop

    @property
    def specs(self) -> list[ToolSpec]:
        return [*self.tools.specs, submit_spec(self.sop)]

    async def call(self, name: str, arguments: Mapping[str, Json]) -> ToolResult:
        return ToolResult("Accepted.") if name == SUBMIT_ANSWER else await self.tools.call(name, arguments)


def submitted_answer(sop: Sop, calls: Sequence[Call]) -> Answer:
    """The answer that a turn submits. As with tags, a value outside the labels, or two values, is wrong."""
    fields = list(sop.answer_fields)
    given = [pick_fields(call.arguments or {}, fields) for call in calls if call.name == SUBMIT_ANSWER]
    answer = gather(pair for part in given for pair in part.items())
    if missing := [name for name in fields if name not in answer]:
        hint = " For a blank, give null." if any("" in part.values() for part in given) else ""
        raise BadCall(f"{SUBMIT_ANSWER} needs a value for: {', '.join(missing)}.{hint}")
    return answer
