"""What `reference` is in knowing against doing: it also says and plans by rule, from what it is shown."""

import json
from collections.abc import Iterator, Sequence

from sopeval.domain.model import Domain
from sopeval.domain.rules import Facts
from sopeval.domain.walk import CannotFollow, Executor
from sopeval.errors import ToolError
from sopeval.horizon.planning import ORDER
from sopeval.horizon.saying import FACTS_HEADING, TOOLS_FIELD
from sopeval.models.reference import ReferenceModel
from sopeval.records import SUBMIT_ANSWER, Message
from sopeval.task_message import read_task
from sopeval.tools.tool import ToolSpec
from sopeval.values import Json


class Knower(ReferenceModel):
    def __init__(self, domains: Sequence[Domain]) -> None:
        super().__init__({domain.sop.name: domain.rules for domain in domains})
        self._domains = domains

    def next_message(self, messages: Sequence[Message], tools: Sequence[ToolSpec]) -> Message:
        inputs, rest = read_task(messages[1]["content"])
        if not rest.startswith((ORDER, FACTS_HEADING)):
            return super().next_message(messages, tools)
        domain = next(
            each for each in self._domains if f'SOP named "{each.sop.name}"' in messages[0]["content"]
        )
        if rest.startswith(ORDER):
            return {"role": "assistant", "content": json.dumps(list(_plan(domain, inputs)))}
        facts = [json.loads(line) for line in rest.partition("\n\n")[0].split("\n")[1:]]
        try:
            function = {"name": SUBMIT_ANSWER, "arguments": json.dumps(_statement(domain, inputs, facts))}
        except CannotFollow as problem:
            return {"role": "assistant", "content": f"I cannot follow the SOP: {problem}."}
        return {"role": "assistant", "tool_calls": [{"id": "call00001", "function": function}]}


def _plan(domain: Domain, inputs: dict[str, str]) -> Iterator[Json]:
    """Each tool of the SOP. An argument that the task's inputs do not settle is referred to by its name."""
    for tool in (use.name for step in domain.sop.steps for use in step.tools if not use.optional):
        named = {name: f"${name}" for name in domain.tools[tool].spec.required}
        try:
            calls = domain.rules.tool_calls[tool](Facts(inputs))
        except KeyError:  # there is no rule, or it needs a result
            calls = [{}]
        yield from ({"tool": tool, "arguments": named | given} for given in calls)


def _statement(domain: Domain, inputs: dict[str, str], facts: list[Json]) -> dict[str, Json]:
    used = []

    def look_up(name: str, arguments: dict[str, Json]) -> Json:
        used.append(name)
        for fact in facts:
            if (fact["tool"], fact["arguments"]) == (name, arguments):
                if isinstance(fact["result"], dict) and set(fact["result"]) == {"error"}:
                    raise ToolError(fact["result"]["error"])
                return fact["result"]
        raise CannotFollow(f"I was not given the result of {name}")

    steps = domain.sop.steps
    executor = Executor(inputs, domain.rules, {name: tool.spec for name, tool in domain.tools.items()})
    while executor.next_step is not None and executor.next_step <= len(steps):
        executor.perform(steps[executor.next_step - 1], look_up)
    return {TOOLS_FIELD: used} | executor.answer
