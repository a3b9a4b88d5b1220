"""What an audit finds."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from textwrap import shorten
from typing import Literal

from pydantic import BaseModel
from scipy.stats import binom

from sopeval.core.errors import ToolError
from sopeval.core.tools import ToolSpec
from sopeval.core.values import Json, canonical, normalize_name, number
from sopeval.domain.model import Task
from sopeval.domain.tasks import TaskSet
from sopeval.sop.model import Branch, Sop, Step

Kind = Literal[
    "unwinnable",
    "tool_defect",
    "leak",
    "duplicate_id",
    "tool_fails",
    "tool_empty",
    "tool_random",
    "unused_branch",
    "unused_label",
    "unknown_ceiling",
]


class AuditFinding(BaseModel, frozen=True):
    kind: Kind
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


def unused_branches(sop: Sop, tasks: list[Task]) -> Iterator[AuditFinding]:
    if any(task.expected_steps is None for task in tasks):
        return
    taken: dict[int, set[Branch]] = {}
    for task in tasks:
        known = {normalize_name(name): value for name, value in task.inputs.items()}
        for done in task.expected_steps or []:
            known |= {normalize_name(name): value for name, value in done.outputs.items()}
            taken.setdefault(done.step, set()).update(_possible_branches(sop.steps[done.step - 1], known))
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


def _possible_branches(step: Step, known: Mapping[str, Json]) -> Iterator[Branch]:
    """The branch taken, and those before it that test a value which only a model could work out."""
    for branch in step.branches:
        decided = [test for test in branch.conditions if normalize_name(test.name) in known]
        if all(test.evaluate(known) is True for test in decided):
            yield branch
            if len(decided) == len(branch.conditions):
                return


def unused_labels(sop: Sop, tasks: list[Task]) -> Iterator[AuditFinding]:
    for name, field in sop.answer_fields.items():
        # A null label only lets a model report a blank, so tasks without blanks lack nothing.
        used = {canonical(None), *(canonical(task.expected[name]) for task in tasks)}
        if unused := [label for label in field.labels if canonical(label) not in used]:
            yield AuditFinding(
                kind="unused_label", subject=name, message=f"No task's {name} is: {', '.join(unused)}."
            )


# An input leaks if it alone removes this share of the majority guess's errors, beyond any chance.
_ERRORS_REMOVED = 0.4
_CHANCE = 0.001
_NEIGHBOURS = 2  # on each side


def leaks(tasks: list[Task]) -> Iterator[AuditFinding]:
    answers = [canonical(task.expected) for task in tasks]
    total, majority = len(tasks), max(Counter(answers).values())
    for column in tasks[0].inputs:
        cells = [task.inputs[column] for task in tasks]
        right = max(
            _by_equal_cells(cells, answers), _by_nearby_numbers(cells, answers), _by_quoting(cells, tasks)
        )
        beyond_chance = binom.sf(right - 1, total, majority / total) < _CHANCE
        if beyond_chance and right - majority >= _ERRORS_REMOVED * (total - majority):
            message = (
                f"{column} alone predicts {right} of {total} answers; the majority guess gets {majority}."
            )
            yield AuditFinding(kind="leak", subject=column, message=message)
        elif settled := _settling_cells(cells, answers):
            ids = [task.id for task, cell in zip(tasks, cells, strict=True) if cell in settled]
            shown = " or ".join(repr(cell[:40]) for cell in settled)
            message = f"{column} settles the answer of {len(ids)} tasks, where it is {shown}."
            yield AuditFinding(kind="leak", subject=column, message=message, tasks=ids)


def _groups(cells: Sequence[str], answers: Sequence[object]) -> dict[str, Counter[object]]:
    groups: dict[str, Counter[object]] = {}
    for cell, answer in zip(cells, answers, strict=True):
        groups.setdefault(cell, Counter())[answer] += 1
    return groups


def _by_equal_cells(cells: Sequence[str], answers: Sequence[object]) -> int:
    """Guess each answer from the other tasks with the same cell. Left out itself, an id predicts none."""
    overall, groups = Counter(answers), _groups(cells, answers)

    def guess(cell: str, own: object) -> object:
        votes = groups[cell] - Counter([own]) or overall
        return max(votes, key=lambda answer: (votes[answer], overall[answer]))

    return sum(n for cell, group in groups.items() for own, n in group.items() if guess(cell, own) == own)


def _by_nearby_numbers(cells: Sequence[str], answers: Sequence[object]) -> int:
    """Guess each answer from the tasks next to it in numeric order, which finds any set of cut-offs."""
    numbers = [number(cell) for cell in cells]
    if None in numbers or len(set(numbers)) < len(cells) / 10:  # few values: order within one is arbitrary
        return 0
    ordered = [answers[i] for i in sorted(range(len(cells)), key=lambda i: numbers[i] or 0)]
    right = 0
    for i, own in enumerate(ordered):
        near = ordered[max(0, i - _NEIGHBOURS) : i] + ordered[i + 1 : i + 1 + _NEIGHBOURS]
        right += bool(near) and Counter(near).most_common(1)[0][0] == own
    return right


def _by_quoting(cells: Sequence[str], tasks: list[Task]) -> int:
    """Count the cells that spell out their task's label, and no other."""
    if len(tasks[0].expected) > 1:
        return 0
    labels = [_words(str(*task.expected.values())) for task in tasks]
    known = set(labels)
    return sum(
        label in (text := _words(cell)) and all(other in label for other in known if other in text)
        for cell, label in zip(cells, labels, strict=True)
    )


def _words(text: str) -> str:
    return f"_{normalize_name(text)}_"


def _settling_cells(cells: Sequence[str], answers: Sequence[object]) -> list[str]:
    """Values that go with one answer only, too often for chance even among many columns."""
    overall, groups = Counter(answers), _groups(cells, answers)
    return [
        cell
        for cell, group in groups.items()
        if len(group) == 1
        and len(groups) * (overall[next(iter(group))] / len(cells)) ** group.total() < _CHANCE / 100
    ]


_PROBED_TASKS = 10
_LONGEST_ERROR = 200
_PLACEHOLDERS: dict[str, Json] = {"integer": 1, "number": 1, "boolean": True, "array": ["x"], "object": {}}
_VERBS: dict[Kind, str] = {
    "tool_fails": "fails",
    "tool_empty": "returns nothing",
    "tool_random": "gives two results to the same call",
}


def tool_faults(task_set: TaskSet) -> Iterator[AuditFinding]:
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
            yield AuditFinding(kind=kind, subject=name, message=message, tasks=list(ids) if faithful else [])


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
    cells = {normalize_name(name): cell for name, cell in (task.row | task.inputs).items()}
    schemas = spec.arguments
    return {
        name: cells.get(normalize_name(name))
        or _PLACEHOLDERS.get(str(schemas.get(name, {}).get("type")), "x")
        for name in spec.required
    }


def _are_inputs(arguments: Mapping[str, Json], task: Task) -> bool:
    return {normalize_name(name) for name in arguments} <= {normalize_name(name) for name in task.inputs}
