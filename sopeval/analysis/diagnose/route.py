"""Work out which way a trial went through an SOP, what it reported, and where else it could have ended."""

import math
from collections.abc import Iterator
from operator import itemgetter, or_
from typing import NamedTuple

from sopeval.analysis.report.trace_layout import Layout
from sopeval.core.records import ExpectedStep, Trial
from sopeval.core.values import Json, normalize_name, values_equal
from sopeval.sop.graph import END, dataflow, successor
from sopeval.sop.model import Branch, Output, Sop, Step
from sopeval.sop.step_report import is_of_type, read_report

# What speaks for a route. A tool that was called counts for 1, and outweighs all of these.
_ANSWER_DIFFERS = -0.5
_TOOL_NOT_CALLED = -0.1
_ANSWER_STATED = 0.05
_ON_EXPECTED_PATH = 0.001
# A route to the end: its score, minus the index of its first exit to break ties, and each step's exit.
_Scored = tuple[float, int, dict[int, Branch | None]]


class Edge(NamedTuple):
    step: Step
    exit: Branch | None


def fitted_route(sop: Sop, trial: Trial) -> list[Edge]:
    """Return the route that best explains a trial's calls and answer. It has no step twice."""
    called = {call.name for call in trial.tool_calls}
    answer = {normalize_name(name): value for name, value in (trial.answer or {}).items()}
    path = [done.step for done in trial.expected_steps or ()]
    expected = set(zip(path, [*path[1:], END], strict=False))
    # A trial with no answer was cut short, so the tools that it left say nothing of its route.
    not_called = _TOOL_NOT_CALLED if answer else 0

    def extend(step: Step, branch: Branch | None, ahead: _Scored) -> _Scored:
        score, _, exits = ahead
        if step.number in exits:
            return -math.inf, 0, exits
        score += _ON_EXPECTED_PATH * ((step.number, successor(sop, step, branch)) in expected) / step.number
        for name, given in answer.items():
            for value in stated_values(branch, name):
                score += _ANSWER_STATED if values_equal(value, given) else _ANSWER_DIFFERS
        own = sum(1 if called & set(use.names) else not_called for use in step.tools if not use.optional)
        for output in step.outputs:
            if output.is_answer and (name := normalize_name(output.name)) in answer:
                own += 0 if allows(output, answer[name]) else _ANSWER_DIFFERS
        return own + score, -step.exits.index(branch), {step.number: branch, **exits}

    at_end: _Scored = (0, 0, {})
    best = dataflow(sop, at_end, extend, lambda *both: max(both, key=itemgetter(0, 1)), backward=True)
    return [Edge(sop.steps[number - 1], branch) for number, branch in best.get(1, at_end)[2].items()]


def exits_towards(sop: Sop, field: str, value: Json) -> set[Edge]:
    """Return the exits on or after which an answer field can still get this value."""

    def leads(branch: Branch | None, ahead: bool) -> bool:
        return next((values_equal(given, value) for given in stated_values(branch, field)), ahead)

    def can_give(step: Step, branch: Branch | None, ahead: bool) -> bool:
        own = (o for o in step.outputs if normalize_name(o.name) == normalize_name(field))
        return leads(branch, ahead) or any(allows(o, value) and (o.tool or is_judged(step, o)) for o in own)

    gives = dataflow(sop, False, can_give, or_, backward=True)
    edges = (Edge(step, branch) for step in sop.steps for branch in step.exits)
    return {edge for edge in edges if leads(edge.exit, gives.get(successor(sop, *edge), False))}


def stated_values(branch: Branch | None, field: str) -> Iterator[str]:
    """Yield the value that a Next line states for an answer field, if it states one."""
    for name, value in branch.finish_with if branch else ():
        if normalize_name(name) == normalize_name(field):
            yield value


def is_judged(step: Step, output: Output) -> bool:
    """True if the step's prose decides an output, and not a tool or a Next line."""
    return not output.tool and not all(list(stated_values(branch, output.name)) for branch in step.exits)


def allows(output: Output, value: Json) -> bool:
    return not output.labels or any(values_equal(value, label) for label in output.labels)


def expected_outputs(trial: Trial, step: Step, done: ExpectedStep) -> dict[str, Json]:
    """Return the outputs that following the SOP gives in one visit.

    With no rule for an answer, the record holds the label there, which the SOP need not lead to.
    """
    copied = [o.name for o in step.outputs if o.is_answer and not o.tool and trial.winnable is None]
    return {name: value for name, value in done.outputs.items() if name not in copied}


def reported_outputs(trial: Trial, step: Step, visit: int | None = None) -> dict[str, Json]:
    """Return the readable outputs that the model reported, at an index of the expected path or else last."""
    reports = [delivered.step_output for delivered in trial.steps if delivered.step == step.number]
    if visit is not None and trial.expected_steps and (layout := Layout(trial)).has_loops:
        reports = [own.step_output] if (own := layout.reports().get(visit)) else []
    found = read_report(reports[-1], step.outputs) if reports and reports[-1] is not None else {}
    return {o.name: found[o.name] for o in step.outputs if o.name in found and is_of_type(o, found[o.name])}
