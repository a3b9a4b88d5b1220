"""Modes that hand over one step per message, and check nothing: any reply without a call gets the next."""

import re
from collections import deque
from collections.abc import Sequence

from sopeval.core.answers import without_thinking
from sopeval.core.records import DeliveredStep, Message
from sopeval.runner.agent import Episode, Guide, Outcome, converse, take_turn, tell
from sopeval.runner.modes import prompts
from sopeval.runner.step_server.session import headed

# The form that a planner is asked for, then the forms that models use instead.
_PLAN_STEPS = (r"#{1,4} *(?:step +)?[0-9]+\b", r"[*_]{0,2}step +[0-9]+\b", r"[*_]{0,2}[0-9]+[.)] ")


async def chunked(episode: Episode) -> Outcome:
    sop = episode.domain.sop
    return await _hand_over(episode, sop.preamble, [headed(step, sop) for step in sop.steps])


async def planner(episode: Episode) -> Outcome:
    """Have the model write a plan, then hand that over step by step. The executor never sees the SOP."""
    sop = episode.domain.sop
    system = "\n\n".join([prompts.planner_role(sop), prompts.tool_list(episode.tools.specs), sop.text])
    reply = await take_turn(episode, episode.open(system, prompts.WRITE_THE_PLAN), [])
    if isinstance(reply, Outcome):
        return reply
    opening, steps = split_plan(without_thinking(reply.text))
    if not steps:
        return Outcome("no_answer", error="The planner wrote no plan.")
    episode.model = episode.executor or episode.model
    pieces = [f"Step {number} of {len(steps)}\n\n{step}" for number, step in enumerate(steps, 1)]
    return await _hand_over(episode, opening, pieces)


def split_plan(plan: str) -> tuple[str, list[str]]:
    """Return the text before the first step, and the steps. A plan without numbers is one step."""
    for pattern in _PLAN_STEPS:
        opening, *steps = re.split(rf"^(?={pattern})", plan, flags=re.IGNORECASE | re.MULTILINE)
        if steps:
            return opening.strip(), [step.strip() for step in steps]
    return "", [plan.strip()] if plan.strip() else []


async def _hand_over(episode: Episode, opening: str, pieces: Sequence[str]) -> Outcome:
    guide = _OneAtATime(episode, [f"{opening}\n\n{pieces[0]}".strip(), *pieces[1:]])
    system = f"{prompts.role(episode.domain.sop)}\n\n{prompts.STEPS_AS_MESSAGES}"
    try:
        return await converse(episode, episode.open(system, guide.release()), guide=guide)
    finally:
        for call in episode.tool_calls:
            episode.steps[(call.step or 1) - 1].tool_calls.append(call.name)


class _OneAtATime(Guide):
    def __init__(self, episode: Episode, pieces: Sequence[str]) -> None:
        self._steps = episode.steps
        self._ahead = deque(pieces)

    def release(self) -> str:
        self._steps.append(DeliveredStep(step=len(self._steps) + 1, instruction=self._ahead.popleft()))
        return self._steps[-1].instruction

    async def on_prose(self, text: str, messages: list[Message]) -> bool:
        if not self._ahead:
            return False
        self._steps[-1].step_output = text
        tell(messages, self.release())
        return True
