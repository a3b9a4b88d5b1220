"""A trial in progress: what a mode has to work with, and a log of what has happened."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sopeval.answers import Answer
from sopeval.domain.model import Domain
from sopeval.models.base import Model, Reply
from sopeval.records import DeliveredStep, Message, Status, ToolCall
from sopeval.task_message import write_task
from sopeval.tools.tool import ToolSpec
from sopeval.tools.toolbox import Toolbox


@dataclass(frozen=True)
class Outcome:
    status: Status
    answer: Answer | None = None
    error: str | None = None


@dataclass
class Episode:
    """It holds a task's inputs but not the task, so that no mode can reach the ground truth."""

    model: Model
    domain: Domain
    inputs: dict[str, str]
    tools: Toolbox
    max_turns: int
    timeout_s: float | None = None
    executor: Model | None = None
    """The model that carries out a plan, where that is not the one that writes it."""
    informal_sop: Path | None = None
    verified: bool = False
    """Set by a mode that checks each step."""
    conversations: list[list[Message]] = field(default_factory=list)
    replies: list[Reply] = field(default_factory=list)
    tool_calls: list[ToolCall] = field(default_factory=list)
    steps: list[DeliveredStep] = field(default_factory=list)
    reminded: bool = False
    waited_s: float = 0.0
    """Time lost to queues and failed requests."""
    _began: float = field(default_factory=time.perf_counter)

    def open(self, system: str, after_task: str) -> list[Message]:
        """Start a conversation with a system prompt and the task."""
        messages = [
            {"role": "system", "content": system},
            {"role": "user", "content": f"{write_task(self.inputs)}\n\n{after_task}"},
        ]
        self.conversations.append(messages)
        return messages

    async def ask(self, messages: list[Message], tools: Sequence[ToolSpec]) -> Reply:
        """Take one model turn, and add it to the conversation."""
        reply = await self.model.complete(messages, tools)
        self.replies.append(reply)
        self.waited_s += reply.waited_s
        if reply.text or reply.calls:  # providers refuse an empty assistant message
            messages.append(reply.message)
        return reply

    @property
    def latency_s(self) -> float:
        return time.perf_counter() - self._began - self.waited_s

    @property
    def open_step(self) -> int | None:
        return self.steps[-1].step if self.steps and self.steps[-1].step_output is None else None

    def limit_reached(self) -> Status | None:
        """Limits are for the whole trial, so a fresh context earns no extra turns."""
        if len(self.replies) >= self.max_turns:
            return "max_turns"
        if self.timeout_s is not None and self.latency_s > self.timeout_s:
            return "timeout"
        return None
