"""The `submit_answer` tool, which ends a trial in every mode."""

from collections.abc import Sequence

from sopeval.answers import Answer, gather, pick_fields
from sopeval.errors import BadCall
from sopeval.models.base import Call
from sopeval.records import SUBMIT_ANSWER
from sopeval.sop.model import Output, Sop
from sopeval.tools.tool import ToolSpec
from sopeval.values import Json

_SCHEMAS: dict[str, dict[str, Json]] = {
    "number": {"type": "number"},
    "yes/no": {"type": "boolean"},
    "list": {"type": "array", "items": {"type": "string"}},
}


def submit_spec(sop: Sop) -> ToolSpec:
    fields = sop.answer_fields
    return ToolSpec(
        name=SUBMIT_ANSWER,
        description="Give the final answer. This ends the task.",
        parameters={
            "type": "object",
            "properties": {name: output_schema(output) for name, output in fields.items()},
            "required": list(fields),
        },
    )


def output_schema(output: Output) -> dict[str, Json]:
    if output.labels:
        return {"type": "string", "enum": list(output.labels)}
    return _SCHEMAS.get(output.kind, {"type": "string"})


def submitted_answer(sop: Sop, calls: Sequence[Call]) -> Answer:
    """The answer that a turn submits. As with tags, a value outside the labels, or two values, is wrong."""
    fields = list(sop.answer_fields)
    given = [pick_fields(call.arguments or {}, fields) for call in calls if call.name == SUBMIT_ANSWER]
    answer = gather(pair for part in given for pair in part.items())
    if missing := [name for name in fields if name not in answer]:
        raise BadCall(f"{SUBMIT_ANSWER} needs a value for: {', '.join(missing)}.")
    return answer
