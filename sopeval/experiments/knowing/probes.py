"""The two probes of what a model knows: it states what the SOP requires, and it plans the calls."""

import json
import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from sopeval.core.answers import without_thinking
from sopeval.core.errors import BadCall
from sopeval.core.records import HARNESS_TOOLS, SUBMIT_ANSWER, ExpectedStep
from sopeval.core.tools import ToolResult, ToolSpec
from sopeval.core.values import Json, structure
from sopeval.experiments.measures import PlanRun, Statement
from sopeval.models.base import Reply
from sopeval.runner.agent import Episode, Outcome, converse, take_turn, tell
from sopeval.runner.step_server.specs import submit_spec
from sopeval.sop.model import Sop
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


ORDER = (
    'Reply with the plan alone, as a JSON list: [{"tool": "<name>", "arguments": {"<argument>": <value>}}]. '
    'Where an argument is the result of an earlier call, write "$" and that result\'s name, as in "$status". '
    "The outputs of earlier steps can be named in the same way. Include the calls of every branch: those "
    "that this task turns out not to take are skipped."
)
_MOST_CALLS = 2000
_REFERENCE = re.compile(r"\$\{?([^\W\d][\w.-]*)\}?")
_OBJECT = re.compile(r'\{\s*"(?:tool|name|arguments)"')

PlannedCall = tuple[str, Json]


@dataclass
class PlanCallsProbe:
    """A mode that asks for a plan and executes it. The plan's calls become the trial's.

    The model sees no result, so the reference path takes the branches for it. A step's outputs can be named
    once the plan has made the calls up to that step.
    """

    sop_text: str
    reference_path: Sequence[ExpectedStep]
    _first_failure: int | None = None

    @property
    def measures(self) -> PlanRun:
        return PlanRun(first_failure=self._first_failure)

    async def __call__(self, episode: Episode) -> Outcome:
        sop = episode.domain.sop
        role = (
            f'You plan the tool calls that the SOP named "{sop.name}" (a standard operating procedure) '
            "requires for a task. The plan will be run in order without you, so you will see no result."
        )
        tools = "\n".join(["The tools:", *(spec.model_dump_json() for spec in episode.tools.specs)])
        messages = episode.open("\n\n".join([role, self.sop_text, tools]), ORDER)
        while True:
            reply = await take_turn(episode, messages, [])
            if isinstance(reply, Outcome):
                return reply
            if plan := read_plan(reply):
                await self._run(episode, plan[:_MOST_CALLS])
                return Outcome("ok")
            if episode.reminded:
                return Outcome("no_answer")
            episode.reminded = True
            tell(messages, f"That reply held no plan. {ORDER}")

    async def _run(self, episode: Episode, plan: Sequence[PlannedCall]) -> None:
        known = Facts(episode.inputs)
        judged = {each.name for step in episode.domain.sop.steps for each in step.outputs if not each.tool}
        excused = {
            (call.name, call.error) for step in self.reference_path for call in step.tool_calls if not call.ok
        }
        off_path = _off_path_tools(episode.domain.sop, self.reference_path)
        steps_ahead = deque(self.reference_path)
        for position, (name, written) in enumerate(plan, 1):
            if name in off_path:
                continue
            made = {call.name for call in episode.tool_calls}
            while steps_ahead and made.issuperset(call.name for call in steps_ahead[0].tool_calls):
                for output, value in steps_ahead.popleft().outputs.items():
                    if output in judged:
                        known.add(output, value)
            arguments = written if isinstance(written, dict) else {}
            try:
                if not isinstance(written, dict):
                    raise BadCall("The arguments are not a JSON object.")
                arguments = _resolve_references(written, known)
                result = await episode.tools.call(name, arguments)
                _add_result(known, episode.domain.sop, name, result)
            except BadCall as problem:
                result = ToolResult.failure(problem)
            if not result.ok and (name, result.error) not in excused:
                self._first_failure = self._first_failure or position
            episode.tool_calls.append(result.of_call(name, arguments))


def _off_path_tools(sop: Sop, reference_path: Sequence[ExpectedStep]) -> set[str]:
    """Return the SOP's tools that this task's reference path does not call, if it is known."""
    named = {use.name for step in sop.steps for use in step.tools} if reference_path else set()
    return named - {call.name for step in reference_path for call in step.tool_calls}


def read_plan(reply: Reply) -> list[PlannedCall]:
    """Return the calls in a reply, in order, whatever prose, fence or list surrounds them."""
    calls = [(call.name, call.arguments) for call in reply.calls] or _calls_in(without_thinking(reply.text))
    return [(name, arguments) for name, arguments in calls if name not in HARNESS_TOOLS]


def _calls_in(text: str) -> Iterator[PlannedCall]:
    position = 0
    while found := _OBJECT.search(text, position):
        try:
            value, position = json.JSONDecoder(parse_constant=str).raw_decode(text, found.start())
        except (ValueError, RecursionError):
            position = found.end()
            continue
        if isinstance(name := value.get("tool", value.get("name")), str):
            arguments = value.get("arguments") or {}
            yield name, structure(arguments) if isinstance(arguments, str) else arguments


def _resolve_references(value: Json, known: Facts) -> Json:
    """Return `value` with each "$name" replaced by that fact. Raise BadCall if unknown."""
    if isinstance(value, dict):
        return {name: _resolve_references(item, known) for name, item in value.items()}
    if isinstance(value, list):
        return [_resolve_references(item, known) for item in value]
    if not (isinstance(value, str) and (reference := _REFERENCE.fullmatch(value))):
        return value
    for name in (reference[1], reference[1].rpartition(".")[2]):
        if name in known:
            return known[name]
    raise BadCall(f"No input or earlier result is named {reference[1]}.")


def _add_result(known: Facts, sop: Sop, tool: str, result: ToolResult) -> None:
    """Add a result to the facts under its tool's name, its fields' names and the SOP's names for it."""
    decoded = structure(result.text)
    value = result.text if decoded is None else decoded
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
