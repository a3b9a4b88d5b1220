"""Tools that fail, return nothing, or give different results to the same call."""

from collections.abc import Iterator, Mapping
from textwrap import shorten

from sopeval.audit.model import Finding, Kind
from sopeval.domain.model import Task
from sopeval.domain.tasks import TaskSet
from sopeval.errors import ToolError
from sopeval.tools.tool import ToolSpec
from sopeval.values import Json, key

_PROBED_TASKS = 10
_LONGEST_ERROR = 200
_PLACEHOLDERS: dict[str, Json] = {"integer": 1, "number": 1, "boolean": True, "array": ["x"], "object": {}}
_VERBS: dict[Kind, str] = {
    "tool_fails": "fails",
    "tool_empty": "returns nothing",
    "tool_random": "gives two results to the same call",
}


def tool_faults(task_set: TaskSet) -> Iterator[Finding]:
    """Make each of a faithful executor's calls twice. Try the tools that it never calls on a few tasks."""
    calls: dict[str, list[tuple[Task, dict[str, Json]]]] = {name: [] for name in task_set.domain.tools}
    for task in task_set.tasks:
        for call in task.expected_calls:
            calls[call.name].append((task, call.arguments))
    for name, faithful in calls.items():
        spec = task_set.domain.tools[name].spec
        tried = faithful or [
            (task, _guessed_arguments(spec, task)) for task in task_set.tasks[:_PROBED_TASKS]
        ]
        faults: dict[Kind, dict[str, str]] = {}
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
            yield Finding(kind=kind, subject=name, message=message, tasks=list(ids) if faithful else [])


def _fault(
    task_set: TaskSet, task: Task, name: str, arguments: Mapping[str, Json]
) -> tuple[Kind | None, str]:
    """The kind of fault, if any, and the error that shows it."""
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
    cells = {key(name): cell for name, cell in (task.row | task.inputs).items()}
    schemas = spec.arguments
    return {
        name: cells.get(key(name)) or _PLACEHOLDERS.get(str(schemas.get(name, {}).get("type")), "x")
        for name in spec.required
    }


def _are_inputs(arguments: Mapping[str, Json], task: Task) -> bool:
    return {key(name) for name in arguments} <= {key(name) for name in task.inputs}
