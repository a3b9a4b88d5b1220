"""Many runs of many SOPs behind one set of tools. The protocol has no session id, so each run gets one."""

import asyncio
import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from time import monotonic

from pydantic_core import from_json

from sopeval.core.errors import BadCall, ToolError, UsageError, notice
from sopeval.core.records import RUN_SOP, SUBMIT_ANSWER
from sopeval.core.tools import ToolResult, ToolSpec
from sopeval.core.values import Json, normalize_name, number, structure
from sopeval.domain.tools.environment import Environment
from sopeval.runner.step_server.audit_log import Trail
from sopeval.runner.step_server.catalog import Served
from sopeval.runner.step_server.client_run import RUN_ID, ClientRun
from sopeval.runner.step_server.session import POLICIES, StepSession
from sopeval.runner.step_server.shared_limits import SharedLimits, TaskLimits
from sopeval.runner.step_server.specs import RUN_SOP_TOOL, submit_spec
from sopeval.sop.conditions import is_dressed_number
from sopeval.sop.engine import CannotFollow, plain_value_needed

MOST_RUNS = 1_000
LARGEST_CALL = 1024 * 1024
_OTHER_RUN_ID = "sop_run_id"  # for a tool that has a `run_id` of its own
_INPUTS = "inputs"
_SPARE_DEPTH = 8  # for the record around the arguments


class Service:
    """A Toolbox that hands each call to the run that it names."""

    def __init__(
        self, catalog: Mapping[str, Served], mode: str, trail: Trail, idle_s: float, *, one_client: bool
    ) -> None:
        """With `one_client`, as over stdio, a call that names no run goes to the latest."""
        self._catalog = catalog
        self._mode = mode
        self._trail = trail
        self._idle_s = idle_s
        self._one_client = one_client
        self._sessions: dict[str, ClientRun] = {}
        self._limits = SharedLimits(one_client=one_client)
        self._broken = False

    @cached_property
    def specs(self) -> list[ToolSpec]:
        entries = self._catalog.values()
        tools = [tool.spec for served in entries for tool in served.tools.values()]
        answers = [submit_spec(served.sop) for served in entries if served.sop.answer_fields]
        by_name: dict[str, list[ToolSpec]] = {}
        for spec in [*tools, *answers]:
            by_name.setdefault(spec.name, []).append(spec)
        return [self._run_sop_spec(), *(self._with_run_id(_merged(twins)) for twins in by_name.values())]

    async def call(self, name: str, arguments: Mapping[str, Json]) -> ToolResult:
        try:
            if self._broken:
                raise ToolError("The audit trail cannot be written, so this server takes no more calls.")
            refuse_unfit(arguments)
            self.expire()
            rest = dict(arguments)
            run_id = rest.pop(_OTHER_RUN_ID if name in self._own_run_id else RUN_ID, None)
            inputs = rest.pop(_INPUTS, None) if name == RUN_SOP else None
            if name == RUN_SOP and not run_id and number(rest.get("current_step") or 0) == 0:
                return await self._start(rest, inputs)
            # A client that cancels cannot undo what the tool did, so the call must still reach the trail.
            return await asyncio.shield(self._find(run_id).call(name, rest))
        except ToolError as error:
            return ToolResult.failure(error)
        except OSError as error:
            self._broken = True
            notice(f"Cannot write the audit trail in {self._trail.folder}: {error}. Mend that, and restart.")
            return ToolResult.failure("The call may have run, but the audit trail cannot be written.")

    def expire(self) -> None:
        cutoff = monotonic() - self._idle_s
        for session in [s for s in self._sessions.values() if s.used_at < cutoff and not s.turn.locked()]:
            del self._sessions[session.id]
            session.tools.close()
            if session.status is None:
                session.record("timeout", f"No call came for {self._idle_s:g} seconds.")

    def close(self) -> None:
        with suppress(OSError):  # every call is in the trail already
            self.expire()
            for session in self._sessions.values():
                if session.status is None:
                    session.record("no_answer", "The server stopped first.")

    async def _start(self, arguments: dict[str, Json], given: Json) -> ToolResult:
        name = arguments.get("sop_name")
        if not isinstance(name, str) or name not in self._catalog:
            raise BadCall(f"There is no SOP named {name!r}. Available: {', '.join(self._catalog)}.")
        inputs = structure(given) if isinstance(given, str) and given else given or {}
        if not isinstance(inputs, dict):
            raise BadCall(f"{_INPUTS} must be an object of the task's parameters, by name.")
        served = self._catalog[name]
        try:
            tools = served.tools_for(inputs)
        except UsageError as failure:  # of the domain's `setup`; the details are for the operator
            notice(str(failure))
            raise ToolError(f"The run could not be set up. Check its {_INPUTS}.") from None
        limits = self._limits.of_task(served, inputs)
        session = ClientRun(
            self._new_run(served, tools, inputs, limits), tools, self._mode, self._trail, limits
        )
        self._make_room()
        result = await session.call(RUN_SOP, arguments)
        if result.ok:
            self._sessions[session.id] = session
        return result

    def _new_run(
        self, served: Served, tools: Environment, inputs: dict[str, Json], limits: TaskLimits
    ) -> StepSession:
        sop, policy = served.sop, POLICIES[self._mode]
        try:
            run = StepSession(sop, tools, policy, inputs, served.id_name, served.plans, limits.tally_of)
        except CannotFollow as problem:
            raise BadCall(f"In this SOP, {problem}, and start again.") from None
        facts = run.monitor.progress.facts
        looped = [loop.source for loop in sop.loops]
        tested = [name for name in sop.tested_inputs if policy.verify or name in looped]
        if lacking := [name for name in tested if normalize_name(name) not in facts]:
            raise BadCall(f"This SOP branches on {', '.join(lacking)}. Start again, with that in {_INPUTS}.")
        for name in tested:
            if normalize_name(name) in sop.ordered_names and is_dressed_number(
                value := facts[normalize_name(name)]
            ):
                raise BadCall(f"This SOP {plain_value_needed(sop, name, value)}, and start again.")
        return run

    def _make_room(self) -> None:
        """Drop a finished run if the server is full. It was kept only to answer a repeated call."""
        if len(self._sessions) >= MOST_RUNS:
            over = next((session for session in self._sessions.values() if session.status), None)
            if over is None:
                raise ToolError(f"This server has {MOST_RUNS:,} runs open, its limit. Try again later.")
            del self._sessions[over.id]

    def _find(self, run_id: Json) -> ClientRun:
        if not run_id:
            if self._one_client and self._sessions:
                return next(reversed(self._sessions.values()))
            raise BadCall(f"Start with {RUN_SOP} and current_step 0, then pass its {RUN_ID} in every call.")
        if not isinstance(run_id, str) or run_id not in self._sessions:
            raise BadCall(
                f"No run has that {RUN_ID}. A run ends after {self._idle_s:g} idle seconds. "
                f"To start anew, call {RUN_SOP} with current_step 0 and no {RUN_ID}."
            )
        return self._sessions[run_id]

    @cached_property
    def _own_run_id(self) -> set[str]:
        tools = (tool.spec for served in self._catalog.values() for tool in served.tools.values())
        answers = any(RUN_ID in served.sop.answer_fields for served in self._catalog.values())
        return {spec.name for spec in tools if RUN_ID in spec.arguments} | (
            {SUBMIT_ANSWER} if answers else set()
        )

    def _with_run_id(self, spec: ToolSpec) -> ToolSpec:
        name = _OTHER_RUN_ID if spec.name in self._own_run_id else RUN_ID
        added = {name: {"type": "string", "description": f"The {RUN_ID} that {RUN_SOP} returned."}}
        return _changed(
            spec, _properties(spec) | added, [*spec.required, *([] if self._one_client else [name])]
        )

    def _run_sop_spec(self) -> ToolSpec:
        spec = RUN_SOP_TOOL.spec
        added = {
            "sop_name": {"type": "string", "enum": list(self._catalog)},
            RUN_ID: {
                "type": "string",
                "description": "Leave it out to start. Then pass the one that you got.",
            },
            _INPUTS: {"type": "object", "description": "When starting: the task's parameters, by name."},
        }
        return _changed(spec, _properties(spec) | added, spec.required)


