"""Ask what the SOP requires for a task, with every fact handed over and no tool to call."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from sopeval.core.records import SUBMIT_ANSWER, ExpectedStep
from sopeval.core.tools import ToolResult, ToolSpec
from sopeval.core.values import Json, structure
from sopeval.experiments.measures import Statement
from sopeval.runner.agent import Episode, Outcome, converse
from sopeval.runner.step_server.specs import submit_spec
from sopeval.sop.rules import Facts

TOOLS_FIELD = "tools_that_the_sop_requires"
FACTS_HEADING = "What the tools return for this task. The SOP may not need all of them:"
_MOST_TURNS = 3


@dataclass
class StateAnswerProbe:
    """A mode that asks for the required tools and the answer, given every tool's result.

    It is also its trial's toolbox, which holds only `submit_answer`.
    """

    sop_text: str
    reference_path: Sequence[ExpectedStep]
    specs: list[ToolSpec] = field(default_factory=list)
    _named: list[str] = field(default_factory=list)

    @property
    def measures(self) -> Statement:
        return Statement(tools=self._named)

    async def __call__(self, episode: Episode) -> Outcome:
        sop = episode.domain.sop
        self.specs = [_with_tools_field(submit_spec(sop), [spec.name for spec in episode.tools.specs])]
        role = (
            f'You say what the SOP named "{sop.name}" (a standard operating procedure) requires for a task. '
            "You do not carry it out: the result of each tool is given to you."
        )
        facts = "\n".join([FACTS_HEADING, *await _facts(episode, self.reference_path)])
        order = f"Call {SUBMIT_ANSWER} with the tools that the SOP requires for this task, and the answer."
        episode.max_turns = _MOST_TURNS
        outcome = await converse(
            episode, episode.open(f"{role}\n\n{self.sop_text}", f"{facts}\n\n{order}"), self
        )
        episode.tool_calls.clear()  # none of them ran
        return outcome

    async def call(self, name: str, arguments: Mapping[str, Json]) -> ToolResult:
        if name != SUBMIT_ANSWER:
            return ToolResult.failure(f"The results are given above. Call {SUBMIT_ANSWER}.")
        named = arguments.get(TOOLS_FIELD)
        if isinstance(named, str):
            named = structure(named) or named.split(",")
        if not isinstance(named, list):
            return ToolResult.failure(f"Call {SUBMIT_ANSWER} with the answer and the list {TOOLS_FIELD}.")
        self._named = [str(tool).strip(" `") for tool in named]
        return ToolResult("Accepted.")


def _with_tools_field(submit: ToolSpec, tools: list[str]) -> ToolSpec:
    properties = {TOOLS_FIELD: {"type": "array", "items": {"type": "string", "enum": tools}}}
    properties |= submit.arguments
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return ToolSpec(name=submit.name, description=submit.description, parameters=parameters)


async def _facts(episode: Episode, reference_path: Sequence[ExpectedStep]) -> list[str]:
    """Return a JSON line for each call of the reference path, and each other call with known arguments.

    They are sorted by tool, so that neither their presence nor their order gives the branch away.
    """
    known, lines = Facts(episode.inputs), []

    async def fetch(name: str, arguments: dict[str, Json], even_if_failed: bool) -> None:
        result = await episode.tools.call(name, arguments)
        value = structure(result.text)
        if result.ok and isinstance(value, dict):
            for found, item in value.items():
                if found not in known:
                    known.add(found, item)
        if result.ok or even_if_failed:
            fact = {"tool": name, "arguments": arguments, "result": result.text if value is None else value}
            lines.append(json.dumps(fact, ensure_ascii=False))

    for step in reference_path:
        for call in step.tool_calls:
            await fetch(call.name, call.arguments, True)
        for name, value in step.outputs.items():
            known.add(name, value)
    called = {call.name for step in reference_path for call in step.tool_calls}
    rest = {s.name: s.required for s in episode.tools.specs if s.name not in called}
    while ready := [name for name, needs in rest.items() if all(need in known for need in needs)]:
        for name in ready:
            await fetch(name, {need: known[need] for need in rest.pop(name)}, False)
    return sorted(set(lines))
