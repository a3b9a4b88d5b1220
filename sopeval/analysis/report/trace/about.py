"""What is known of a trial besides its steps."""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path

from sopeval.analysis.report.cells import show
from sopeval.analysis.tables.base import Unit
from sopeval.analysis.trials import Record
from sopeval.core.errors import UsageError
from sopeval.core.records import Message
from sopeval.core.store.reader import read_transcript
from sopeval.core.values import Json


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


def calls_and_results(messages: Sequence[Message], index: int) -> Iterator[tuple[Record, Message | None]]:
    """The calls of one message. Results are paired by position, as some models give every call one id."""
    results = takewhile(lambda later: later.get("role") == "tool", messages[index + 1 :])
    return ((call["function"], next(results, None)) for call in messages[index].get("tool_calls") or [])


def answer_fields(answer: Json) -> Record:
    """Another harness may record an answer as a bare value."""
    return answer if isinstance(answer, dict) else {} if answer in (None, "") else {"answer": answer}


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
            words.format(show(round(value) if unit == "count" else value, unit))
            for value, unit, words in figures
            if isinstance(value, int | float)
        ),
        *(f"{name.replace('_', ' ')}: {count}" for name, count in (record.get("oddities") or {}).items()),
        *(words for words, applies in remarks.items() if applies),
    ]
