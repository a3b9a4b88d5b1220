"""Modes that hand over one step per message, and check nothing: any reply without a call gets the next."""

import re
from collections import deque

from sopeval.core.answers import without_thinking
from sopeval.core.records import DeliveredStep, Message
from sopeval.runner.agent import Episode, Guide, Outcome, converse, take_turn, tell
from sopeval.runner.modes import prompts
from sopeval.runner.step_server.delivery import headed
from sopeval.sop.graph import earliest_ahead

# The form that a planner is asked for, then the forms that models use instead.
_PLAN_STEPS = (r"#{1,4} *(?:step +)?[0-9]+\b", r"[*_]{0,2}step +[0-9]+\b", r"[*_]{0,2}[0-9]+[.)] ")


async def chunked(episode: Episode) -> Outcome:
    sop = episode.domain.sop
    # Nothing is read from a reply here, so the steps of a loop come together, for the model to go round.
    earliest = earliest_ahead(sop) if sop.repeats_steps else {}
    pieces: dict[int, str] = {}
    for step in sop.steps:
        is_new = earliest.get(step.number, step.number) == step.number
        first = step.number if is_new else max(pieces)
        pieces[first] = f"{pieces.get(first, '')}\n\n{headed(step, sop)}".strip()
    try:
        return await _hand_over(episode, sop.preamble, pieces)
    finally:
        for piece, following in zip(episode.steps, [*list(pieces)[1:], len(sop.steps) + 1], strict=False):
            piece.through = following - 1 if following - 1 > piece.step else None


async def planner(episode: Episode) -> Outcome:
    """Have the model write a plan, then hand that over step by step. The executor sees only the Rules."""
    sop = episode.domain.sop
    system = "\n\n".join([prompts.planner_role(sop), prompts.tool_list(episode.tools.specs), sop.text])
    reply = await take_turn(episode, episode.open(system, prompts.WRITE_THE_PLAN), [])
    if isinstance(reply, Outcome):
        return reply
    opening, steps = split_plan(without_thinking(reply.text))
    if not steps:
        return Outcome("no_answer", error="The planner wrote no plan.")
    episode.model = episode.executor or episode.model
    pieces = {number: f"Step {number} of {len(steps)}\n\n{step}" for number, step in enumerate(steps, 1)}
    return await _hand_over(episode, f"{sop.rules_text}\n\n{opening}".strip(), pieces)


def split_plan(plan: str) -> tuple[str, list[str]]:
    """Return the text before the first step, and the steps. A plan without numbers is one step."""
    for pattern in _PLAN_STEPS:
        opening, *steps = re.split(rf"^(?={pattern})", plan, flags=re.IGNORECASE | re.MULTILINE)
        if steps:
            return opening.strip(), [step.strip() for step in steps]
    return "", [plan.strip()] if plan.strip() else []


async def _hand_over(episode: Episode, opening: str, pieces: dict[int, str]) -> Outcome:
    """Run the trial with these messages, each under the number of its first step."""
    guide = _OneAtATime(episode, pieces | {1: f"{opening}\n\n{pieces[1]}".strip()})
    system = f"{prompts.role(episode.domain.sop)}\n\n{prompts.STEPS_AS_MESSAGES}"
    try:
        return await converse(episode, episode.open(system, guide.release()), guide=guide)
    finally:
        by_number = {step.step: step for step in episode.steps}
        for call in episode.tool_calls:
            by_number[call.step or 1].tool_calls.append(call.name)


class _OneAtATime(Guide):
    def __init__(self, episode: Episode, pieces: dict[int, str]) -> None:
        self._steps = episode.steps
        self._ahead = deque(DeliveredStep(step=number, instruction=text) for number, text in pieces.items())

    def release(self) -> str:
        self._steps.append(self._ahead.popleft())
        return self._steps[-1].instruction

    async def on_prose(self, text: str, messages: list[Message]) -> bool:
        if not self._ahead:
            return False
        self._steps[-1].step_output = text
        tell(messages, self.release())
        return True
