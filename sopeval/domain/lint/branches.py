"""Rules on a step's Next lines, found by trying them on a value from each range that they tell apart."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from itertools import pairwise, product
from math import prod

from sopeval.core.values import normalize_name, number, values_equal
from sopeval.domain.lint.finding import Finding, Subject, instead, quoted
from sopeval.sop.conditions import Comparison, evaluate
from sopeval.sop.model import Branch, Output, Sop, Step

_MOST_TESTS = 200_000
_ANYTHING_ELSE = "anything else"
_JUMP = re.compile(
    r"\b(?:(?:go|skip|jump|proceed)(?: \w+)? to step ([0-9]{1,6})|finish with `)", re.IGNORECASE
)

Case = dict[str, str]


@dataclass(frozen=True)
class _Probe:
    case: Case
    matches: list[Branch]


def check(subject: Subject) -> Iterator[Finding]:
    for step in subject.sop.steps:
        if not step.branches:
            yield from _in_prose(subject, step)
            continue
        strays = list(_unknown_labels(subject, step))
        yield from strays
        if not strays and (probes := _try(subject.sop, step)):
            yield from _overlaps(subject, step, probes)
            yield from _gaps(subject, step, probes)


def _in_prose(subject: Subject, step: Step) -> Iterator[Finding]:
    """Only Next lines are followed, so the skipped steps' tools would be expected of every task."""
    later = subject.sop.steps[step.number :]
    report = subject.error if any(one.required_tools for one in later) else subject.warning
    for item in step.prose if later else ():
        for jump in _JUMP.finditer(item.text):
            if not jump[1] or int(jump[1]) > step.number + 1:
                yield report(
                    item.number,
                    "unmarked-branch",
                    f"Step {step.number} branches in prose, so every task is expected to go straight on.",
                    "Write the branch under **Next:** too, as in: - If `status` is `unpaid`, go to step 4.",
                )


def live_exits(sop: Sop, step: Step) -> list[Branch | None]:
    """A step's exits, less the way on to the next step where its Next lines leave no case for that."""
    probes = _try(sop, step) if step.branches else []
    covered = bool(probes) and all(probe.matches for probe in probes)
    return [branch for branch in step.exits if branch or not covered]


def _declared(sop: Sop, step: Step, name: str) -> list[Output]:
    return [
        o
        for one in sop.steps[: step.number]
        for o in one.outputs
        if normalize_name(o.name) == normalize_name(name)
    ]


def _labels(outputs: list[Output]) -> list[str] | None:
    """Every value that the outputs allow, or None if there is no end to them."""
    options = [["yes", "no"] if output.kind == "yes/no" else output.labels for output in outputs]
    return (
        list(dict.fromkeys(label for one in options for label in one)) if options and all(options) else None
    )


def _unknown_labels(subject: Subject, step: Step) -> Iterator[Finding]:
    answers = {normalize_name(name): output for name, output in subject.sop.answer_fields.items()}
    for branch in step.branches:
        uses = [
            (c.name, c.value, _declared(subject.sop, step, c.name))
            for c in branch.conditions
            if _is_equality(c)
        ]
        uses += [(name, value, [answers[normalize_name(name)]]) for name, value in branch.finish_with]
        for name, value, outputs in uses:
            labels = _labels(outputs)
            if labels and not any(values_equal(value, label) for label in (*labels, None)):
                fix = instead(value, labels, f"Use one of {quoted(labels)}, or declare it.")
                yield subject.error(branch.line, "unknown-label", f"`{name}` cannot be `{value}`.", fix)


def _is_equality(test: Comparison) -> bool:
    return test.operator in ("is", "is not")


def _try(sop: Sop, step: Step) -> list[_Probe]:
    """The lines that match in each case. Empty where there are too many cases to try."""
    tests: dict[str, list[Comparison]] = {}
    for test in (test for branch in step.branches for test in branch.conditions):
        tests.setdefault(normalize_name(test.name), []).append(test)
    values = {name: _samples(tests[name], _declared(sop, step, name)) for name in tests}
    if prod(map(len, values.values())) * sum(map(len, tests.values())) > _MOST_TESTS:
        return []
    cases = (dict(zip(values, choice, strict=True)) for choice in product(*values.values()))
    return [_Probe(c, [b for b in step.branches if evaluate(b.conditions, c) is True]) for c in cases]


