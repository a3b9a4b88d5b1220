"""A scripted executor that follows the SOP by rule. It is a test instrument, not a model.

It keeps nothing between turns. Each time it reads the steps, the task and the tool results out of the
conversation, goes over the SOP again from the start, and makes the first move that it has not yet made.
So it can only follow steps that a mode has really delivered.
"""

import json
import math
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache

from sopeval.domain.rules import Rules
from sopeval.domain.walk import CannotFollow, Executor
from sopeval.errors import ToolError
from sopeval.models.base import Model, Reply
from sopeval.models.wire import read_reply
from sopeval.records import RUN_SOP, SUBMIT_ANSWER, Message, Usage
from sopeval.sop.model import Step
from sopeval.sop.parser import steps_in
from sopeval.task_message import read_task
from sopeval.tools.tool import ToolSpec
from sopeval.values import Json, to_text

CHARACTERS_PER_TOKEN = 4
_SOP_NAME = re.compile(r'SOP named "([^"]+)"')
_steps_in = lru_cache(maxsize=2048)(steps_in)


class ReferenceModel(Model):
    scripted = True

    def __init__(self, rules: Mapping[str, Rules]) -> None:
        """`rules` holds each SOP's judgements, by the SOP's name."""
        self._rules = rules

    async def complete(self, messages: Sequence[Message], tools: Sequence[ToolSpec]) -> Reply:
        message = self.next_message(messages, tools)
        sent = _tokens([messages, [tool.wire for tool in tools]])
        return read_reply(message, Usage(input_tokens=sent, output_tokens=_tokens(message)))

    def next_message(self, messages: Sequence[Message], tools: Sequence[ToolSpec]) -> Message:
        view = _View(messages, tools)
        try:
            name, arguments = SUBMIT_ANSWER, view.follow(self._rules.get(view.sop_name, Rules()))
        except _Move as move:
            name, arguments = move.name, move.arguments
        except CannotFollow as problem:
            return {"role": "assistant", "content": f"I cannot follow the SOP: {problem}."}
        function = {"name": name, "arguments": json.dumps(arguments)}
        call = {"id": f"call{len(messages):05d}", "type": "function", "function": function}
        return {"role": "assistant", "content": None, "tool_calls": [call]}


def _tokens(value: Json) -> int:
    return math.ceil(len(json.dumps(value, ensure_ascii=False, separators=(",", ":"))) / CHARACTERS_PER_TOKEN)


class _Move(Exception):
    """The SOP needs a call that the conversation does not hold yet."""

    def __init__(self, name: str, arguments: dict[str, Json]) -> None:
        self.name = name
        self.arguments = arguments


class _View:
    """What the conversation so far tells a reader."""

    def __init__(self, messages: Sequence[Message], tools: Sequence[ToolSpec]) -> None:
        self._specs = {tool.name: tool for tool in tools}
        self._steps: dict[int, Step] = {}
        self._results: list[Json] = []
        self._reported = -1  # the last step that `run_sop` accepted; 0 starts the SOP
        self._total = 0
        named = _SOP_NAME.search(messages[0]["content"])
        self.sop_name = named[1] if named else ""
        self._read_steps(messages[0]["content"])
        self._inputs, _ = read_task(messages[1]["content"])
        called = ""
        for message in messages[2:]:
            if message.get("tool_calls"):
                called = message["tool_calls"][0]["function"]["name"]
            elif message["role"] == "tool":
                self._read_result(called, _decoded(message["content"]))

    def follow(self, rules: Rules) -> dict[str, Json]:
        """The answer, once every move that leads to it has been made."""
        executor = Executor(self._inputs, rules, self._specs)
        results = iter(self._results)

        def call(name: str, arguments: dict[str, Json]) -> Json:
            for result in results:
                if _is_error(result):
                    raise ToolError(result["error"])
                return result
            raise _Move(name, arguments)

        self._report(0, None)
        number = 1
        while executor.next_step is not None and number <= self._total:
            if number < executor.next_step:
                self._report(number, "skipped")
            elif number in self._steps:
                self._report(number, to_text(executor.perform(self._steps[number], call).outputs))
            else:
                raise CannotFollow(f"I was not given step {number}")
            number += 1
        if not executor.answer:
            raise CannotFollow("no step that I was given yields an answer")
        return executor.answer

    def _report(self, number: int, output: str | None) -> None:
        if RUN_SOP in self._specs and self._reported < number:
            report = {"step_output": output} if output else {}
            raise _Move(RUN_SOP, {"sop_name": self.sop_name, "current_step": number} | report)

    def _read_steps(self, text: str) -> None:
        self._steps |= {step.number: step for step in _steps_in(text)}
        self._total = max([self._total, *self._steps])

    def _read_result(self, tool: str, result: Json) -> None:
        if tool != RUN_SOP:
            self._results.append(result)
        elif not _is_error(result):
            self._reported, self._total = result["current_step"], result["total_steps"]
            self._read_steps(result["instruction"])


def _decoded(content: str) -> Json:
    try:
        return json.loads(content)
    except ValueError:
        return content


def _is_error(result: Json) -> bool:
    return isinstance(result, dict) and set(result) == {"error"}
