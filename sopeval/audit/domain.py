"""Audit one domain."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from sopeval.audit.coverage import unused_branches, unused_labels
from sopeval.audit.leaks import leaks
from sopeval.audit.model import Audit, Finding
from sopeval.audit.tools import tool_faults
from sopeval.domain.model import Domain, Task
from sopeval.domain.tasks import Selection, TaskSet, load_tasks
from sopeval.sop.model import Sop
from sopeval.values import canonical, same

# A run's default is too few to show that a generator reaches every branch.
_GENERATED = 500


def audit(domain: Domain, selection: Selection) -> Audit:
    selection = replace(selection, keep_duplicate_ids=True)
    task_set = load_tasks(domain, selection)
    if task_set.source == "generated" and selection.limit is None:
        task_set = load_tasks(domain, replace(selection, limit=_GENERATED))
    tasks = task_set.tasks
    findings = [*_lost_tasks(task_set)]
    if task_set.data.upstream:
        findings += _lost_to_tools(task_set, load_tasks(domain, replace(selection, tools="repaired")))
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


def _lost_tasks(task_set: TaskSet) -> Iterator[Finding]:
    total = len(task_set.tasks)
    if lost := [task.id for task in task_set.tasks if task.winnable is False]:
        message = f"A faithful executor gets {len(lost)} of {total} tasks wrong."
        yield Finding(kind="unwinnable", message=message, tasks=lost)
    if unknown := sum(task.winnable is None for task in task_set.tasks):
        message = f"{unknown} of {total} tasks need a judgement that is only in prose. Add it to rules.py."
        yield Finding(kind="unknown_ceiling", message=message)


def _lost_to_tools(upstream: TaskSet, repaired: TaskSet) -> Iterator[Finding]:
    """Blame each task that the repairs would win on the tool where the two walks first part."""
    lost: dict[str, list[str]] = {}
    for broken, mended in zip(upstream.tasks, repaired.tasks, strict=True):
        if (
            mended.winnable
            and not broken.winnable
            and (tool := _first_to_differ(upstream.domain.sop, broken, mended))
        ):
            lost.setdefault(tool, []).append(broken.id)
    for tool, ids in lost.items():
        message = f"{len(ids)} tasks are lost to {tool}, whose result contradicts the task's data."
        yield Finding(kind="tool_defect", subject=tool, message=message, tasks=ids)


def _first_to_differ(sop: Sop, one: Task, other: Task) -> str | None:
    for a, b in zip(one.expected_steps or [], other.expected_steps or [], strict=False):
        step = sop.steps[a.step - 1]
        for output in step.outputs:
            if not same(a.outputs.get(output.name), b.outputs.get(output.name)):
                return output.tool or " or ".join(use.name for use in step.tools)
    return None


def _duplicate_ids(tasks: list[Task]) -> Iterator[Finding]:
    if repeated := [task_id for task_id, count in Counter(task.id for task in tasks).items() if count > 1]:
        message = f"{len(repeated)} ids belong to more than one task, so `run` will refuse these tasks."
        yield Finding(kind="duplicate_id", message=message, tasks=repeated)
