"""What `reference` is in knowing against doing: it also says and plans by rule, from what it is shown."""

import json
from collections.abc import Iterator, Sequence

from sopeval.core.records import SUBMIT_ANSWER, Message
from sopeval.core.task_message import read_task
from sopeval.core.tools import ToolSpec
from sopeval.core.values import Json
from sopeval.domain.model import Domain
from sopeval.experiments.knowing.plan_calls import ORDER
from sopeval.experiments.knowing.state_answer import FACTS_HEADING, TOOLS_FIELD
from sopeval.runner.reference_agent import ReferenceModel
from sopeval.sop.engine import CannotFollow
from sopeval.sop.executor import Observation, Oracle, execute
from sopeval.sop.model import Step
from sopeval.sop.rules import Facts


class KnowingReference(ReferenceModel):
    def next_message(self, messages: Sequence[Message], tools: Sequence[ToolSpec]) -> Message:
        inputs, rest = read_task(messages[1]["content"])
        if not (domain := self.domain) or not rest.startswith((ORDER, FACTS_HEADING)):
            return super().next_message(messages, tools)
        if rest.startswith(ORDER):
            return {"role": "assistant", "content": json.dumps(list(_plan(domain, inputs)))}
        facts = [json.loads(line) for line in rest.partition("\n\n")[0].split("\n")[1:]]
        try:
            function = {"name": SUBMIT_ANSWER, "arguments": json.dumps(_statement(domain, inputs, facts))}
        except CannotFollow as problem:
            return {"role": "assistant", "content": f"I cannot follow the SOP: {problem}."}
        return {"role": "assistant", "tool_calls": [{"id": "call00001", "function": function}]}


def _plan(domain: Domain, inputs: dict[str, str]) -> Iterator[Json]:
    """Yield a call to each tool of the SOP. An argument that the inputs do not settle goes by its name."""
    for tool in (use.name for step in domain.sop.steps for use in step.tools if not use.optional):
        named = {name: f"${name}" for name in domain.tools[tool].spec.required}
        try:
            calls = domain.rules.tool_calls[tool](Facts(inputs))
        except KeyError:  # there is no rule, or it needs a result
            calls = [{}]
        yield from ({"tool": tool, "arguments": named | given} for given in calls)


class _GivenResults(Oracle):
    def __init__(self, domain: Domain, facts: list[Json]) -> None:
        super().__init__(domain.rules, {name: tool.spec for name, tool in domain.tools.items()})
        self._facts = facts

    def call(self, step: Step, tool: str, arguments: dict[str, Json]) -> Observation:
        for fact in self._facts:
            if (fact["tool"], fact["arguments"]) == (tool, arguments):
                is_error = isinstance(result := fact["result"], dict) and set(result) == {"error"}
                return Observation(error=str(result["error"])) if is_error else Observation(result)
        raise CannotFollow(f"I was not given the result of {tool}")


def _statement(domain: Domain, inputs: dict[str, str], facts: list[Json]) -> dict[str, Json]:
    (end,) = execute(domain.sop, inputs, _GivenResults(domain, facts))
    return {TOOLS_FIELD: [call.name for visit in end.path for call in visit.calls], **end.answer}