def refuse_unfit(arguments: Mapping[str, Json]) -> None:
    """Refuse arguments that the audit trail could not hold."""
    try:
        written = json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode()
        if len(written) > LARGEST_CALL:
            raise BadCall(f"The arguments are over {LARGEST_CALL:,} bytes. Shorten them.")
        from_json(b"[" * _SPARE_DEPTH + written + b"]" * _SPARE_DEPTH)
    except (ValueError, RecursionError):
        raise BadCall("The arguments hold NaN or broken Unicode, or are nested too deeply.") from None


def _merged(twins: list[ToolSpec]) -> ToolSpec:
    """Return one spec for a name that SOPs share: what they agree on. Each run's tool checks the rest."""
    properties: dict[str, dict[str, Json]] = {}
    for spec in twins:
        for name, schema in _properties(spec).items():
            so_far = properties.setdefault(name, schema)
            if so_far != schema:
                parts = so_far.items() if isinstance(so_far, dict) and isinstance(schema, dict) else ()
                properties[name] = {part: value for part, value in parts if schema.get(part) == value}
    required = (name for name in twins[0].required if all(name in spec.required for spec in twins))
    definitions = {name: one for spec in twins for name, one in spec.parameters.get("$defs", {}).items()}
    first = twins[0].model_copy(update={"parameters": twins[0].parameters | {"$defs": definitions}})
    return _changed(first if definitions else twins[0], properties, required)


def _properties(spec: ToolSpec) -> dict[str, Json]:
    return dict(spec.parameters.get("properties", {}))


def _changed(spec: ToolSpec, properties: dict[str, Json], required: Iterable[str]) -> ToolSpec:
    parameters = spec.parameters | {"properties": properties, "required": list(required)}
    return ToolSpec(
        name=spec.name,
        description=spec.description,
        parameters=parameters,
        writes=spec.writes,
        annotations=spec.annotations,
    )