def _samples(tests: list[Comparison], outputs: list[Output]) -> list[str]:
    written = [test.value for test in tests]
    if labels := _labels(outputs):
        return list(dict.fromkeys([*labels, *(value for value in written if _is_null(value, labels))]))
    if all(map(_is_equality, tests)):
        return list(dict.fromkeys([*written, _ANYTHING_ELSE]))
    points = sorted({exact for value in written if (exact := number(value)) is not None})
    between = [(low + high) / 2 for low, high in pairwise(points)]
    numbers: list[Decimal] = sorted([points[0] - 1, *points, *between, points[-1] + 1])
    return [*map(str, numbers), *(value for value in written if number(value) is None)]


def _is_null(value: str, labels: list[str]) -> bool:
    return values_equal(value, None) and not any(values_equal(value, label) for label in labels)


def _overlaps(subject: Subject, step: Step, probes: list[_Probe]) -> Iterator[Finding]:
    """The first match wins, so a narrow line above a wide one is sound. These are the other overlaps."""
    covers = {b: {i for i, probe in enumerate(probes) if b in probe.matches} for b in step.branches}
    taken = {probe.matches[0] for probe in probes if probe.matches}
    for position, branch in enumerate(step.branches):
        earlier = [other for other in step.branches[:position] if covers[other] & covers[branch]]
        # An Otherwise after every label still catches a value that is missing.
        if branch not in taken and (branch.conditions or branch not in step.exits):
            cause = f"line {earlier[0].line} matches first" if earlier else "its tests cannot all hold"
            fix = "Put the narrower line first, or delete this one." if earlier else "Mend its tests."
            yield subject.error(branch.line, "branch-overlap", f"This line is never taken: {cause}.", fix)
            continue
        for other in earlier:
            one_value = (
                len({normalize_name(test.name) for test in (*other.conditions, *branch.conditions)}) == 1
            )
            differ = (other.go_to, other.finish_with) != (branch.go_to, branch.finish_with)
            shared = [probes[i].case for i in sorted(covers[other] & covers[branch])]
            ranges = not any(map(_is_equality, (*other.conditions, *branch.conditions)))
            if one_value and ranges and differ and not covers[other] <= covers[branch]:
                name = normalize_name(branch.conditions[0].name)
                yield subject.warning(
                    branch.line,
                    "branch-overlap",
                    f"This line and line {other.line} both match when `{name}` is {shared[0][name]}.",
                    "Move one bound, so that each value has one outcome.",
                )


def _gaps(subject: Subject, step: Step, probes: list[_Probe]) -> Iterator[Finding]:
    """With no match the next step follows. That is a gap only where the lines look meant to cover all."""
    if not (missed := [probe.case for probe in probes if not probe.matches]):
        return
    following = subject.sop.after(step, None)
    if following is None:  # the lines are the rule for an answer that nothing else in the step speaks of
        prose = " ".join(item.text for item in step.prose).casefold()
        settings = {normalize_name(name) for branch in step.branches for name, _ in branch.finish_with}
        answers = [
            output for output in step.outputs if normalize_name(output.name) in settings and not output.tool
        ]
        meant_to_cover = (
            any(output.name.casefold() not in prose for output in answers) and "otherwise" not in prose
        )
    else:
        meant_to_cover = any(branch.go_to == following.number for branch in step.branches)
    if case := _between_bounds(step, missed) or (missed[0] if meant_to_cover else None):
        values = " and ".join(f"`{name}` is {value}" for name, value in case.items())
        yield subject.warning(
            step.branches[-1].line,
            "branch-gap",
            f"No Next line of step {step.number} matches when {values}.",
            "Widen a test, or end with an Otherwise line.",
        )


def _between_bounds(step: Step, missed: list[Case]) -> Case | None:
    """The value that `is below 70` and `is above 70` both leave out."""
    alone = [branch.conditions[0] for branch in step.branches if len(branch.conditions) == 1]
    below, above = (
        {(normalize_name(t.name), number(t.value)) for t in alone if t.operator == op}
        for op in ("is below", "is above")
    )
    slivers = (case for case in missed for name, bound in below & above if number(case[name]) == bound)
    return next(slivers, None)
