"""Lay a trial out in the order in which it happened, with a section for each step of the SOP."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby

from pydantic import ValidationError

from sopeval.analysis.report.trace.about import calls_and_results
from sopeval.analysis.report.trace.events import ENDING, OPENING, Event, Section, as_lines
from sopeval.analysis.report.trace.expected import Expectations, ending, misplaced
from sopeval.analysis.trials import Record
from sopeval.core.records import HARNESS_TOOLS, REPORT_STEP, RUN_SOP, SUBMIT_ANSWER, DeliveredStep, Message
from sopeval.core.values import structure, to_text


def trace(record: Record, conversations: Sequence[Sequence[Message]]) -> list[Section]:
    """What happened, in order, with the calls that were never made at the steps that asked for them."""
    record = record | {"steps": list(_delivered(record))}
    expectations = Expectations(record)
    calls = [expectations.judge(call) for call in record.get("tool_calls") or []]
    happened = _from_messages(conversations, calls, record) if conversations else _from_record(record, calls)
    judged = [expectations.judge_report(event) if event.kind == "report" else event for event in happened]
    events = [*_in_steps(judged), *expectations.unmet(), *expectations.outputs(), *ending(record)]
    events.sort(key=_step)
    stepped = any(OPENING < _step(event) < ENDING for event in events)
    titles = {OPENING: "Start" if stepped else "What happened", ENDING: "Answer"}
    return [
        Section(step, titles.get(step, f"Step {step}"), list(group)) for step, group in groupby(events, _step)
    ]


def _delivered(record: Record) -> Iterator[Record]:
    """The steps that a server released. Another harness's `steps` are something else."""
    for step in record.get("steps") or []:
        with suppress(ValidationError):
            yield DeliveredStep.model_validate(step).model_dump()


def _step(event: Event) -> int:
    return event.step or OPENING


def _from_messages(
    conversations: Sequence[Sequence[Message]], calls: list[Event], record: Record
) -> Iterator[Event]:
    ran = calls[::-1]
    delivered = record["steps"]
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
            elif role == "assistant":
                if thoughts := message.get("reasoning_content"):
                    yield Event("model", "Model's reasoning", to_text(thoughts))
                if text.strip():
                    yield Event("model", "Model", text)
                for call, result in calls_and_results(messages, index):
                    yield from _call_events(call, result, ran, delivered)


def _call_events(
    call: Record, reply: Message | None, ran: list[Event], delivered: list[Record]
) -> Iterator[Event]:
    name, written = call["name"], to_text(call.get("arguments") or "")
    arguments = _object(written)
    body = written if arguments is None else as_lines(arguments)
    text = to_text(reply.get("content") or "") if reply else ""
    head, gap, prompting = text.partition("\n\n")  # a mode may add its own words to a tool's result
    fields = _object(head)
    result = text if fields is None else as_lines(fields) + gap + prompting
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
    elif ran and ran[-1].title == name and reply:
        yield replace(ran.pop(), body=body, result=result)
    elif reply or name in HARNESS_TOOLS:
        yield Event("report", name, body, result)
    else:
        yield Event("call", name, body, "", "odd", "written, but not run")


def _step_given(text: str, delivered: list[Record]) -> int | None:
    """The step that a message hands to the model, if any."""
    return next((step["step"] for step in delivered if step["instruction"] in text), None)


def _from_record(record: Record, calls: list[Event]) -> Iterator[Event]:
    """With no transcript, the steps that were delivered and the calls that were made."""
    if record.get("inputs"):
        yield Event("user", "Task", as_lines(record["inputs"]), step=OPENING)
    waiting = calls[::-1]
    for delivered in record["steps"]:
        step = delivered["step"]
        while waiting and _step(waiting[-1]) < step:
            yield waiting.pop()
        yield Event("instruction", "Instruction", delivered["instruction"], step=step)
        while waiting and _step(waiting[-1]) == step:
            yield waiting.pop()
        for why in delivered["refusals"]:
            yield Event("report", f"Report of step {step}", "", why, "bad", "refused", step)
        if delivered["step_output"] is not None:
            yield Event("report", f"Report of step {step}", delivered["step_output"], step=step)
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
            event = misplaced(event, event.step)
        reached = max(reached, step or OPENING)
        yield replace(event, step=reached)


def _object(text: str) -> Record | None:
    value = structure(text) if text.lstrip().startswith("{") else None
    return value if isinstance(value, dict) else None
