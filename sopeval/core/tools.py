"""What a model is told of a tool, and what a call gives back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

from pydantic import BaseModel, Field
from pydantic_core import from_json, to_json

from sopeval.core.errors import BadCall
from sopeval.core.records import ToolCall, result_hash
from sopeval.core.values import Json, structure, to_text


class ToolSpec(BaseModel, frozen=True):
    """What a model is told about a tool."""

    name: str
    description: str
    parameters: dict[str, Json]
    writes: bool = Field(default=False, exclude=True)
    """Whether a call changes things. A model is not told."""

    @property
    def arguments(self) -> dict[str, Json]:
        """The schema of each argument, by name."""
        return dict(self.parameters.get("properties", {}))

    @property
    def required(self) -> list[str]:
        return list(self.parameters.get("required", []))

    @property
    def summary(self) -> str:
        """A bullet for a prompt."""
        return f"- {self.name}({', '.join(self.arguments)}): {self.description}"

    @cached_property
    def wire(self) -> dict[str, Json]:
        """The spec as a chat-completions request carries it."""
        return {"type": "function", "function": self.model_dump()}


def as_json(result: object) -> Json:
    """Return a tool's result as plain JSON values. NaN becomes null."""
    return from_json(to_json(result, inf_nan_mode="null", fallback=_plain))


def _plain(value: Any) -> Json:
    return value.tolist() if hasattr(value, "tolist") else str(value)  # NumPy's numbers and arrays


@dataclass(frozen=True)
class ToolResult:
    """What goes back to the model."""

    text: str
    ok: bool = True
    bad_call: bool = False
    """Whether the caller could mend the failure."""
    fault: str | None = None
    """The kind of fault that was injected into the call, if any."""
    refused: bool = False
    """Whether a verifying server kept the call from running, as a breach of the SOP."""

    @classmethod
    def failure(cls, problem: object) -> "ToolResult":
        return cls(to_text({"error": str(problem)}), ok=False, bad_call=isinstance(problem, BadCall))

    @property
    def error(self) -> str | None:
        if self.ok:
            return None
        body = structure(self.text)
        return str(body.get("error", self.text)) if isinstance(body, dict) else self.text

    def of_call(
        self, name: str, arguments: Mapping[str, Json], turn: int | None = None, step: int | None = None
    ) -> ToolCall:
        """Return the record of the call that gave this result."""
        return ToolCall(
            name=name,
            arguments=dict(arguments),
            ok=self.ok,
            error=self.error,
            turn=turn,
            step=step,
            fault=self.fault,
            result_hash=result_hash(self.text) if self.ok else None,
            result=self.text if self.ok else None,
            bad_call=self.bad_call,
            refused=self.refused,
        )


def result_value(text: str) -> Json:
    """Return the result that a tool message spells. Only a list, an object or null is more than text."""
    nested = structure(text) if text[:1] in ("{", "[") else None
    return {'""': "", "null": None}.get(text, text) if nested is None else nested


def result_text(result: Json) -> str:
    return to_text(result) or '""'  # some providers refuse an empty tool message


class Toolbox(Protocol):
    @property
    def specs(self) -> Sequence[ToolSpec]: ...

    async def call(self, name: str, arguments: Mapping[str, Json]) -> ToolResult:
        """Run a call. What the model should hear of is a failed result; an exception is our fault."""
