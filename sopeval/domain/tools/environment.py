"""One trial's world: its tools, a private copy of their data, and any faults injected into them."""

import hashlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from sopeval.core.errors import BadCall, ToolError
from sopeval.core.records import FAULT_KINDS, FaultKind
from sopeval.core.tools import Toolbox, ToolResult, ToolSpec, as_json, result_text
from sopeval.core.values import Json, structure, to_text
from sopeval.domain.tools.isolation import await_isolated, run_isolated
from sopeval.domain.tools.tool import Dataset, Row, State, Tool


class _PrivateRows(Sequence[Row]):
    """A domain's rows, each copied when it is first read, so that a trial pays only for those it uses."""

    def __init__(self, shared: Dataset) -> None:
        self.shared = shared
        self._copies: dict[int, Row] = {}

    def own(self, row: Row) -> Row:
        original = self.shared.current if row == self.shared.current else row
        return self._copies.setdefault(id(original), dict(row))

    def __len__(self) -> int:
        return len(self.shared.rows)

    def __getitem__(self, index: Any) -> Any:
        found = self.shared.rows[index]
        return list(map(self.own, found)) if isinstance(found, list | tuple) else self.own(found)


@dataclass(frozen=True)
class _PrivateDataset(Dataset):
    rows: _PrivateRows

    def find(self, column: str, value: str) -> Row | None:
        if self.current is not None and self.current.get(column) == value:
            return self.current
        row = self.rows.shared.find(column, value)
        return None if row is None else self.rows.own(row)


class TaskRow(dict[str, str]):
    """What a domain's `setup` is given: the cells of a task that tools may read, by column."""


Setup = Callable[[TaskRow], Json]


class Environment:
    """A domain's tools with one task's data and state. What a tool changes stays in this one environment."""

    def __init__(self, tools: Mapping[str, Tool], data: Dataset, setup: Setup | None = None) -> None:
        rows, state = _PrivateRows(data), State(setup(TaskRow(data.current or {})) if setup else {})
        self.tools = tools
        self.data: Dataset = _PrivateDataset(
            rows, data.upstream, data.current and rows.own(data.current), state=state
        )

    def snapshot(self) -> dict[str, Json] | None:
        """Return a copy of the state, or None if no tool keeps one."""
        return as_json(self.data.state) if any(tool.has_state for tool in self.tools.values()) else None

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


ERRORS = {
    "timeout": "The call timed out. Try again.",
    "rate_limit": "Too many requests (429). Try again.",
}


class FaultyTools:
    """Injects seeded faults. A task's nth call to a tool meets the same one in every mode and model."""

    def __init__(self, tools: Toolbox, rates: Mapping[str, float], seed: str) -> None:
        self._tools = tools
        self._rates = rates
        self._seed = seed
        self._names = {spec.name for spec in tools.specs}
        self._made: Counter[str] = Counter()

    @property
    def specs(self) -> Sequence[ToolSpec]:
        return self._tools.specs

    async def call(self, name: str, arguments: Mapping[str, Json]) -> ToolResult:
        kind = self._draw(name) if name in self._names else None
        if kind in ERRORS:
            self._made[name] += 1
            return replace(ToolResult.failure(ERRORS[kind]), fault=kind)
        result = await self._tools.call(name, arguments)
        self._made[name] += not result.bad_call  # a slip of the model's does not use up a fault
        if kind is None or not result.ok:
            return result
        value = structure(result.text)
        spoiled: Json = _renamed(value) if kind == "renamed" else [] if isinstance(value, list) else {}
        return result if spoiled == value else replace(result, text=to_text(spoiled), fault=kind)

    def _draw(self, name: str) -> FaultKind | None:
        digest = hashlib.sha256(f"{self._seed}/{name}/{self._made[name]}".encode()).digest()
        point = int.from_bytes(digest[:6]) / 2**48
        for kind in FAULT_KINDS:
            if (point := point - self._rates.get(kind, 0)) < 0:
                return kind
        return None


def _renamed(value: Json) -> Json:
    if isinstance(value, dict):
        return {f"{name}_v2": _renamed(item) for name, item in value.items()}
    return [_renamed(item) for item in value] if isinstance(value, list) else value
