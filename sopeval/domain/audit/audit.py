"""Audit one domain: its ceiling, its coverage of the SOP, and the faults in its data and tools."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from pydantic import BaseModel

from sopeval.core.answers import is_correct
from sopeval.core.values import canonical
from sopeval.domain.audit.leaks import leaks
from sopeval.domain.audit.tools import FaultKind, tool_faults
from sopeval.domain.model import Domain, Task
from sopeval.domain.reference_path import reference_path
from sopeval.domain.tasks import Selection, TaskSet, load_tasks
from sopeval.domain.tools.environment import Environment
from sopeval.domain.tools.tool import Tool
from sopeval.sop.engine import retrace
from sopeval.sop.model import Branch, Sop

# A run's default is too few to show that a generator reaches every branch.
_GENERATED = 500

Kind = Literal[
    "unwinnable", "tool_defect", "leak", "duplicate_id", "unused_branch", "unused_label", "unknown_ceiling"
]


class AuditFinding(BaseModel, frozen=True):
    kind: Kind | FaultKind
    subject: str | None = None
    """The tool, column, step or label that it is about."""
    message: str
    tasks: list[str] = []


class Audit(BaseModel, frozen=True):
    domain: str
    source: str
    tools: str
    tasks: int
    ceiling: float | None
    majority_baseline: float
    unwinnable: list[str]
    findings: list[AuditFinding]


def audit(domain: Domain, selection: Selection) -> Audit:
    task_set = load_tasks(domain, replace(selection, keep_duplicate_ids=True, generated=_GENERATED))
    tasks = task_set.tasks
    findings = [*_lost_tasks(task_set)]
    if task_set.data.upstream:
        findings += _lost_to_tools(task_set)
    findings += _duplicate_ids(tasks)
    for column, message, ids in leaks(tasks):
        findings.append(AuditFinding(kind="leak", subject=column, message=message, tasks=ids))
    for kind, tool, message, ids in tool_faults(task_set):
        findings.append(AuditFinding(kind=kind, subject=tool, message=message, tasks=ids))
    findings += [*_unused_branches(domain.sop, tasks), *_unused_labels(domain.sop, tasks)]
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
    """Return the share of tasks that a faithful executor gets right, or None if any is unknown."""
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
    """Report each upstream tool that loses tasks even when all the other tools are repaired."""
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


def _unused_branches(sop: Sop, tasks: list[Task]) -> Iterator[AuditFinding]:
    """Report the steps and Next lines that no task's expected path can take."""
    if any(task.expected_steps is None for task in tasks):
        return
    taken: dict[int, set[Branch | None]] = {}
    for task in tasks:
        for visits in retrace(sop, task.inputs, task.expected_steps or []):
            taken.setdefault(visits[0].step.number, set()).update(visit.exit for visit in visits)
    for step in sop.steps:
        subject = f"step {step.number}"
        if step.number not in taken:
            yield AuditFinding(
                kind="unused_branch", subject=subject, message=f"No task reaches {subject}, {step.title}."
            )
            continue
        for branch in step.branches:
            if branch not in taken[step.number]:
                tests = " and ".join(f"{c.name} {c.operator} {c.value}" for c in branch.conditions)
                message = f"No task takes the branch of {subject}: {f'if {tests}' if tests else 'otherwise'}."
                yield AuditFinding(kind="unused_branch", subject=subject, message=message)


def _unused_labels(sop: Sop, tasks: list[Task]) -> Iterator[AuditFinding]:
    for name, field in sop.answer_fields.items():
        # A null label only lets a model report a blank, so tasks without blanks lack nothing.
        used = {canonical(None), *(canonical(task.expected[name]) for task in tasks)}
        if unused := [label for label in field.labels if canonical(label) not in used]:
            yield AuditFinding(
                kind="unused_label", subject=name, message=f"No task's {name} is: {', '.join(unused)}."
            )
