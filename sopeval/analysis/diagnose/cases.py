"""A task's way through the SOP, with the values that each step had to go by."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from itertools import combinations, islice
from typing import Literal, NamedTuple

from sopeval.analysis.diagnose.attempt import Attempt, Exchange
from sopeval.analysis.diagnose.route import Leg, faithful_route, fitted_route, is_judged
from sopeval.core.values import Json, normalize_name, structure
from sopeval.sop.conformance import missing_fact
from sopeval.sop.model import Output, Sop, Step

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
    route: list[Leg]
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


def make_case(sop: Sop, attempt: Attempt) -> Case:
    inputs, exchanges = attempt.transcript()
    route = faithful_route(sop, attempt, inputs) if attempt.faithful else fitted_route(sop, attempt)
    results = _results(attempt, exchanges)
    known = {normalize_name(name): (Variable(name, "given"), value) for name, value in inputs.items()}
    values, yielded, answer, cleared = {}, {}, {}, set()
    for step, branch in route:
        seen: dict[Variable, Json] = dict(entry for name, entry in known.items() if names(step, name))
        seen |= _fetched(step, attempt, results)
        for output, value in _outputs(step, attempt, results):
            known[normalize_name(output.name)] = (
                Variable(output.name, "given" if output.tool else "earlier"),
                value,
            )
            yielded[step.number, output.name] = value
            if output.is_answer:
                answer[output.name] = value
            else:
                seen[Variable(output.name, "fetched" if output.tool else "own")] = value
        answer.update(branch.finish_with if branch else ())
        values[step.number] = seen | dict(_periods(seen) if DAYS.search(step.body) else ())
        judged = {output.name for output in step.outputs if is_judged(step, output) and not output.is_answer}
        if attempt.winnable and judged and judged <= attempt.reported(step).keys():
            cleared.add(step.number)
    if attempt.winnable:
        return Case(route, values, yielded, attempt.label, attempt.answer, True, frozenset(cleared))
    answer = attempt.answer if attempt.winnable is None else answer
    return Case(route, values, yielded, answer, attempt.label, False, frozenset())


def _outputs(step: Step, attempt: Attempt, results: Mapping[str, Json]) -> Iterator[tuple[Output, Json]]:
    """As the faithful executor has them, or else as a tool gave them, or else as the model reported them."""
    found = attempt.reported(step) if attempt.winnable is None else {}
    for output in step.outputs:
        if output.tool is not None and output.tool in results:
            with suppress(KeyError):
                found[output.name] = output.find_in(results[output.tool])
    found |= attempt.faithful_outputs(step)
    return ((output, found[output.name]) for output in step.outputs if output.name in found)


def _fetched(step: Step, attempt: Attempt, results: Mapping[str, Json]) -> dict[Variable, Json]:
    fields = [
        field
        for use in step.tools
        if use.name in results
        for field in islice(_leaves(use.name, results[use.name]), _MOST_FIELDS)
    ]
    for call in attempt.faithful.get(step.number, {}).get("tool_calls", []):
        fields.append((f"the success of {call['name']}", call.get("ok") is not False))
    # A field that holds the answer would explain any wrong answer.
    answers = {normalize_name(output.name) for output in step.outputs if output.is_answer}
    return {Variable(name, "fetched"): value for name, value in fields if normalize_name(name) not in answers}


def names(step: Step, name: str) -> bool:
    """Whether a step's text has a name, in any spelling."""
    return f"_{normalize_name(name)}_" in f"_{normalize_name(step.text)}_"


def _results(attempt: Attempt, exchanges: Sequence[Exchange]) -> dict[str, Json]:
    """Each tool's result. That of a call with the right arguments counts before any other."""
    due = [call for step in attempt.faithful.values() for call in step["tool_calls"]]

    def is_due(exchange: Exchange) -> bool:
        made = {"name": exchange.tool, "arguments": structure(exchange.arguments)}
        return any(missing_fact([[call]], [made]) is None for call in due)

    return {exchange.tool: exchange.result for exchange in sorted(exchanges, key=is_due)}


def _periods(seen: Mapping[Variable, Json]) -> Iterator[tuple[Variable, int]]:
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
