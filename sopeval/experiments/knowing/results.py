"""The tool results that a model is shown when it states what an SOP requires.

They must give away neither the faithful executor's judgements nor its path. So every task of a domain lists
the same tools, and an argument is shown only where it tells one call to a tool from another.
"""

import json
from collections.abc import Sequence
from itertools import islice, product

from sopeval.core.records import ExpectedStep
from sopeval.core.tools import ToolResult, ToolSpec
from sopeval.core.values import Json, normalize_name, structure
from sopeval.runner.agent import Episode
from sopeval.sop.executor import typed
from sopeval.sop.model import Output, Sop
from sopeval.sop.rules import Facts

_NO_RESULT = {"error": "There is no result."}
_MOST_VARIANTS = 64
Arguments = dict[str, Json]


async def shown_results(episode: Episode, reference_path: Sequence[ExpectedStep]) -> list[dict[str, Json]]:
    """Return the result of each call on the reference path and off it, sorted by tool."""
    sop, calls = episode.domain.sop, _Calls(episode)
    for step in reference_path:
        for call in step.tool_calls:
            await calls.make(call.name, call.arguments)
        for name, value in step.outputs.items():
            if name not in sop.answer_fields:
                calls.known.add(name, value)
    specs = {spec.name: spec for spec in episode.tools.specs if not _echoes_judgement(sop, spec)}
    order = dict.fromkeys([*(tool for step in sop.steps for tool in step.named_tools), *specs])
    waiting = [specs[name] for name in order if name in specs]
    while ready := next((spec for spec in waiting if calls.arguments_for(spec)), None):
        waiting.remove(ready)
        for arguments in calls.arguments_for(ready):
            for variant in _variants(sop, ready):
                if not calls.was_made(ready.name, arguments | variant):
                    await calls.make(ready.name, arguments | variant)
    return [line for name in sorted(specs) for line in _lines(name, calls.made.get(name, []))]


class _Calls:
    """The calls made so far, and the facts that they gave."""

    def __init__(self, episode: Episode) -> None:
        self._episode = episode
        self.known = Facts(episode.inputs)
        self.made: dict[str, list[tuple[Arguments, Json]]] = {}

    async def make(self, tool: str, arguments: Arguments) -> None:
        if (own := self._episode.domain.tools.get(tool)) and own.may_touch_the_world:
            return  # only an agent may call it
        result = await self._episode.tools.call(tool, arguments)
        if result.ok:
            add_result(self.known, self._episode.domain.sop, tool, result)
        for name, value in self._episode.inputs.items():
            self.known.add(name, value)
        self.made.setdefault(tool, []).append((arguments, self._without_verdict(_decoded(result))))

    def _without_verdict(self, result: Json) -> Json:
        """Drop a field named like an answer that the domain's rules work out, as the model is to."""
        if not isinstance(result, dict):
            return result
        domain = self._episode.domain
        judged = {normalize_name(name) for name, field in domain.sop.answer_fields.items() if not field.tool}
        judged &= domain.rules.outputs.keys()
        return {name: value for name, value in result.items() if normalize_name(name) not in judged}

    def was_made(self, tool: str, arguments: Arguments) -> bool:
        return any(arguments == given for given, _ in self.made.get(tool, ()))

    def arguments_for(self, spec: ToolSpec) -> list[Arguments]:
        """Return the arguments of a tool's calls, or nothing while a required one is unknown."""
        if spec.name in self.made:
            return [arguments for arguments, _ in self.made[spec.name]]
        domain, known = self._episode.domain, self.known
        rule = domain.rules.tool_calls.get(spec.name)
        try:
            planned = rule(known) if rule else [{}]
        except Exception:  # off its branch, a user's rule can raise anything
            return []
        filled = {
            name: typed(known[name], spec.arguments.get(name, {})) for name in spec.required if name in known
        }
        calls = [filled | given | _variants(domain.sop, spec)[0] for given in planned]
        return [arguments for arguments in calls if arguments.keys() >= set(spec.required)]


def _judgements(sop: Sop, spec: ToolSpec) -> dict[str, Output]:
    """Return the tool's arguments that are outputs which the model works out."""
    outputs = {
        normalize_name(name): output for name, output in sop.answer_fields.items()
    } | sop.outputs_by_name
    named = {name: outputs.get(normalize_name(name)) for name in spec.arguments}
    return {name: output for name, output in named.items() if output and not output.tool}


def _variants(sop: Sop, spec: ToolSpec) -> list[Arguments]:
    """Return each way to fill a reading tool's judged arguments, or an empty one if they have no list."""
    judged = _judgements(sop, spec)
    choices: list[Sequence[Json]] = [
        (True, False) if o.kind == "yes/no" else o.labels for o in judged.values()
    ]
    ways = list(islice(product(*choices), _MOST_VARIANTS + 1))
    if spec.writes or not 0 < len(ways) <= _MOST_VARIANTS:
        return [{}]
    return [dict(zip(judged, way, strict=True)) for way in ways]


def _echoes_judgement(sop: Sop, spec: ToolSpec) -> bool:
    """True if a tool's result would show the faithful judgement that it is given, and so is withheld.

    One that is tried with every value shows none. One that gives an output is needed, and is withheld only
    if it takes the answer.
    """
    judged = _judgements(sop, spec).values()
    if not judged or _variants(sop, spec)[0]:
        return False
    gives_output = any(output.tool == spec.name for step in sop.steps for output in step.outputs)
    return not gives_output or any(output.is_answer for output in judged)


def _lines(tool: str, made: list[tuple[Arguments, Json]]) -> list[dict[str, Json]]:
    lines: list[dict[str, Json]] = []
    for arguments, result in made or [({}, _NO_RESULT)]:
        own = {name: value for name, value in arguments.items() if any(a.get(name) != value for a, _ in made)}
        lines.append({"tool": tool, **({"arguments": own} if own else {}), "result": result})
    return sorted(lines, key=lambda line: json.dumps(line.get("arguments"), sort_keys=True))


def _decoded(result: ToolResult) -> Json:
    value = structure(result.text)
    return result.text if value is None else value


def add_result(known: Facts, sop: Sop, tool: str, result: ToolResult) -> None:
    """Add a result to the facts under its tool's name, its fields' names and the SOP's names for it."""
    value = _decoded(result)
    if result.ok:
        known.add(tool, value)
        for name, item in value.items() if isinstance(value, dict) else ():
            known.add(name, item)
            known.add(f"{tool}.{name}", item)
    for output in (output for step in sop.steps for output in step.outputs if output.tool == tool):
        try:
            known.add(output.name, output.find_in(value) if result.ok else None)
        except KeyError:
            known.add(output.name, None)
