"""What a trace is made of."""

from dataclasses import dataclass
from typing import Literal

from sopeval.core.values import Json, to_text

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


def as_lines(fields: Json) -> str:
    """An object as a line for each field."""
    if not isinstance(fields, dict):
        return to_text(fields)
    return "\n".join(f"{name}: {to_text(value)}" for name, value in fields.items())
