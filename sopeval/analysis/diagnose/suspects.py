"""The steps that could account for a lost case: where another outcome leads to its rival answer."""

from collections.abc import Sequence
from typing import NamedTuple

from sopeval.analysis.diagnose.cases import Case, names
from sopeval.analysis.diagnose.route import Leg, allows, exits_towards
from sopeval.core.values import Json, canonical, normalize_name, values_equal
from sopeval.sop.model import Output, Sop, Step

_FEWEST_WITNESSES = 3


class Suspect(NamedTuple):
    step: int
    is_tool: bool
    """Whether it is the step's tool that is suspected, and not its text."""


class Suspects:
    def __init__(self, sop: Sop, won: Sequence[Case], tools: bool) -> None:
        self._sop, self._won, self._tools = sop, won, tools
        self._aims: dict[object, TargetAnswer] = {}

    def of(self, case: Case) -> list[Suspect]:
        """The first is the step that gave the answer, unless that could never have given the rival."""
        differing = (item for item in case.rival.items() if not _has(case, *item))
        field, wanted = next(differing, ("", None))
        if (known := (field, canonical(wanted))) not in self._aims:
            self._aims[known] = TargetAnswer(self._sop, self._won, field, wanted)
        aim = self._aims[known]
        found = []
        for place, (step, branch) in enumerate(case.route):
            if step.number in case.cleared:
                continue
            turns = any(Leg(step, other) in aim.exits for other in step.exits if other != branch)
            tested = {normalize_name(test.name) for each in step.branches for test in each.conditions}
            later = case.route[place + 1 :] if Leg(step, branch) in aim.exits else []
            levers = [
                output
                for output in step.outputs
                if (turns and normalize_name(output.name) in tested)
                or any(names(leg.step, output.name) for leg in later)
                if not aim.is_as_needed(case, step, output)
            ]
            if (turns and not aim.is_on_course(Leg(step, branch))) or any(not o.tool for o in levers):
                found.append(Suspect(step.number, False))
            if self._tools and any(output.tool for output in levers):
                found.append(Suspect(step.number, True))
        step, source = _answer_source(case.route, field)
        if not (found and source and not allows(source, wanted)):
            found.insert(0, Suspect(step.number, self._tools and _is_from_a_tool(case, step, source)))
        return list(dict.fromkeys(found))


class TargetAnswer:
    """How cases come to one value of an answer field: by the SOP's text, and in the won cases."""

    def __init__(self, sop: Sop, won: Sequence[Case], field: str, value: Json) -> None:
        self.exits = exits_towards(sop, field, value)
        self._seen: dict[tuple[int, str], list[object]] = {}
        self._legs: dict[int, list[Leg]] = {}
        for case in (case for case in won if _has(case, field, value)):
            for leg in case.route:
                self._legs.setdefault(leg.step.number, []).append(leg)
            for place, output in case.outputs.items():
                self._seen.setdefault(place, []).append(canonical(output))

    def is_as_needed(self, case: Case, step: Step, output: Output) -> bool:
        """Whether every won case with that answer has this output as the lost one does."""
        place = step.number, output.name
        seen = self._seen.get(place, [])
        return place in case.outputs and _all_are(seen, canonical(case.outputs[place]))

    def is_on_course(self, leg: Leg) -> bool:
        return _all_are([each.exit for each in self._legs.get(leg.step.number, [])], leg.exit)


def _is_from_a_tool(case: Case, step: Step, answer: Output | None) -> bool:
    """By its markup, or because it is a label that the step's tool has just returned."""
    if answer is None or not answer.labels or answer.tool:
        return bool(answer and answer.tool)
    fetched = (value for variable, value in case.values[step.number].items() if variable.origin == "fetched")
    return any(isinstance(value, str) and _has(case, answer.name, value) for value in fetched)


def _all_are(values: Sequence[object], value: object) -> bool:
    return len(values) >= _FEWEST_WITNESSES and all(each == value for each in values)


def _has(case: Case, field: str, value: Json) -> bool:
    return any(
        normalize_name(name) == normalize_name(field) and values_equal(given, value)
        for name, given in case.answer.items()
    )


def _answer_source(route: Sequence[Leg], field: str) -> tuple[Step, Output | None]:
    """The step where a field got its value, and the output that gave it, unless a Next line did."""
    for step, branch in reversed(route):
        if branch and any(normalize_name(name) == normalize_name(field) for name, _ in branch.finish_with):
            return step, None
        for output in step.outputs:
            if normalize_name(output.name) == normalize_name(field):
                return step, output
    return route[-1].step, None
