"""Lay a trial out as it happened, with a section for each step, beside what was expected of it.

The terminal and the HTML report both show this. Rows of `serve` and of other harnesses lack many fields.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Literal

from sopeval.analysis.report.cells import show
from sopeval.analysis.tables.base import Unit
from sopeval.core.answers import is_correct, pick_fields
from sopeval.core.records import (
    HARNESS_TOOLS,
    REPORT_STEP,
    RUN_SOP,
    SUBMIT_ANSWER,
    DeliveredStep,
    ExpectedStep,
    Message,
    ToolCall,
    Trial,
)
from sopeval.core.store.reader import calls_and_replies
from sopeval.core.values import Json, structure, to_text, values_equal
from sopeval.sop.conformance import CallMark, Conformance

Kind = Literal["system", "user", "model", "instruction", "call", "report", "answer", "missing", "outputs"]
Mark = Literal["", "good", "odd", "bad"]

OPENING, ENDING = 0, 1_000_000  # the sections around the steps


@dataclass(frozen=True, slots=True)
class Event:
    kind: Kind
    title: str
    body: str = ""
    result: str = ""
    mark: Mark = ""
    note: str = ""
    """Why it has its mark."""
    step: int | None = None
    """The step that it belongs to, where that is known."""


@dataclass(frozen=True, slots=True)
class Section:
    step: int
    title: str
    events: list[Event]


def trace(trial: Trial, conversations: Sequence[Sequence[Message]]) -> list[Section]:
    """Return what happened, in order, with each call never made at the step that asked for it."""
    path = list(trial.expected_steps or ())
    named = {call.name for done in path for call in done.tool_calls}
    others = [ToolCall(name=name) for name in trial.expected_tools or () if name not in named]
    path.append(ExpectedStep(step=OPENING, tool_calls=others))
    conformance = Conformance(path, trial.tool_calls)
    calls = [_marked(trial, path, *pair) for pair in zip(trial.tool_calls, conformance.marks, strict=True)]
    happened = (
        _from_messages(conversations, calls, trial.steps) if conversations else _from_record(trial, calls)
    )
    events = list(_in_steps(list(_with_reports_marked(happened, path if _has_sop_numbers(trial) else []))))
    for visit, call in conformance.never_called:
        step = _valid_step(path[visit].step)
        events.append(Event("missing", call.name, _as_lines(call.arguments), "", "bad", "never called", step))
    for done in (done for done in path if done.outputs):
        step = _valid_step(done.step)
        events.append(Event("outputs", "Following the SOP gives", _as_lines(done.outputs), step=step))
    events += _ending(trial)
    events.sort(key=_step)
    stepped = any(OPENING < _step(event) < ENDING for event in events)
    titles = {OPENING: "Start" if stepped else "What happened", ENDING: "Answer"}
    return [
        Section(step, titles.get(step, f"Step {step}"), list(group)) for step, group in groupby(events, _step)
    ]


def facts(trial: Trial) -> list[str]:
    """Return what the trial took, and what was odd about it. An unknown figure is left out."""
    figures: list[tuple[Json, Unit, str]] = [
        (trial.turns or None, "count", "turns: {}"),
        (trial.usage.input_tokens, "count", "tokens in: {}"),
        (trial.usage.output_tokens, "count", "tokens out: {}"),
        (trial.cost_usd, "usd", "cost: {}"),
        (trial.latency_s, "number", "seconds: {}"),
    ]
    remarks = {
        "reminded to answer": trial.reminded,
        "a faithful executor gets this task wrong": trial.winnable is False,
        "a scripted executor, not a model": trial.scripted,
    }
    return [
        *(
            words.format(show(round(value) if unit == "count" else value, unit))
            for value, unit, words in figures
            if isinstance(value, int | float)
        ),
        *(f"{name.replace('_', ' ')}: {count}" for name, count in trial.oddities.items()),
        *(words for words, applies in remarks.items() if applies),
    ]


def _marked(trial: Trial, path: Sequence[ExpectedStep], call: ToolCall, verdict: CallMark) -> Event:
    """Return a recorded call's event, with its mark put in words."""
    mark: Mark = "bad"
    note = ""
    if verdict.due is None:
        is_known = trial.expected_tools is not None or any(done.tool_calls for done in path)
        mark, note = ("odd", "not expected for this task") if is_known else ("", "")
    elif verdict.wrong:
        note = _expected({name: verdict.due.call.arguments[name] for name in verdict.wrong})
    elif verdict.kind == "repeated":
        mark, note = "odd", "called again"
    elif verdict.kind == "met":
        mark, note = "good", "as expected" if call.ok else "fails, as expected"
    if not call.ok and mark != "good":
        mark, note = "bad", f"failed; {note}".removesuffix("; ")
    if call.fault:
        note = f"{note}; injected fault: {call.fault}"
    due = _valid_step(path[verdict.due.visit].step) if verdict.due else None
    # Where no server said which step was open, a call is placed at the step that asks for it.
    step = _valid_step(call.step) if trial.steps else due
    text = call.error or "" if call.result is None else call.result
    event = Event(
        "call", call.name, _as_lines(call.arguments), _as_lines(_object(text) or text), mark, note, step
    )
    return _misplaced(event, due) if _has_sop_numbers(trial) and step and due and step != due else event


