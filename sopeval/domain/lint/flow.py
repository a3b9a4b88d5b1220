"""Rules on what has happened by the time that a step is reached."""

from collections.abc import Iterator
from dataclasses import dataclass

from sopeval.core.values import normalize_name
from sopeval.domain.lint.branches import live_exits
from sopeval.domain.lint.finding import Finding, Subject, instead, quoted
from sopeval.domain.lint.prose import mentions, names
from sopeval.domain.model import Domain
from sopeval.sop.model import Step


@dataclass(frozen=True)
class _Known:
    """The keys of the outputs yielded so far, on every path and on any."""

    always: frozenset[str] = frozenset()
    sometimes: frozenset[str] = frozenset()

    def after(self, step: Step) -> "_Known":
        yielded = {normalize_name(output.name) for output in step.outputs}
        return _Known(self.always | yielded, self.sometimes | yielded)

    def join(self, other: "_Known") -> "_Known":
        return _Known(self.always & other.always, self.sometimes | other.sometimes)


def check(subject: Subject) -> Iterator[Finding]:
    sop = subject.sop
    yield from _interface(subject)
    yielded_in = {
        normalize_name(output.name): step.number for step in reversed(sop.steps) for output in step.outputs
    }
    arrivals = {1: _Known()}
    for step in sop.steps:
        if step.number not in arrivals:
            yield subject.error(
                step.line,
                "unreachable-step",
                f"No path leads to step {step.number}.",
                f"Add a Next line that goes to step {step.number}, or delete the step.",
            )
            continue
        before = arrivals[step.number]
        known = before.after(step)
        yield from _tested_too_soon(subject, step, known, yielded_in)
        yield from _named_too_soon(subject, step, known, yielded_in)
        if subject.domain:
            yield from _passed_too_soon(subject, subject.domain, step, known, yielded_in)
        for branch in live_exits(sop, step):
            if target := sop.after(step, branch):
                arrivals[target.number] = arrivals.get(target.number, known).join(known)
                continue
            given = known.always | {
                normalize_name(name) for name, _ in (branch.finish_with if branch else ())
            }
            if unset := [name for name in sop.answer_fields if normalize_name(name) not in given]:
                yield subject.error(
                    branch.line if branch else step.line,
                    "answer-unset",
                    f"The SOP can end in step {step.number} with no value for {quoted(unset)}.",
                    f"Finish with `{unset[0]}` = a value, or make it an output on this path.",
                )


def _interface(subject: Subject) -> Iterator[Finding]:
    """What the SOP takes and gives, against what the domain's tasks hold."""
    answers, last = subject.sop.answer_fields, subject.sop.steps[-1]
    wanted = subject.domain.sop.answer_fields if subject.domain else answers
    if not answers or set(map(normalize_name, answers)) != set(map(normalize_name, wanted)):
        example = next(iter(wanted), "decision")
        yield subject.error(
            last.line,
            "answer-unset",
            f"The outputs marked `answer` are {quoted(answers)}."
            if answers
            else "No output is marked `answer`.",
            f"Mark exactly {quoted(wanted) or 'the result'}, as in: - `{example}` (text; answer)",
        )
    for name in subject.parameters:
        if normalize_name(name) not in subject.inputs:
            yield subject.warning(
                subject.line_of("Parameters", f"**{name}**"),
                "undefined-value",
                f"The parameter `{name}` is not an input, so the model is never given it.",
                instead(name, subject.inputs, "Add it to `inputs` in domain.toml, or delete it here."),
            )


def _why(name: str, step: Step, yielded_in: dict[str, int]) -> str:
    first = yielded_in.get(normalize_name(name))
    if first is None:
        return "no input or output has that name"
    return f"step {first} is the first to yield it" if first > step.number else "no path to here yields it"


def _tested_too_soon(
    subject: Subject, step: Step, known: _Known, yielded_in: dict[str, int]
) -> Iterator[Finding]:
    available = subject.inputs | known.sometimes
    for branch in step.branches:
        for test in branch.conditions:
            if normalize_name(test.name) not in available:
                yield subject.error(
                    branch.line,
                    "undefined-value",
                    f"Step {step.number} tests `{test.name}`, but {_why(test.name, step, yielded_in)}.",
                    instead(test.name, available, "Declare it under **Expected Output:** here or earlier."),
                )


def _named_too_soon(
    subject: Subject, step: Step, known: _Known, yielded_in: dict[str, int]
) -> Iterator[Finding]:
    """A sentence that uses a later step's output. It may speak of the answer, which Next lines can set."""
    later = (
        yielded_in.keys()
        - subject.inputs
        - known.sometimes
        - set(map(normalize_name, subject.sop.answer_fields))
    )
    if subject.domain:  # a tool's argument may share its name with a later output
        tools = [subject.domain.tools[use.name] for use in step.tools if use.name in subject.domain.tools]
        later -= {normalize_name(name) for tool in tools for name in tool.spec.arguments}
    for item in step.prose:
        for name in names(item.text):
            if normalize_name(name) in later:
                yield subject.warning(
                    item.number,
                    "undefined-value",
                    f"Step {step.number} uses `{name}`, but {_why(name, step, yielded_in)}.",
                    "Reorder the steps, or declare it as an output of an earlier one.",
                )


def _passed_too_soon(
    subject: Subject, domain: Domain, step: Step, known: _Known, yielded_in: dict[str, int]
) -> Iterator[Finding]:
    """A required argument that is neither an input, nor yielded by now, nor spoken of in the step."""
    hidden = yielded_in.keys() | set(map(normalize_name, domain.config.visible))
    explained = {normalize_name(name) for mention in mentions(step) for name in mention.arguments}
    for position, use in enumerate(step.tools):
        if use.name not in domain.tools or use.name in domain.rules.tool_calls or use.optional:
            continue
        for name in domain.tools[use.name].spec.required:
            is_lacking = normalize_name(name) in hidden - subject.inputs - known.sometimes - explained
            # An earlier tool of this step may return it, unless the SOP says where it comes from.
            if is_lacking and (position == 0 or normalize_name(name) in yielded_in):
                yield subject.warning(
                    use.line,
                    "undefined-value",
                    f"`{use.name}` needs `{name}` in step {step.number}, but {_why(name, step, yielded_in)}.",
                    "Make it an input, or an output of an earlier step.",
                )
