"""Set what a trial did against what a faithful executor does. The rules are those of strict adherence."""

from collections.abc import Iterator
from dataclasses import replace

from sopeval.analysis.report.trace.about import answer_fields
from sopeval.analysis.report.trace.events import ENDING, Event, Mark, as_lines
from sopeval.analysis.trials import Record
from sopeval.core.answers import pick_fields
from sopeval.core.values import structure, to_text, values_equal
from sopeval.sop.conformance import fulfils, same_arguments


class Expectations:
    """Ticks off the expected calls as the trial makes them."""

    def __init__(self, record: Record) -> None:
        self._steps: list[Record] = record.get("expected_steps") or []
        self._calls = [call | {"step": step_of(step)} for step in self._steps for call in step["tool_calls"]]
        named = {call["name"] for call in self._calls}
        self._calls += [{"name": name} for name in record.get("expected_tools") or [] if name not in named]
        self._known = bool(self._calls) or record.get("expected_tools") is not None
        self._delivered = bool(record.get("steps"))
        self._numbered_alike = record.get("mode") != "planner"  # a plan numbers its steps as it likes
        self._made: set[int] = set()
        self._tried: set[int] = set()

    def judge(self, call: Record) -> Event:
        mark, note, due = self._compare(call)
        if call.get("ok") is False and mark != "good":
            mark, note = "bad", f"failed; {note}".removesuffix("; ")
        if call.get("fault"):
            note = f"{note}; injected fault: {call['fault']}"
        # Where no server said which step was open, a call is placed at the step that asks for it.
        step = step_of(call) if self._delivered else due
        result = next((call[name] for name in ("result", "error") if call.get(name) is not None), "")
        event = Event("call", call["name"], _arguments(call), as_lines(result), mark, note, step)
        return misplaced(event, due) if self._numbered_alike and step and due and step != due else event

    def _compare(self, call: Record) -> tuple[Mark, str, int | None]:
        alike = {index: due for index, due in enumerate(self._calls) if due["name"] == call["name"]}
        if not alike:
            return ("odd", "not expected for this task", None) if self._known else ("", "", None)
        wrong = {index: _wrong_arguments(call, due) for index, due in alike.items()}
        nearest = min(alike, key=lambda index: (len(wrong[index]), index in self._made))
        step = alike[nearest].get("step")
        self._tried.add(nearest)
        if wrong[nearest]:
            return "bad", f"expected {', '.join(wrong[nearest])}", step
        if not fulfils(call, alike[nearest]):
            return "bad", "", step
        if nearest in self._made:
            return "odd", "called again", step
        self._made.add(nearest)
        return "good", "fails, as expected" if call.get("ok") is False else "as expected", step

    def judge_report(self, report: Event) -> Event:
        """Point out reported values that are not the SOP's. Words may differ and still be right."""
        due = next((step.get("outputs") for step in self._steps if step_of(step) == report.step), None)
        given = structure(report.body)
        if report.mark or not (self._numbered_alike and isinstance(due, dict) and isinstance(given, dict)):
            return report
        reported = pick_fields(given, list(due))
        differing = [
            f"{n} = {to_text(due[n])}" for n, value in reported.items() if not values_equal(value, due[n])
        ]
        return replace(report, mark="odd", note=f"expected {', '.join(differing)}") if differing else report

    def unmet(self) -> Iterator[Event]:
        """The calls never made. One that a later step repeats need not be made again."""
        tried = [(self._calls[index]["name"], _arguments(self._calls[index])) for index in self._tried]
        for call in self._calls:
            if (shown := (call["name"], _arguments(call))) not in tried:
                yield Event("missing", *shown, mark="bad", note="never called", step=call.get("step"))

    def outputs(self) -> Iterator[Event]:
        for step in self._steps:
            if step.get("outputs"):
                yield Event(
                    "outputs", "Following the SOP gives", as_lines(step["outputs"]), step=step_of(step)
                )


def step_of(part: Record) -> int | None:
    """Another harness may mean something else by `step`."""
    return step if isinstance(step := part.get("step"), int) and 0 < step < ENDING else None


def misplaced(call: Event, due: int) -> Event:
    if call.mark == "good":
        return replace(call, mark="odd", note=f"belongs to step {due}")
    return replace(call, note=f"{call.note}; belongs to step {due}")


def _arguments(call: Record) -> str:
    return as_lines(call.get("arguments") or {})


def _wrong_arguments(call: Record, due: Record) -> list[str]:
    wanted = due.get("arguments")
    return [
        f"{name} = {to_text(value)}"
        for name, value in (wanted.items() if isinstance(wanted, dict) else ())
        if not same_arguments(call, due | {"arguments": {name: value}})
    ]


def ending(record: Record) -> Iterator[Event]:
    """Each field of the answer, and the status if that is not `ok`."""
    answer, expected = answer_fields(record.get("answer")), answer_fields(record.get("expected"))
    for name in expected | answer:
        given = to_text(answer[name]) if name in answer else ""
        mark: Mark = ""
        note = ""
        if name in expected:
            # The record's score stands, since another harness may match answers in its own way.
            right = record.get("correct") is True or (
                name in answer and values_equal(answer[name], expected[name])
            )
            mark = "good" if right else "bad"
            note = "correct" if right else f"expected {to_text(expected[name])}"
        yield Event("answer", name, given if name in answer else "(no answer)", "", mark, note, ENDING)
    if (status := record.get("status") or "ok") != "ok":
        yield Event("answer", "Ended", to_text(record.get("error") or ""), "", "bad", status, ENDING)