def _with_reports_marked(events: Iterator[Event], path: Sequence[ExpectedStep]) -> Iterator[Event]:
    """Yield the events, noting reported values unlike the SOP's. Words may differ and still be right."""
    visits: dict[int | None, list[dict[str, Json]]] = defaultdict(list)
    for done in path:
        visits[done.step].append(done.outputs)
    for event in events:
        if event.kind == "report" and not event.mark and (left := visits[event.step]):
            due, given = left.pop(0) if len(left) > 1 else left[0], structure(event.body)
            reported = pick_fields(given, list(due)) if isinstance(given, dict) else {}
            if wrong := {name: due[name] for name in reported if not values_equal(reported[name], due[name])}:
                event = replace(event, mark="odd", note=_expected(wrong))
        yield event


def _ending(trial: Trial) -> Iterator[Event]:
    """Yield each field of the answer, and the status if that is not `ok`."""
    answer, expected = trial.answer or {}, trial.expected
    for name in expected | answer:
        given = to_text(answer[name]) if name in answer else ""
        mark: Mark = ""
        note = ""
        if name in expected:
            # The record's score stands, since another harness may match answers in its own way.
            right = trial.correct or is_correct(answer, {name: expected[name]}, trial.answer_types)
            mark = "good" if right else "bad"
            note = "correct" if right else f"expected {to_text(expected[name])}"
        yield Event("answer", name, given if name in answer else "(no answer)", "", mark, note, ENDING)
    if trial.status != "ok":
        yield Event("answer", "Ended", trial.error or "", "", "bad", trial.status, ENDING)


def _from_messages(
    conversations: Sequence[Sequence[Message]], calls: list[Event], delivered: list[DeliveredStep]
) -> Iterator[Event]:
    """Yield the events of a transcript. `calls` holds the marked event of each recorded call."""
    ran = calls[::-1]
    for number, messages in enumerate(conversations, 1):
        context = f" (context {number} of {len(conversations)})" if len(conversations) > 1 else ""
        opening = number == 1
        for index, message in enumerate(messages):
            role, text = message.get("role"), to_text(message.get("content") or "")
            opening = opening and role != "assistant"
            step = OPENING if opening else None
            if role == "system":
                yield Event("system", f"System prompt{context}", text, step=step)
            elif role == "user":
                yield Event("user", "User", text, step=_step_given(text, delivered) or step)
            elif role in ("stdout", "stderr") or message.get("name") == "stdout":
                kind: Kind = "user" if role == "stderr" else "model"
                yield Event(kind, f"Agent's {message.get('name', role)}", text.rstrip(), step=ENDING)
            elif role == "assistant":
                if thoughts := message.get("reasoning_content"):
                    yield Event("model", "Model's reasoning", to_text(thoughts))
                if text.strip():
                    yield Event("model", "Model", text)
                for call, result in calls_and_replies(messages, index):
                    yield from _call_events(call, result, ran, delivered)


