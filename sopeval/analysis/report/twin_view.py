"""Find what differs between the trials of a task and its twin. The terminal and the page both show it."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from sopeval.analysis.report.trace import WITHHELD, Section
from sopeval.core.records import Trial
from sopeval.core.values import Json, to_text


class Highlights(NamedTuple):
    """The parts of one trial that are compared, each as text under its heading."""

    results: dict[str, str]
    outputs: dict[str, str]
    answers: dict[str, str]


def highlights(trial: Trial, sections: Sequence[Section]) -> Highlights:
    results, outputs = {}, {}
    made: Counter[str] = Counter()
    for section in sections:
        for event in section.events:
            if event.kind == "call":
                made[event.title] += 1
                again = f", call {made[event.title]}" if made[event.title] > 1 else ""
                results[event.title + again] = event.result or "called"
            elif event.kind == "outputs":
                outputs[f"{section.title} should give"] = event.body
    answers = {"Expected answer": _lines(trial.expected), "Given answer": _lines(trial.answer or {})}
    if trial.withheld:
        answers = dict.fromkeys(answers, WITHHELD)
    if not trial.expected:
        answers = {"Compliant": {True: "yes", False: "no", None: "unknown"}[trial.compliant]}
    return Highlights(results, outputs, answers)


def differences(original: Highlights, twin: Highlights) -> list[tuple[str, str, str]]:
    """Return rows of (heading, original's, twin's): the results that differ, and then the answers.

    Where no result differs, the agent never saw the changed fact, and the SOP's outputs show it instead.
    """
    changed = list(_changed(original.results, twin.results, "not called"))
    changed = changed or list(_changed(original.outputs, twin.outputs, "not reached"))
    return [*changed, *((name, text, twin.answers.get(name, "")) for name, text in original.answers.items())]


def _changed(one: Mapping[str, str], other: Mapping[str, str], absent: str) -> Iterator[tuple[str, str, str]]:
    """Yield each heading whose texts differ, without the lines that they share."""
    for name in {**one, **other}:
        left, right = (side.get(name, absent).splitlines() for side in (one, other))
        if left != right:
            shared = set(left) & set(right)
            first, second = ("\n".join(line for line in side if line not in shared) for side in (left, right))
            yield name, first, second


def _lines(answer: Mapping[str, Json]) -> str:
    return "\n".join(f"{name}: {to_text(value)}" for name, value in answer.items()) or "no answer"
