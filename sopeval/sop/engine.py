"""What an SOP means: from a step and its outputs to the next step and the answer.

It is pure, with no tools, no prompt text and no I/O. Everything that follows an SOP goes through here.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from sopeval.core.records import ExpectedStep, ToolCall
from sopeval.core.values import Json, normalize_name, values_equal
from sopeval.sop.conditions import UNKNOWN, evaluate, is_dressed_number
from sopeval.sop.graph import END, successor
from sopeval.sop.model import Branch, Sop, Step


class CannotFollow(Exception):
    """The SOP asks for something that its markup, its rules and the task's values cannot supply."""


@dataclass(frozen=True)
class Visit:
    """One pass through a step."""

    step: Step
    exit: Branch | None
    """The Next line taken, or None where none matched."""
    outputs: Mapping[str, Json]
    """Those that are known."""
    calls: Sequence[ToolCall] = ()


@dataclass(frozen=True)
class Progress:
    """Where one task stands in an SOP."""

    step: Step | None
    """The step that is due, or None at the end."""
    facts: Mapping[str, Json]
    """The inputs and the latest outputs, by `normalize_name`. Absent, null and UNKNOWN are three things."""
    answer: Mapping[str, Json]
    path: tuple[Visit, ...] = ()

    def facts_with(self, outputs: Mapping[str, Json]) -> dict[str, Json]:
        """Return the facts once the due step has given these outputs. Its others are UNKNOWN."""
        declared = self.step.outputs if self.step else ()
        return {**self.facts, **{normalize_name(o.name): outputs.get(o.name, UNKNOWN) for o in declared}}


def start(sop: Sop, inputs: Mapping[str, Json]) -> Progress:
    facts = {normalize_name(name): value for name, value in inputs.items()}
    return Progress(sop.steps[0] if sop.steps else None, facts, {})


def possible_exits(step: Step, facts: Mapping[str, Json]) -> list[Branch | None]:
    """Return the first Next line that matches, after any that may. None is the way on where none does."""
    exits = []
    for branch in step.exits:
        truth = evaluate(branch.conditions, facts) if branch else True
        if truth is not False:
            exits.append(branch)
        if truth is True:
            break
    return exits


def advance(
    sop: Sop, progress: Progress, outputs: Mapping[str, Json], calls: Sequence[ToolCall] = ()
) -> list[Progress]:
    """Close the due step, and return the next state. There are several only where a tested value is UNKNOWN.

    Raises CannotFollow for a value such as `$1,200` in an ordering, which has no safe reading.
    """
    step, facts = progress.step, progress.facts_with(outputs)
    assert step is not None
    exits = possible_exits(step, facts)
    for branch in exits if len(exits) > 1 else ():
        for test in branch.conditions if branch else ():
            if test.is_ordering and is_dressed_number(value := facts.get(normalize_name(test.name))):
                raise CannotFollow(f"step {step.number} {plain_number_needed(test.name, value)}")
    known = {name: value for name, value in outputs.items() if value is not UNKNOWN}
    return [_leave(sop, progress, facts, Visit(step, branch, known, calls)) for branch in exits]


def plain_number_needed(name: str, value: Json) -> str:
    return f"compares `{name}` with a number, but it is {value!r}. Write it as a plain number, such as 1200.5"


def _leave(sop: Sop, progress: Progress, facts: Mapping[str, Json], visit: Visit) -> Progress:
    given = [(o.name, facts[normalize_name(o.name)]) for o in visit.step.outputs if o.is_answer]
    stated = visit.exit.finish_with if visit.exit else ()
    answer = {**progress.answer, **{sop.answer_name(name): value for name, value in (*given, *stated)}}
    following = successor(sop, visit.step, visit.exit)
    return Progress(
        None if following == END else sop.steps[following - 1], facts, answer, (*progress.path, visit)
    )


def merge(states: Sequence[Progress]) -> Progress | None:
    """Return one state for several that are at one step, with UNKNOWN where their answers differ."""
    first, *others = states
    if any(other.step is not first.step for other in others):
        return None
    answer = dict(first.answer)
    for other in others:
        for name in answer.keys() | other.answer.keys():
            ours, theirs = answer.get(name, UNKNOWN), other.answer.get(name, UNKNOWN)
            answer[name] = ours if UNKNOWN not in (ours, theirs) and values_equal(ours, theirs) else UNKNOWN
    return replace(first, answer=answer) if others else first


def retrace(sop: Sop, inputs: Mapping[str, Json], steps: Sequence[ExpectedStep]) -> Iterator[list[Visit]]:
    """Yield, for each step of a recorded path, the visits that it may have been: one for each exit that fits.

    A record holds the steps and their outputs, but not the Next lines taken. An input that is not given is
    UNKNOWN. Where no exit fits, as in a record of another SOP, the one visit has None.
    """
    recorded = [done for done in steps if 0 < done.step <= len(sop.steps)]
    progress = start(sop, {**dict.fromkeys(sop.tested_inputs, UNKNOWN), **inputs})
    for done, following in zip(recorded, [*(later.step for later in recorded[1:]), END], strict=False):
        step = sop.steps[done.step - 1]
        progress = replace(progress, step=step, path=())
        facts = progress.facts_with(done.outputs)
        exits = [each for each in possible_exits(step, facts) if successor(sop, step, each) == following]
        visits = [Visit(step, branch, done.outputs, done.tool_calls) for branch in exits or [None]]
        progress = _leave(sop, progress, facts, visits[0])
        yield visits


def answer_along(sop: Sop, path: Sequence[Visit]) -> dict[str, Json]:
    """Return the answer that a path gives, less any field whose value is not known."""
    progress = start(sop, {})
    for visit in path:
        progress = replace(progress, step=visit.step, path=())
        progress = _leave(sop, progress, progress.facts_with(visit.outputs), visit)
    return {name: value for name, value in progress.answer.items() if value is not UNKNOWN}
