"""Check a record, from sopeval or another harness, and put it in one form."""

import math
from typing import Annotated, NotRequired

from pydantic import (
    AfterValidator,
    ConfigDict,
    Field,
    OnErrorOmit,
    StringConstraints,
    TypeAdapter,
    ValidationError,
    with_config,
)
from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from sopeval.analysis.trials import Record
from sopeval.core.errors import UsageError
from sopeval.core.files import first_problem
from sopeval.core.records import HARNESS_TOOLS, Status
from sopeval.core.values import Json, structure

REQUIRED = ("model", "domain", "task_id", "mode", "correct", "expected_tools", "tool_calls")
TOKEN_COUNTS = ("input_tokens", "output_tokens", "cached_tokens", "reasoning_tokens")
_LENIENT = ConfigDict(coerce_numbers_to_str=True, extra="allow")


def _amount(value: float) -> float | None:
    if value < 0 or math.isinf(value):
        raise ValueError("Input should be a number from 0 up")
    return None if math.isnan(value) else value  # NaN is how pandas writes an unknown


Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Amount = Annotated[float, AfterValidator(_amount)] | None


@with_config(_LENIENT)
class _Call(TypedDict):
    name: str
    ok: NotRequired[bool | None]


@with_config(_LENIENT)
class _Step(TypedDict):
    tool_calls: list[_Call]


@with_config(_LENIENT)
class _Record(TypedDict):
    """Another harness may use the name of one of our extra fields for something else. That is omitted."""

    model: Name
    domain: Name
    task_id: Name
    mode: Name
    repeat: Annotated[int, Field(ge=0, lt=2**53)]
    status: Status
    correct: bool
    expected_tools: list[Name] | None
    tool_calls: list[_Call]
    usage: dict[str, Amount]
    cost_usd: NotRequired[Amount]
    latency_s: NotRequired[Amount]
    scripted: NotRequired[bool | None]
    winnable: NotRequired[bool | None]
    verified: NotRequired[OnErrorOmit[bool]]
    turns: NotRequired[OnErrorOmit[Amount]]
    longest_reply_tokens: NotRequired[OnErrorOmit[Amount]]
    max_tokens: NotRequired[OnErrorOmit[Amount]]
    oddities: NotRequired[OnErrorOmit[dict[str, int]]]
    steps: NotRequired[OnErrorOmit[list[dict[str, Json]]]]
    expected_steps: NotRequired[OnErrorOmit[list[_Step]]]
    transcript_at: NotRequired[OnErrorOmit[Annotated[int, Field(ge=0, lt=2**53)]]]


_RECORD = TypeAdapter(_Record)


def checked(record: Record, where: str) -> Record:
    """The record with its defaults filled in, and each tool call an object. `where` is its file and line."""
    _fill_in(record)
    try:
        clean: Record = _RECORD.validate_python(record)  # type: ignore[assignment]
    except ValidationError as error:
        raise UsageError(f"{where}: {first_problem(error)}. Mend that row.") from None
    clean["tool_calls"] = [call for call in clean["tool_calls"] if call["name"] not in HARNESS_TOOLS]
    if clean["expected_tools"]:
        clean["expected_tools"] = [name for name in clean["expected_tools"] if name not in HARNESS_TOOLS]
    return clean


def is_experiment(record: Record) -> bool:
    """Another harness's `experiment` is only a label: ours comes with its `measures`."""
    return bool(record.get("experiment")) and isinstance(record.get("measures"), dict)


def _fill_in(record: Record) -> None:
    record["repeat"] = record.get("repeat") or 0
    record["status"] = record.get("status") or "ok"
    if record["status"] == "error" and record.get("correct") is None:
        record["correct"] = False
    if is_experiment(record):
        record.setdefault("expected_tools", None)
        record.setdefault("tool_calls", [])
    if isinstance(task_id := record.get("task_id"), float) and task_id.is_integer():
        record["task_id"] = int(task_id)
    for name in ("expected_tools", "tool_calls"):
        if isinstance(record.get(name), str):
            record[name] = _names(record[name])
    if record.get("tool_calls", ()) is None:
        record["tool_calls"] = []
    if isinstance(record.get("tool_calls"), list):
        record["tool_calls"] = [_call(call) for call in record["tool_calls"]]
    usage = record.get("usage")
    counts = usage if isinstance(usage, dict) else record
    record["usage"] = {name: counts.get(name) for name in TOKEN_COUNTS}
    if counts.keys() >= {"prompt_tokens", "completion_tokens"}:  # as OpenAI names them
        record["usage"].update(
            input_tokens=counts["prompt_tokens"], output_tokens=counts["completion_tokens"]
        )


def _names(cell: str) -> Json:
    """A list written as text. Brackets that hold no list are left as they are, to be refused."""
    if cell.lstrip().startswith(("[", "{")):
        return cell if (listed := structure(cell.strip())) is None else listed
    parts = cell.translate(str.maketrans(",;\n", "|||")).split("|")
    return [part.strip() for part in parts if part.strip()]


def _call(call: Json) -> Json:
    if isinstance(call, str):
        return {"name": call.strip()}
    if isinstance(call, dict) and "name" not in call and isinstance(call.get("function"), dict):
        return call | call["function"]  # as OpenAI sends it
    return call
