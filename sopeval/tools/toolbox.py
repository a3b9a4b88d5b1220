"""The tools on offer in one trial."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from sopeval.errors import BadCall, ToolError
from sopeval.tools.dataset import Dataset
from sopeval.tools.isolation import await_isolated, run_isolated
from sopeval.tools.tool import Tool, ToolSpec
from sopeval.values import Json, structure, to_text


@dataclass(frozen=True)
class ToolResult:
    """What goes back to the model."""

    text: str
    ok: bool = True
    bad_call: bool = False
    """Whether the caller could mend the failure."""
    fault: str | None = None
    """The kind of fault that was injected into the call, if any."""

    @classmethod
    def failure(cls, problem: object) -> "ToolResult":
        return cls(to_text({"error": str(problem)}), ok=False, bad_call=isinstance(problem, BadCall))

    @property
    def error(self) -> str | None:
        if self.ok:
            return None
        body = structure(self.text)
        return str(body.get("error", self.text)) if isinstance(body, dict) else self.text


def result_text(result: Json) -> str:
    return to_text(result) or '""'  # some providers refuse an empty tool message


class Toolbox(Protocol):
    @property
    def specs(self) -> Sequence[ToolSpec]: ...

    async def call(self, name: str, arguments: Mapping[str, Json]) -> ToolResult:
        """Run a call. What the model should hear of is a failed result; an exception is our fault."""


@dataclass(frozen=True)
class DomainTools:
    """A domain's tools, bound to one task's data."""

    tools: Mapping[str, Tool]
    data: Dataset

    @property
    def specs(self) -> list[ToolSpec]:
        return [tool.spec for tool in self.tools.values()]

    def run(self, name: str, arguments: Mapping[str, Json]) -> Json:
        """Run a call and wait for it. On an event loop, use `call`."""
        tool = self._find(name)
        work = partial(tool.run, self.data, arguments)
        return work() if tool.timeout is None else run_isolated(name, work, tool.timeout)

    async def call(self, name: str, arguments: Mapping[str, Json]) -> ToolResult:
        try:
            tool = self._find(name)
            work = partial(tool.run, self.data, arguments)
            result = work() if tool.timeout is None else await await_isolated(name, work, tool.timeout)
        except ToolError as error:
            return ToolResult.failure(error)
        return ToolResult(result_text(result))

    def _find(self, name: str) -> Tool:
        if name not in self.tools:
            raise BadCall(
                f"There is no tool named {name!r}. The domain's tools are: {', '.join(self.tools)}."
            )
        return self.tools[name]
