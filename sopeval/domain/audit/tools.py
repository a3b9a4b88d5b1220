"""Find tools that fail, return nothing or are not deterministic."""

from collections.abc import Iterator, Mapping
from textwrap import shorten
from typing import Literal

from sopeval.core.errors import ToolError
from sopeval.core.tools import ToolSpec
from sopeval.core.values import Json, normalize_name
from sopeval.domain.model import Task
from sopeval.domain.tasks import TaskSet

FaultKind = Literal["tool_fails", "tool_empty", "tool_random"]

_PROBED_TASKS = 10
_LONGEST_ERROR = 200
_PLACEHOLDERS: dict[str, Json] = {"integer": 1, "number": 1, "boolean": True, "array": ["x"], "object": {}}
_VERBS: dict[FaultKind, str] = {
    "tool_fails": "fails",
    "tool_empty": "returns nothing",
    "tool_random": "gives two results to the same call",
}


def tool_faults(task_set: TaskSet) -> Iterator[tuple[FaultKind, str, str, list[str]]]:
    """Yield (kind, tool, message, task ids) for each fault.

    Each expected call is made twice. A tool with no expected call is tried with guessed arguments.
    """
    calls: dict[str, list[tuple[Task, dict[str, Json]]]] = {name: [] for name in task_set.domain.tools}
    for task in task_set.tasks:
        for call in task.expected_calls:
            calls[call.name].append((task, call.arguments))
    for name, faithful in calls.items():
        spec = task_set.domain.tools[name].spec
        tried = faithful or [
            (task, _guessed_arguments(spec, task)) for task in task_set.tasks[:_PROBED_TASKS]
        ]
        faults: dict[FaultKind, dict[str, str]] = {}
        for task, arguments in tried:
            kind, detail = _fault(task_set, task, name, arguments)
            # A guessed argument may be what is wrong.
            if kind and (faithful or kind != "tool_fails" or _are_inputs(arguments, task)):
                faults.setdefault(kind, {})[task.id] = detail
        for kind, ids in faults.items():
            message = (
                f"{name} {_VERBS[kind]} on {len(ids)} of the {len({t.id for t, _ in tried})} tasks tried."
            )
            if detail := next(iter(ids.values())):
                message += f" The first error: {shorten(detail, _LONGEST_ERROR)}"
            yield kind, name, message, list(ids) if faithful else []


def _fault(
    task_set: TaskSet, task: Task, name: str, arguments: Mapping[str, Json]
) -> tuple[FaultKind | None, str]:
    """Return the kind of fault in a call, if any, and its error message."""
    tools = task_set.tools_for(task)
    try:
        first, second = tools.run(name, arguments), tools.run(name, arguments)
    except ToolError as error:
        return "tool_fails", str(error)
    if first != second:
        return "tool_random", ""
    values = list(first.values()) if isinstance(first, dict) else [first]
    return "tool_empty" if all(value in (None, "") for value in values) else None, ""


def _guessed_arguments(spec: ToolSpec, task: Task) -> dict[str, Json]:
    cells = {normalize_name(name): cell for name, cell in (task.row | task.inputs).items()}
    schemas = spec.arguments
    return {
        name: cells.get(normalize_name(name))
        or _PLACEHOLDERS.get(str(schemas.get(name, {}).get("type")), "x")
        for name in spec.required
    }


def _are_inputs(arguments: Mapping[str, Json], task: Task) -> bool:
    return {normalize_name(name) for name in arguments} <= {normalize_name(name) for name in task.inputs}
