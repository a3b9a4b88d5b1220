"""A generated SOP of any length, in which each step's result is the next step's argument.

A step asks for no judgement, only for the right tool with the latest code. The tools scramble the code,
so the final receipt cannot be guessed, and one wrong, missed or extra step spoils it. Their number does
not grow with the SOP, so only the SOP's own length is varied.
"""

import hashlib
import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

from sopeval.authoring import serials
from sopeval.core.errors import UsageError
from sopeval.core.records import Transcript, Trial, TrialKey
from sopeval.core.store.manifest import Manifest
from sopeval.core.values import Json
from sopeval.domain.model import Domain, DomainConfig
from sopeval.domain.tasks import load_tasks
from sopeval.domain.tools.tool import Tool, make_tool
from sopeval.experiments.horizon.plan import HorizonSettings
from sopeval.models.base import Model
from sopeval.runner.modes.registry import INFORMAL, find_modes
from sopeval.runner.plan import SopPlan
from sopeval.runner.settings import BatchOptions, RunSettings
from sopeval.sop.parser import parse_sop
from sopeval.sop.rules import Rules

_DESKS = ("audit", "billing", "customs", "legal", "safety", "storage")
_COLOURS = ("red", "blue")
_PREAMBLE = """\
# Case routing

## Overview
Take one case from desk to desk. Each desk takes the case's latest code and returns a new one.

## Parameters
- **case_id** (required): The case.

## Steps
"""


@dataclass(frozen=True)
class _Stop:
    """One step of the chain: a call to a desk."""

    step: int
    desk: str
    skip_on: str | None
    """The colour that skips the next step."""


def chain_domain(steps: int, branching: float, seed: int) -> Domain:
    """Return a domain whose SOP has `steps` steps.

    `branching` is the share of the steps that fork, among those with a later desk to skip.
    """
    name = f"chain_{steps}" + (f"_b{100 * branching:g}".replace(".", "_") if branching else "")
    route = _route(steps, branching, Random(f"chain/{steps}/{seed}"))
    return Domain(
        name=name,
        folder=Path(name),
        config=DomainConfig(id_column="case_id", inputs=["case_id"]),
        sop=parse_sop(_sop_text(route), Path(f"{name}.sop.md")),
        tools=_tools(),
        tools_source=inspect.getsource(_stamp),
        rules=Rules(),
        generator=partial(_cases, route),
    )


def _route(steps: int, branching: float, rng: Random) -> list[_Stop]:
    desks = [rng.choice(_DESKS)]
    while len(desks) < steps - 2:  # one desk twice running would look like a repeated call
        desks.append(rng.choice([desk for desk in _DESKS if desk != desks[-1]]))
    may_fork = range(2, steps - 1)
    forks = set(rng.sample(may_fork, round(branching * len(may_fork))))
    return [_Stop(n, desk, rng.choice(_COLOURS) if n in forks else None) for n, desk in enumerate(desks, 2)]


def _sop_text(route: list[_Stop]) -> str:
    parts = [_step(1, "Open the case", "open_case", "case_id", ["`code` (text; from `open_case`)"])]
    for stop in route:
        tool = f"{stop.desk}_desk"
        outputs, branch = [f"`code` (text; from `{tool}`)"], ""
        if stop.skip_on:
            outputs.append(f"`colour` (one of: {', '.join(_COLOURS)}; from `{tool}`)")
            branch = f"\n**Next:**\n- If `colour` is `{stop.skip_on}`, go to step {stop.step + 2}.\n"
        parts.append(
            _step(stop.step, f"Visit the {stop.desk} desk", tool, "the latest code", outputs) + branch
        )
    receipt = "`receipt` (text; from `close_case`; answer)"
    parts.append(_step(len(route) + 2, "Close the case", "close_case", "the latest code", [receipt]))
    return "\n".join([_PREAMBLE, *parts])


def _step(number: int, title: str, tool: str, argument: str, outputs: list[str]) -> str:
    return (
        f"### {number}. {title}\n**Constraints:**\n- You MUST call `{tool}` with {argument}.\n\n"
        f"**Tools:** `{tool}`\n\n**Expected Output:**\n" + "".join(f"- {output}\n" for output in outputs)
    )


def _stamp(tool: str, given: str) -> dict[str, str]:
    digest = hashlib.sha256(f"{tool}/{given.strip().upper()}".encode()).digest()
    code = f"{'ABCDEFGHJKLMNPQR'[digest[0] % 16]}{int.from_bytes(digest[1:5]) % 100_000:05d}"
    if tool == "close_case":
        return {"receipt": code}
    return {"code": code} if tool == "open_case" else {"code": code, "colour": _COLOURS[digest[5] % 2]}


def _tools() -> dict[str, Tool]:
    def stamping(name: str, description: str, argument: str) -> Tool:
        return make_tool(name, description, {argument: str}, lambda _, given: _stamp(name, given[argument]))

    tools = [
        stamping("open_case", "Open a case and get its first code.", "case_id"),
        *(stamping(f"{desk}_desk", f"Get a new code from the {desk} desk.", "code") for desk in _DESKS),
        stamping("close_case", "Close a case and get its receipt.", "code"),
    ]
    return {tool.spec.name: tool for tool in tools}


def _cases(route: list[_Stop], rng: Random) -> Iterator[dict[str, object]]:
    """Yield task rows. A receipt comes from the route, not the SOP's text, so each checks the other."""
    for serial in serials(rng, 6):
        case = f"CASE{serial}"
        result, stops = _stamp("open_case", case), iter(route)
        for stop in stops:
            result = _stamp(f"{stop.desk}_desk", result["code"])
            if result["colour"] == stop.skip_on:
                next(stops)
        yield {"case_id": case, **_stamp("close_case", result["code"])}


@dataclass(frozen=True)
class ChainPlan(SopPlan):
    """A run of generated SOPs that records each SOP's length and branching in `measures`."""

    horizon: HorizonSettings
    shapes: dict[str, dict[str, Json]]

    def __reduce__(self) -> tuple[Any, ...]:
        return plan_chains, (self.horizon,)

    async def run(self, key: TrialKey, models: Mapping[str, Model]) -> tuple[Trial, Transcript]:
        trial, transcript = await super().run(key, models)
        trial.measures = self.shapes[key.domain]
        return trial, transcript

    def manifest(self) -> Manifest:
        return super().manifest().model_copy(update={"settings": self.horizon.model_dump(mode="json")})


def plan_chains(horizon: HorizonSettings) -> ChainPlan:
    """Return the plan of the `sop` experiment, with a domain for each length and branching."""
    if informal := [mode for mode in horizon.mode if mode in INFORMAL]:
        raise UsageError(f"A generated SOP has no informal text. Leave out --mode {informal[0]}.")
    settings = RunSettings(
        **horizon.model_dump(include=set(BatchOptions.model_fields)),
        models=horizon.models,
        modes=list(horizon.mode),
        tasks="generated",
        limit=horizon.samples,
        seed=horizon.seed,
    )
    task_sets, shapes = [], {}
    for steps in sorted(set(horizon.steps)):
        for branching in sorted(set(horizon.branching)):
            domain = chain_domain(steps, branching, horizon.seed)
            task_sets.append(load_tasks(domain, settings.selection))
            shapes[domain.name] = {"sop_steps": steps, "branching": branching}
    return ChainPlan(settings, find_modes(settings.modes, task_sets), task_sets, horizon, shapes)
