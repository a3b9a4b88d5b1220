"""Audit one domain."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from sopeval.core.answers import is_correct
from sopeval.core.values import canonical
from sopeval.domain.audit.findings import (
    Audit,
    AuditFinding,
    leaks,
    tool_faults,
    unused_branches,
    unused_labels,
)
from sopeval.domain.model import Domain, Task
from sopeval.domain.reference_path import reference_path
from sopeval.domain.tasks import Selection, TaskSet, load_tasks
from sopeval.domain.tools.environment import Environment
from sopeval.domain.tools.tool import Tool

# A run's default is too few to show that a generator reaches every branch.
_GENERATED = 500


def audit(domain: Domain, selection: Selection) -> Audit:
    task_set = load_tasks(domain, replace(selection, keep_duplicate_ids=True, generated=_GENERATED))
    tasks = task_set.tasks
    findings = [*_lost_tasks(task_set)]
    if task_set.data.upstream:
        findings += _lost_to_tools(task_set)
    findings += [*_duplicate_ids(tasks), *leaks(tasks), *tool_faults(task_set)]
    findings += [*unused_branches(domain.sop, tasks), *unused_labels(domain.sop, tasks)]
    return Audit(
        domain=domain.name,
        source=task_set.source,
        tools="upstream" if task_set.data.upstream else "repaired",
        tasks=len(tasks),
        ceiling=ceiling(tasks),
        majority_baseline=max(Counter(canonical(task.expected) for task in tasks).values()) / len(tasks),
        unwinnable=[task.id for task in tasks if task.winnable is False],
        findings=findings,
    )


def ceiling(tasks: list[Task]) -> float | None:
    if any(task.winnable is None for task in tasks):
        return None
    return sum(bool(task.winnable) for task in tasks) / len(tasks)


def _lost_tasks(task_set: TaskSet) -> Iterator[AuditFinding]:
    total = len(task_set.tasks)
    if lost := [task.id for task in task_set.tasks if task.winnable is False]:
        message = f"A faithful executor gets {len(lost)} of {total} tasks wrong."
        yield AuditFinding(kind="unwinnable", message=message, tasks=lost)
    unknown = [task for task in task_set.tasks if task.winnable is None]
    failed = [task.id for task in unknown if not all(call.ok for call in task.expected_calls)]
    if failed:
        message = (
            f"The answer to {len(failed)} of {total} tasks is unknown after a failed call. Mend that tool."
        )
        yield AuditFinding(kind="unknown_ceiling", message=message, tasks=failed)
    if in_prose := len(unknown) - len(failed):
        message = (
            f"{in_prose} of {total} tasks need a judgement that is only in prose. "
            "State it in a step SOP, or in rules.py."
        )
        yield AuditFinding(kind="unknown_ceiling", message=message)


def _lost_to_tools(task_set: TaskSet) -> Iterator[AuditFinding]:
    """Leave one tool broken and repair the rest, to find the lost tasks that it is enough to lose."""
    domain = task_set.domain

    def wins(task: Task, broken: str | None) -> bool:
        tools = {name: tool if name == broken else _repaired(tool) for name, tool in domain.tools.items()}
        toolbox = Environment(tools, task_set.data.for_task(task.row))
        faithful = reference_path(domain.sop, domain.rules, task.inputs, toolbox, task.row, Counter())
        return is_correct(faithful.answer, task.expected)

    mendable = [task for task in task_set.tasks if task.winnable is False and wins(task, None)]
    for name in domain.tools:
        if ids := [task.id for task in mendable if not wins(task, name)]:
            message = f"{name} contradicts the data, which is enough to lose {len(ids)} of those tasks."
            yield AuditFinding(kind="tool_defect", subject=name, message=message, tasks=ids)


def _repaired(tool: Tool) -> Tool:
    return replace(tool, run=lambda data, arguments: tool.run(replace(data, upstream=False), arguments))


def _duplicate_ids(tasks: list[Task]) -> Iterator[AuditFinding]:
    if repeated := [task_id for task_id, count in Counter(task.id for task in tasks).items() if count > 1]:
        message = f"{len(repeated)} ids belong to more than one task, so `run` will refuse these tasks."
        yield AuditFinding(kind="duplicate_id", message=message, tasks=repeated)
