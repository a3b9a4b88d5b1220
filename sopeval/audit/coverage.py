"""Parts of an SOP that the tasks never test."""

from collections.abc import Iterator, Mapping

from sopeval.audit.model import Finding
from sopeval.domain.model import Task
from sopeval.sop.model import Branch, Sop, Step
from sopeval.values import Json, canonical, key


def unused_branches(sop: Sop, tasks: list[Task]) -> Iterator[Finding]:
    if any(task.expected_steps is None for task in tasks):
        return
    taken: dict[int, set[Branch]] = {}
    for task in tasks:
        known = {key(name): value for name, value in task.inputs.items()}
        for done in task.expected_steps or []:
            known |= {key(name): value for name, value in done.outputs.items()}
            taken.setdefault(done.step, set()).update(_possible_branches(sop.steps[done.step - 1], known))
    for step in sop.steps:
        subject = f"step {step.number}"
        if step.number not in taken:
            yield Finding(
                kind="unused_branch", subject=subject, message=f"No task reaches {subject}, {step.title}."
            )
            continue
        for branch in step.branches:
            if branch not in taken[step.number]:
                tests = " and ".join(f"{c.name} {c.operator} {c.value}" for c in branch.conditions)
                message = f"No task takes the branch of {subject}: {f'if {tests}' if tests else 'otherwise'}."
                yield Finding(kind="unused_branch", subject=subject, message=message)


def _possible_branches(step: Step, known: Mapping[str, Json]) -> Iterator[Branch]:
    """The branch taken, and those before it that test a value which only a model could work out."""
    for branch in step.branches:
        decided = [test for test in branch.conditions if key(test.name) in known]
        if all(test.holds(known) for test in decided):
            yield branch
            if len(decided) == len(branch.conditions):
                return


def unused_labels(sop: Sop, tasks: list[Task]) -> Iterator[Finding]:
    for name, field in sop.answer_fields.items():
        # A null label only lets a model report a blank, so tasks without blanks lack nothing.
        used = {canonical(None), *(canonical(task.expected[name]) for task in tasks)}
        if unused := [label for label in field.labels if canonical(label) not in used]:
            yield Finding(
                kind="unused_label", subject=name, message=f"No task's {name} is: {', '.join(unused)}."
            )
