"""What `reference` is in knowing against doing: it also says and plans by rule, from what it is shown."""

import json
from collections.abc import Iterator, Sequence

from sopeval.core.errors import ToolError
from sopeval.core.records import SUBMIT_ANSWER, Message
from sopeval.core.task_message import read_task
from sopeval.core.tools import ToolSpec
from sopeval.core.values import Json
from sopeval.domain.model import Domain
from sopeval.experiments.knowing.plan_calls import ORDER
from sopeval.experiments.knowing.state_answer import FACTS_HEADING, TOOLS_FIELD
from sopeval.runner.reference_agent import ReferenceModel
from sopeval.sop.engine import CannotFollow, Executor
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
