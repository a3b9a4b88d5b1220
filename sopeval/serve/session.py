"""One client's run of one SOP on a server: the run itself, its limits, and its record."""

import asyncio
import secrets
from collections.abc import Mapping
from time import monotonic

from sopeval.errors import UsageError
from sopeval.records import FORMAT, HARNESS_TOOLS, RUN_SOP, Status
from sopeval.serve.trail import Trail
from sopeval.steps.run import SopRun
from sopeval.steps.scoped import ScopedRun
from sopeval.steps.server import Followed
from sopeval.terminal import notice
from sopeval.tools.toolbox import ToolResult
from sopeval.values import Json, structure, to_text

RUN_ID = "run_id"
MOST_CALLS = 5_000
LARGEST_RUN = 8 * 1024 * 1024  # characters of arguments and results
# A record repeats all that went before. Past this many calls it is written less and less often, so that
# the trail grows only in step with the run.
_CALLS_RECORDED_AT_ONCE = 32


class Session:
    def __init__(self, run: SopRun, mode: str, inputs: Mapping[str, Json], trail: Trail) -> None:
        self.id = secrets.token_hex(10)
        self.run = run
        self.used_at = monotonic()
        self.turn = asyncio.Lock()
        """Calls take turns, so that none sees a step close under it."""
        self._mode = mode
        self._inputs = dict(inputs)
        self._trail = trail
        self._tool_calls: list[dict[str, Json]] = []
        self._calls = self._recorded = self._size = 0

    @property
    def status(self) -> Status | None:
        """None while the run is open."""
        run = self.run
        if run.answer is not None or (run.due is None and not run.sop.answer_fields):
            return "ok"
        return "no_answer" if run.failure else None

    async def call(self, name: str, arguments: Mapping[str, Json]) -> ToolResult:
        """Raises OSError if the audit trail cannot be written."""
        async with self.turn:
            result = await self._logged(name, arguments)
            run = self.run
            if isinstance(run, ScopedRun) and name not in HARNESS_TOOLS and result.ok and run.can_close:
                report = {"sop_name": run.sop.name, "current_step": run.due, "step_output": "{}"}
                result = Followed(result.text, then=(await self._logged(RUN_SOP, report, "server")).text)
            if self._calls >= MOST_CALLS or self._size > LARGEST_RUN:
                run.failure = run.failure or f"It passed {MOST_CALLS:,} calls or {LARGEST_RUN >> 20} MB."
            is_due = (
                self.status or self._calls <= _CALLS_RECORDED_AT_ONCE or self._calls > 1.25 * self._recorded
            )
            if is_due and self._calls > self._recorded and run.steps:  # a refused start is no run
                self.record()
            self.used_at = monotonic()
            return result

    def record(self, status: Status | None = None, error: str | None = None) -> None:
        run, self._recorded = self.run, self._calls
        self._trail.add_run(
            {
                "format": FORMAT,
                "model": "client",
                "domain": run.sop.name,
                "task_id": self.id,
                "mode": self._mode,
                "repeat": 0,
                "sop_version": run.sop.version,
                "status": self.status or status,
                "error": run.failure or error,
                "inputs": self._inputs,
                "answer": run.answer,
                "tool_calls": self._tool_calls,
                "steps": run.steps,
            }
        )

    async def _logged(self, name: str, arguments: Mapping[str, Json], by: str = "client") -> ToolResult:
        step, was_open = self.run.due or None, self.status is None
        try:
            result = await self.run.call(name, arguments)
        except UsageError as down:  # the tools cannot be reached; the details are for the operator
            notice(str(down))
            result = ToolResult.failure(f"{name} cannot be reached. Try again later.")
        if name == RUN_SOP and isinstance(reply := structure(result.text), dict) and result.ok:
            result = ToolResult(to_text(reply | {RUN_ID: self.id}))
        outcome = {"result": result.text} if result.ok else {"error": result.error}
        call = {"name": name, "arguments": dict(arguments), "ok": result.ok, "step": step} | outcome
        self._trail.add_call({RUN_ID: self.id, "sop_name": self.run.sop.name, "by": by} | call)
        if was_open:
            self._calls += 1
            self._size += len(to_text(call))
            if name not in HARNESS_TOOLS:
                self._tool_calls.append(call)
        return result