def _call_events(
    call: dict[str, Json], reply: str | None, ran: list[Event], delivered: list[DeliveredStep]
) -> Iterator[Event]:
    name, written = call["name"], to_text(call.get("arguments") or "")
    arguments = _object(written)
    body = written if arguments is None else _as_lines(arguments)
    text = reply or ""
    head, gap, prompting = text.partition("\n\n")  # a mode may add its own words to a tool's result
    fields = _object(head)
    result = text if fields is None else _as_lines(fields) + gap + prompting
    error = to_text(fields["error"]) + gap + prompting if fields and "error" in fields else ""
    if name in (RUN_SOP, REPORT_STEP) and error:
        yield Event("report", name, body, error, "bad", "refused")
    elif name in (RUN_SOP, REPORT_STEP) and fields and isinstance(done := fields.get("current_step"), int):
        output = to_text((arguments or {}).get("step_output") or written) if done else body
        yield Event("report", f"Report of step {done}" if done else name, output, step=done)
        if name == RUN_SOP:  # after `report_step`, the next step comes in a fresh context
            instruction = to_text(fields.get("instruction", ""))
            yield Event("instruction", "Instruction", instruction, step=_step_given(instruction, delivered))
    elif name == SUBMIT_ANSWER:
        yield Event("answer", name, body, error or result, "bad" if error else "", "refused" if error else "")
    elif ran and ran[-1].title == name and reply is not None:
        yield replace(ran.pop(), body=body, result=result)
    elif reply is not None or name in HARNESS_TOOLS:
        yield Event("report", name, body, result)
    else:
        yield Event("call", name, body, "", "odd", "written, but not run")


def _step_given(text: str, delivered: list[DeliveredStep]) -> int | None:
    """Return the step that a message hands to the model, if any."""
    return next((step.step for step in delivered if step.instruction in text), None)


def _from_record(trial: Trial, calls: list[Event]) -> Iterator[Event]:
    """Yield the steps that were delivered and the calls that were made, for a trial with no transcript."""
    if trial.inputs:
        yield Event("user", "Task", _as_lines(trial.inputs), step=OPENING)
    waiting = calls[::-1]
    for delivered in trial.steps:
        step = delivered.step
        while waiting and _step(waiting[-1]) < step:
            yield waiting.pop()
        yield Event("instruction", "Instruction", delivered.instruction, step=step)
        while waiting and _step(waiting[-1]) == step:
            yield waiting.pop()
        for why in delivered.refusals:
            yield Event("report", f"Report of step {step}", "", why, "bad", "refused", step)
        if delivered.step_output is not None:
            yield Event("report", f"Report of step {step}", delivered.step_output, step=step)
    yield from reversed(waiting)


def _in_steps(events: list[Event]) -> Iterator[Event]:
    """Give every event a step without changing their order. Words go with the action that follows them."""
    following: list[int | None] = []
    step: int | None = ENDING
    handed_over = False  # what comes before a message that hands over a step is not yet part of that step
    for event in reversed(events):
        if event.kind in ("call", "report") or event.step is not None:
            step, handed_over = event.step, event.kind == "user"
        following.append(None if handed_over and event.kind != "system" and event.step is None else step)
    reached = OPENING
    for event, step in zip(events, reversed(following), strict=True):
        if event.kind == "call" and event.step and event.step < reached:
            event = _misplaced(event, event.step)
        reached = max(reached, step or OPENING)
        yield replace(event, step=reached)


def _object(text: str) -> dict[str, Json] | None:
    value = structure(text) if text.lstrip().startswith("{") else None
    return value if isinstance(value, dict) else None


def _step(event: Event) -> int:
    return event.step or OPENING


def _valid_step(number: int | None) -> int | None:
    """Return a step's number, or None for one out of range: another harness may mean something else by it."""
    return number if number and OPENING < number < ENDING else None


def _has_sop_numbers(trial: Trial) -> bool:
    return trial.mode != "planner"  # a plan numbers its steps as it likes


def _expected(values: dict[str, Json]) -> str:
    return "expected " + ", ".join(f"{name} = {to_text(value)}" for name, value in values.items())


def _misplaced(call: Event, due: int) -> Event:
    if call.mark == "good":
        return replace(call, mark="odd", note=f"belongs to step {due}")
    return replace(call, note=f"{call.note}; belongs to step {due}")


def _as_lines(fields: Json) -> str:
    """Return an object as a line for each field."""
    if not isinstance(fields, dict):
        return to_text(fields)
    return "\n".join(f"{name}: {to_text(value)}" for name, value in fields.items())
