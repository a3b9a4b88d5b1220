"""Describe a task's way through the SOP, with the values that each step had to go by."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from itertools import combinations, islice
from typing import Literal, NamedTuple

from sopeval.analysis.diagnose.route import Edge, expected_outputs, fitted_route, is_judged, reported_outputs
from sopeval.core.events import Trajectory
from sopeval.core.records import ToolCall, Trial
from sopeval.core.results import result_value
from sopeval.core.values import Json, normalize_name, to_text
from sopeval.sop.engine import Visit, answer_along, retrace
from sopeval.sop.judging.judge import with_pairing
from sopeval.sop.model import Sop, Step

# A task's input or an earlier tool's result; this step's tool result; an earlier step's judgement; its own.
Origin = Literal["given", "fetched", "earlier", "own"]
DAYS = re.compile(r"([0-9]+)[ -](?:calendar )?days?\b", re.IGNORECASE)
_MOST_FIELDS = 60
_MOST_DATES = 4


class Variable(NamedTuple):
    name: str
    origin: Origin
    is_period: bool = False
    """Whether it is the days between two dates."""


@dataclass(frozen=True)
class Case:
    """One task, as the search for a faulty step sees it."""

    route: list[Edge]
    values: dict[int, dict[Variable, Json]]
    """By step."""
    outputs: dict[tuple[int, str], Json]
    """By step and name."""
    answer: dict[str, Json]
    """Where this route ends."""
    rival: dict[str, Json]
    """The answer that it is at odds with: the label, or, where the route is the right one, the model's."""
    is_right: bool
    """Whether the route is known to lead to the label."""
    cleared: frozenset[int]
    """The steps that the model reported rightly, in a task that the SOP gets right."""


def make_case(sop: Sop, trial: Trial, trajectory: Trajectory) -> Case:
    """Return a trial's case: along its expected path, or else along the route that it seems to have taken."""
    results = _results(trial, trajectory.calls)
    path = [_filled(visit, trial, results) for visit in _path(sop, trial, trajectory.inputs)]
    known = {normalize_name(n): (Variable(n, "given"), value) for n, value in trajectory.inputs.items()}
    values, yielded, cleared = {}, {}, set()
    for visit in path:
        step = visit.step
        seen: dict[Variable, Json] = dict(entry for name, entry in known.items() if mentions(step, name))
        seen |= _fetched(visit, results)
        for output in (output for output in step.outputs if output.name in visit.outputs):
            name, value = output.name, visit.outputs[output.name]
            known[normalize_name(name)] = Variable(name, "given" if output.tool else "earlier"), value
            yielded[step.number, name] = value
            if not output.is_answer:
                seen[Variable(name, "fetched" if output.tool else "own")] = value
        values[step.number] = seen | dict(_periods(seen) if DAYS.search(step.body) else ())
        judged = {output.name for output in step.outputs if is_judged(step, output) and not output.is_answer}
        if trial.winnable and judged and judged <= reported_outputs(trial, step).keys():
            cleared.add(step.number)
    route, given = [Edge(visit.step, visit.exit) for visit in path], trial.answer or {}
    if trial.winnable:
        return Case(route, values, yielded, trial.expected, given, True, frozenset(cleared))
    answer = given if trial.winnable is None else answer_along(sop, path)
    return Case(route, values, yielded, answer, trial.expected, False, frozenset())


def mentions(step: Step, name: str) -> bool:
    """True if a step's text has a name, in any spelling."""
    return f"_{normalize_name(name)}_" in f"_{normalize_name(step.text)}_"


def in_words(answer: Mapping[str, Json] | None) -> str:
    """Return an answer as part of a sentence."""
    if answer and len(answer) == 1:
        return to_text(next(iter(answer.values())))
    return ", ".join(f"{name} = {to_text(value)}" for name, value in (answer or {}).items()) or "nothing"


def seen_result(call: ToolCall) -> Json:
    """Return a call's result or error as the model saw it, or None where that was not stored."""
    if call.result is not None:
        return result_value(call.result)
    return {"error": call.error} if call.error else None


def _path(sop: Sop, trial: Trial, inputs: Mapping[str, Json]) -> list[Visit]:
    if not trial.expected_steps:
        return [Visit(step, branch, {}) for step, branch in fitted_route(sop, trial)]
    recorded = [
        done.model_copy(update={"outputs": expected_outputs(trial, sop.steps[done.step - 1], done)})
        for done in trial.expected_steps
        if 0 < done.step <= len(sop.steps)
    ]
    return [visits[0] for visits in retrace(sop, inputs, recorded)]


def _filled(visit: Visit, trial: Trial, results: Mapping[str, Json]) -> Visit:
    """Return a visit with the outputs that it lacks taken from tool results, or else from the report."""
    found = reported_outputs(trial, visit.step) if trial.winnable is None else {}
    for output in visit.step.outputs:
        if output.tool is not None and output.tool in results:
            with suppress(KeyError):
                found[output.name] = output.find_in(results[output.tool])
    return replace(visit, outputs={**found, **visit.outputs})


def _fetched(visit: Visit, results: Mapping[str, Json]) -> dict[Variable, Json]:
    """Return the fields of the step's tool results, less any answer, which would explain every wrong one."""
    tools = (name for use in visit.step.tools for name in use.names if name in results)
    fields = [field for tool in tools for field in islice(_leaves(tool, results[tool]), _MOST_FIELDS)]
    fields += [(f"the success of {call.name}", call.ok) for call in visit.calls]
    answers = {normalize_name(output.name) for output in visit.step.outputs if output.is_answer}
    return {Variable(name, "fetched"): value for name, value in fields if normalize_name(name) not in answers}


def _results(trial: Trial, calls: Sequence[ToolCall]) -> dict[str, Json]:
    """Return each tool's last result, preferring that of a call that met an expected one."""
    ranked = sorted(
        zip(calls, with_pairing(trial).meets or (), strict=True), key=lambda pair: pair[1] is not None
    )
    return {call.name: seen_result(call) for call, _ in ranked if call.result is not None or call.error}


def _periods(seen: Mapping[Variable, Json]) -> Iterator[tuple[Variable, int]]:
    """Yield the days between each two dates."""
    dates = {}
    for variable, value in seen.items():
        if isinstance(value, str) and value[4:5] == "-":
            with suppress(ValueError):
                dates[variable.name] = date.fromisoformat(value[:10])
    for first, second in combinations(sorted(dates)[:_MOST_DATES], 2):
        name = f"the gap in days between {first} and {second}"
        yield Variable(name, "fetched", is_period=True), abs(dates[first] - dates[second]).days


def _leaves(name: str, value: Json) -> Iterator[tuple[str, Json]]:
    if isinstance(value, dict):
        for inner, item in value.items():
            yield from _leaves(inner, item)
    elif isinstance(value, list) and len(value) == 1:
        yield from _leaves(name, value[0])
    else:
        yield name, value
