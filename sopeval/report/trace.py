"""One trial laid out step by step, beside what was expected of it. The terminal and the page both show this.

Records come from runs, from `sopeval serve` and from other harnesses, so any field may be absent.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, takewhile
from pathlib import Path
from typing import Literal

from sopeval.analysis.table import Unit
from sopeval.errors import UsageError
from sopeval.records import HARNESS_TOOLS, RUN_SOP, SUBMIT_ANSWER, Message
from sopeval.report.cells import show
from sopeval.store.reader import read_transcript
from sopeval.values import Json, same, structure, to_text

Record = dict[str, Json]
Kind = Literal["system", "user", "model", "instruction", "call", "report", "answer", "expected"]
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


def conversations_of(record: Record, folder: Path) -> list[list[Message]]:
    """The trial's messages. There are none if `folder` holds no transcript, or another trial's."""
    if not isinstance(offset := record.get("transcript_at"), int):
        return []
    try:
        transcript = read_transcript(folder, offset)
    except (OSError, ValueError, UsageError):
        return []
    own = all(getattr(transcript, name) == record.get(name) for name in ("model", "task_id", "mode"))
    return transcript.conversations if own else []


def trace(record: Record, conversations: Sequence[Sequence[Message]]) -> list[Section]:
    """What happened, in order, with the calls that were never made at the steps that asked for them."""
    expectations = _Expectations(record)
    calls = [expectations.judge(call) for call in domain_calls(record)]
    happened = _from_messages(conversations, calls, record) if conversations else _from_record(record, calls)
    events = [*_in_steps(list(happened)), *expectations.unmet(), *_findings(record), *_ending(record)]
    events.sort(key=_step)
    stepped = any(OPENING < _step(event) < ENDING for event in events)
    titles = {OPENING: "Start" if stepped else "What happened", ENDING: "Answer"}
    return [
        Section(step, titles.get(step, f"Step {step}"), list(group)) for step, group in groupby(events, _step)
    ]


def facts(record: Record) -> list[str]:
    """What the trial took, and what was odd about it. An unknown figure is left out."""
    usage = record.get("usage") or {}
    figures: list[tuple[Json, Unit, str]] = [
        (record.get("turns") or None, "count", "turns: {}"),
        (usage.get("input_tokens"), "count", "tokens in: {}"),
        (usage.get("output_tokens"), "count", "tokens out: {}"),
        (record.get("cost_usd"), "usd", "cost: {}"),
        (record.get("latency_s"), "number", "seconds: {}"),
    ]
    remarks = {
        "reminded to answer": record.get("reminded"),
        "a faithful executor gets this task wrong": record.get("winnable") is False,
        "a scripted executor, not a model": record.get("scripted"),
    }
    return [
        *(
            words.format(show(value, unit))
            for value, unit, words in figures
            if isinstance(value, int | float)
        ),
        *(f"{name.replace('_', ' ')}: {count}" for name, count in (record.get("oddities") or {}).items()),
        *(words for words, applies in remarks.items() if applies),
    ]


def _step(event: Event) -> int:
    return event.step or OPENING


def domain_calls(record: Record) -> list[Record]:
    calls = (call if isinstance(call, dict) else {"name": call} for call in record.get("tool_calls") or [])
    return [call for call in calls if call["name"] not in HARNESS_TOOLS]


class _Expectations:
    """Ticks off the calls of a faithful executor as the trial makes them."""

    def __init__(self, record: Record) -> None:
        steps = record.get("expected_steps") or []
        self._calls: list[Record] = [
            call | {"step": step["step"]} for step in steps for call in step["tool_calls"]
        ]
        named = {call["name"] for call in self._calls} | HARNESS_TOOLS
        self._calls += [{"name": name} for name in record.get("expected_tools") or [] if name not in named]
        self._known = bool(self._calls) or record.get("expected_tools") is not None
        self._delivered = bool(record.get("steps"))
        self._made: set[int] = set()
        self._tried: set[int] = set()

    def judge(self, call: Record) -> Event:
        mark, note, due = self._compare(call)
        if not call.get("ok", True):
            mark, note = "bad", "failed" if mark in ("", "good") else f"failed; {note}"
        if call.get("fault"):
            note = f"{note}; injected fault: {call['fault']}"
        # Where no server said which step was open, a call is placed at the step that asks for it.
        step = call.get("step") if self._delivered else due
        result = to_text(call.get("result") or call.get("error") or "")
        event = Event("call", call["name"], _lines(call.get("arguments") or {}), result, mark, note, step)
        return _misplaced(event, due) if step and due and step != due else event

    def _compare(self, call: Record) -> tuple[Mark, str, int | None]:
        wrong = {
            index: _wrong_arguments(call, due)
            for index, due in enumerate(self._calls)
            if due["name"] == call["name"]
        }
        if not wrong:
            return ("odd", "not expected for this task", None) if self._known else ("", "", None)
        nearest = min(wrong, key=lambda index: (len(wrong[index]), index in self._made))
        step = self._calls[nearest].get("step")
        self._tried.add(nearest)
        if wrong[nearest]:
            return "bad", f"expected {', '.join(wrong[nearest])}", step
        if nearest in self._made:
            return "odd", "called again", step
        if call.get("ok", True):
            self._made.add(nearest)
        return "good", "as expected", step

    def unmet(self) -> Iterator[Event]:
        for index, call in enumerate(self._calls):
            if index not in self._tried:
                arguments = _lines(call.get("arguments") or {})
                yield Event("expected", call["name"], arguments, "", "bad", "never called", call.get("step"))


def _misplaced(call: Event, due: int) -> Event:
    if call.mark == "good":
        return replace(call, mark="odd", note=f"belongs to step {due}")
    return replace(call, note=f"{call.note}; belongs to step {due}")


def _wrong_arguments(call: Record, due: Record) -> list[str]:
    if not isinstance(given := call.get("arguments"), dict):
        return []
    return [
        f"{name} = {to_text(value)}"
        for name, value in (due.get("arguments") or {}).items()
        if name not in given or not same(given[name], value)
    ]


def _from_messages(
    conversations: Sequence[Sequence[Message]], calls: list[Event], record: Record
) -> Iterator[Event]:
    ran = calls[::-1]
    refusals = {why for step in record.get("steps") or [] for why in step.get("refusals") or []}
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
                yield Event("user", "User", text, step=step)
            elif role == "assistant":
                if thoughts := message.get("reasoning_content"):
                    yield Event("model", "Model's reasoning", to_text(thoughts))
                if text.strip():
                    yield Event("model", "Model", text)
                # Results are paired by position, as some models give every call the same id.
                results = takewhile(lambda later: later.get("role") == "tool", messages[index + 1 :])
                for call in message.get("tool_calls") or []:
                    yield from _call_events(call["function"], next(results, None), ran, refusals)


def _call_events(
    call: Record, reply: Message | None, ran: list[Event], refusals: set[str]
) -> Iterator[Event]:
    name, written = call["name"], to_text(call.get("arguments") or "")
    arguments = _object(written)
    body = written if arguments is None else _lines(arguments)
    text = to_text(reply.get("content") or "") if reply else ""
    fields = _object(text)
    result = text if fields is None else _lines(fields)
    error = to_text(fields["error"]) if fields and "error" in fields else ""
    if name == RUN_SOP:
        refused = any(why in error for why in refusals)
        yield from _reported(arguments or {}, body, fields or {}, result, refused)
    elif name == SUBMIT_ANSWER:
        yield Event("answer", name, body, error or result, "bad" if error else "", "refused" if error else "")
    elif ran and ran[-1].title == name and reply:
        yield replace(ran.pop(), body=body, result=result)
    elif reply:  # a mode's own tool
        yield Event("report", name, body, result)
    else:
        yield Event("call", name, body, "", "odd", "written, but not run")


def _reported(arguments: Record, body: str, reply: Record, result: str, refused: bool) -> Iterator[Event]:
    """A call to `run_sop` closes one step, and its reply opens the next."""
    if "error" in reply:
        yield Event(
            "report", RUN_SOP, body, to_text(reply["error"]), "bad", "refused" if refused else "failed"
        )
    elif isinstance(done := reply.get("current_step"), int) and "instruction" in reply:
        if done and "step_output" in arguments:
            yield Event("report", f"Report of step {done}", to_text(arguments["step_output"]), step=done)
        else:
            yield Event("report", RUN_SOP, body, step=done)
        opened = ENDING if done == reply.get("total_steps") else done + 1
        yield Event("instruction", "Instruction", to_text(reply["instruction"]), step=opened)
    else:
        yield Event("report", RUN_SOP, body, result)


def _from_record(record: Record, calls: list[Event]) -> Iterator[Event]:
    """With no transcript, the steps that were delivered and the calls that were made."""
    waiting = calls[::-1]
    for delivered in record.get("steps") or []:
        step = delivered["step"]
        while waiting and _step(waiting[-1]) < step:
            yield waiting.pop()
        yield Event("instruction", "Instruction", delivered["instruction"], step=step)
        while waiting and _step(waiting[-1]) == step:
            yield waiting.pop()
        for why in delivered.get("refusals") or []:
            yield Event("report", f"Report of step {step}", "", why, "bad", "refused", step)
        if delivered.get("step_output") is not None:
            yield Event("report", f"Report of step {step}", delivered["step_output"], step=step)
    yield from reversed(waiting)


def _in_steps(events: list[Event]) -> Iterator[Event]:
    """Give every event a step without changing their order. Words go with the action that follows them."""
    following: list[int | None] = []
    step: int | None = ENDING
    for event in reversed(events):
        if event.kind in ("call", "report") or event.step is not None:
            step = event.step
        following.append(step)
    reached = OPENING
    for event, step in zip(events, reversed(following), strict=True):
        if event.kind == "call" and event.step and event.step < reached:
            event = _misplaced(event, event.step)
        reached = max(reached, step or OPENING)
        yield replace(event, step=reached)


def _findings(record: Record) -> Iterator[Event]:
    for step in record.get("expected_steps") or []:
        if step["outputs"]:
            yield Event("expected", "Following the SOP gives", _lines(step["outputs"]), step=step["step"])


def _ending(record: Record) -> Iterator[Event]:
    answer, expected = _fields(record.get("answer")), _fields(record.get("expected"))
    for name in expected | answer:
        given = to_text(answer[name]) if name in answer else ""
        mark: Mark = ""
        note = ""
        if name in expected:
            # The record's score stands, since another harness may match answers in its own way.
            right = record.get("correct") is True or (name in answer and same(answer[name], expected[name]))
            mark = "good" if right else "bad"
            note = "correct" if right else f"expected {to_text(expected[name])}"
        yield Event("answer", name, given if name in answer else "(no answer)", "", mark, note, ENDING)
    if (status := record.get("status") or "ok") != "ok":
        yield Event("answer", "Ended", to_text(record.get("error") or ""), "", "bad", status, ENDING)


def _fields(answer: Json) -> Record:
    return answer if isinstance(answer, dict) else {} if answer in (None, "") else {"answer": answer}


def _object(text: str) -> Record | None:
    value = structure(text) if text.lstrip().startswith("{") else None
    return value if isinstance(value, dict) else None


def _lines(fields: Json) -> str:
    if not isinstance(fields, dict):
        return to_text(fields)
    return "\n".join(f"{name}: {to_text(value)}" for name, value in fields.items())
