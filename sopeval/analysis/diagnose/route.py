"""Work out which way a trial went through an SOP, and where else it could have ended."""

from collections.abc import Mapping
from typing import NamedTuple

from sopeval.analysis.diagnose.attempt import Attempt
from sopeval.core.values import Json, normalize_name, values_equal
from sopeval.sop.model import Branch, Output, Sop, Step

# What speaks for a route. A tool that was called counts for 1, and outweighs all of these.
_ANSWER_DIFFERS = -0.5
_TOOL_NOT_CALLED = -0.1
_ANSWER_STATED = 0.05
_FAITHFUL = 0.001


class Leg(NamedTuple):
    step: Step
    exit: Branch | None


def fitted_route(sop: Sop, attempt: Attempt) -> list[Leg]:
    """The route that best explains a model's calls and its answer, since it need not say which it took."""
    called = {call["name"] for call in attempt.calls}
    answer = {normalize_name(name): value for name, value in attempt.answer.items()}
    path = list(attempt.faithful)
    following = dict(zip(path, [*path[1:], 0], strict=False))
    # A trial with no answer was cut short, so the tools that it left say nothing of its route.
    not_called = _TOOL_NOT_CALLED if answer else 0
    scores: dict[int, float] = {0: 0}  # of the best route on from each step; 0 is the end
    exits: dict[int, Branch | None] = {}
    for step in reversed(sop.steps):
        options = []
        for branch in step.exits:
            target = number_after(sop, step, branch)
            score = scores[target] + _FAITHFUL * (following.get(step.number) == target) / step.number
            for name, value in branch.finish_with if branch else ():
                if normalize_name(name) in answer:
                    score += (
                        _ANSWER_STATED
                        if values_equal(value, answer[normalize_name(name)])
                        else _ANSWER_DIFFERS
                    )
            options.append(score)
        own = sum(1 if tool in called else not_called for tool in step.required_tools)
        for output in step.outputs:
            if (
                output.is_answer
                and normalize_name(output.name) in answer
                and not allows(output, answer[normalize_name(output.name)])
            ):
                own += _ANSWER_DIFFERS
        scores[step.number] = own + max(options)
        exits[step.number] = step.exits[options.index(max(options))]
    route, number = [], 1
    while number:
        route.append(Leg(sop.steps[number - 1], exits[number]))
        number = number_after(sop, *route[-1])
    return route


def faithful_route(sop: Sop, attempt: Attempt, inputs: Mapping[str, Json]) -> list[Leg]:
    """The record lists the steps. Which Next line led from one to the next is read off their outputs."""
    known = {normalize_name(name): value for name, value in inputs.items()}
    path = [number for number in attempt.faithful if 0 < number <= len(sop.steps)]
    route = []
    for number, following in zip(path, [*path[1:], 0], strict=False):
        step = sop.steps[number - 1]
        known |= {normalize_name(name): value for name, value in attempt.faithful_outputs(step).items()}
        leading = [branch for branch in step.exits if number_after(sop, step, branch) == following]
        possible = (
            branch
            for branch in leading
            if not branch
            or all(
                test.evaluate(known) is True or normalize_name(test.name) not in known
                for test in branch.conditions
            )
        )
        route.append(Leg(step, next(possible, None)))
    return route


def number_after(sop: Sop, step: Step, branch: Branch | None) -> int:
    """0 is the end."""
    following = sop.after(step, branch)
    return following.number if following else 0


def is_judged(step: Step, output: Output) -> bool:
    """Whether the step's prose decides an output, and not a tool or a Next line."""
    stated = all(
        b and normalize_name(output.name) in (normalize_name(name) for name, _ in b.finish_with)
        for b in step.exits
    )
    return not output.tool and not stated


def allows(output: Output, value: Json) -> bool:
    return not output.labels or any(values_equal(value, label) for label in output.labels)


def exits_towards(sop: Sop, field: str, value: Json) -> set[Leg]:
    """The ways out of each step after which a later line or step can still give an answer this value."""
    found: set[Leg] = set()
    gives = {0: False}  # whether that can happen in or after each step
    for step in reversed(sop.steps):
        gives[step.number] = any(
            normalize_name(output.name) == normalize_name(field)
            and allows(output, value)
            and (output.tool or is_judged(step, output))
            for output in step.outputs
        )
        for branch in step.exits:
            stated = [
                given
                for name, given in (branch.finish_with if branch else ())
                if normalize_name(name) == normalize_name(field)
            ]
            if values_equal(stated[0], value) if stated else gives[number_after(sop, step, branch)]:
                found.add(Leg(step, branch))
                gives[step.number] = True
    return found
