"""Let a model call tools until it answers or a limit is reached."""

from collections.abc import Sequence

from sopeval.agent.episode import Episode, Outcome
from sopeval.agent.submit import AnyAnswer, submitted_answer
from sopeval.answers import read_answer
from sopeval.errors import BadCall
from sopeval.models.base import Call, ContextOverflow, Reply
from sopeval.records import HARNESS_TOOLS, SUBMIT_ANSWER, Message, ToolCall, result_hash
from sopeval.tools.tool import ToolSpec
from sopeval.tools.toolbox import Toolbox, ToolResult

REMINDER = (
    "That reply had neither a tool call nor an answer. If the SOP has steps left, continue with them. "
    f"Otherwise call {SUBMIT_ANSWER}."
)
UNSEEN = "This was written before the results of the calls beside it. Read them, then send it again."


class Guide:
    """A mode's say in the loop, between turns. This one has none."""

    async def on_prose(self, text: str, messages: list[Message]) -> bool:
        """Deal with a reply that has neither a call nor an answer. False leaves it to the reminder."""
        return False

    async def after_turn(self, messages: list[Message]) -> list[Message] | Outcome:
        """The conversation to go on with, which may be a fresh one, or else how the trial ends."""
        return messages


async def converse(
    episode: Episode, messages: list[Message], tools: Toolbox | None = None, guide: Guide | None = None
) -> Outcome:
    """Run a trial to its end. `tools` replaces the domain's tools and `submit_answer`, and may refuse it."""
    tools = tools or AnyAnswer(episode.tools, episode.domain.sop)
    guide = guide or Guide()
    while True:
        reply = await take_turn(episode, messages, tools.specs)
        if isinstance(reply, Outcome):
            return reply
        if reply.calls:
            outcome = await _make_calls(episode, messages, tools, reply)
        else:
            outcome = await _read_prose(episode, messages, tools, guide, reply.text)
        following = outcome or await guide.after_turn(messages)
        if isinstance(following, Outcome):
            return following
        messages = following


async def take_turn(episode: Episode, messages: list[Message], specs: Sequence[ToolSpec]) -> Reply | Outcome:
    """The model's next reply, or the limit that ends the trial."""
    if limit := episode.limit_reached():
        return Outcome(limit)
    try:
        reply = await episode.ask(messages, specs)
    except ContextOverflow as overflow:
        episode.waited_s += overflow.waited_s
        return Outcome("context_overflow", error=str(overflow))
    return Outcome("truncated") if reply.truncated else reply


def tell(messages: list[Message], text: str) -> None:
    """Say something to the model between turns."""
    if messages[-1]["role"] == "assistant":
        messages.append({"role": "user", "content": text})
    else:  # some providers take a user message only after an assistant's
        messages[-1] = messages[-1] | {"content": f"{messages[-1]['content']}\n\n{text}"}


async def _make_calls(
    episode: Episode, messages: list[Message], tools: Toolbox, reply: Reply
) -> Outcome | None:
    if len(names := {call.name for call in reply.calls}) > 1 and SUBMIT_ANSWER in names:
        reply.oddities.append("answer_beside_calls")  # it was written before their results were seen
    unseen = False  # whether this turn has had a result, which the rest of it cannot rest on
    for call in reply.calls:  # in the order given: the order is the measured path
        if episode.verified and unseen and call.name in HARNESS_TOOLS:
            result = ToolResult.failure(UNSEEN)
        elif call.name == SUBMIT_ANSWER and call.arguments is not None:
            try:
                answer = submitted_answer(episode.domain.sop, reply.calls)
            except BadCall as problem:
                result = ToolResult.failure(problem)
            else:
                result = await tools.call(SUBMIT_ANSWER, call.arguments | answer)
                if result.ok:
                    return Outcome("ok", answer)
        else:
            result = await _run(episode, tools, call)
            unseen |= call.name not in HARNESS_TOOLS
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result.text})
    return None


async def _read_prose(
    episode: Episode, messages: list[Message], tools: Toolbox, guide: Guide, text: str
) -> Outcome | None:
    if answer := read_answer(text, list(episode.domain.sop.answer_fields)):
        result = await tools.call(SUBMIT_ANSWER, answer)
        if result.ok:
            return Outcome("ok", answer)
        tell(messages, result.error or "")
    elif not await guide.on_prose(text, messages):
        if episode.reminded:
            return Outcome("no_answer")
        episode.reminded = True
        tell(messages, REMINDER)
    return None


async def _run(episode: Episode, tools: Toolbox, call: Call) -> ToolResult:
    step = episode.open_step
    if call.arguments is None:
        result = ToolResult.failure("The arguments are not a valid JSON object. Call the tool again.")
    else:
        result = await tools.call(call.name, call.arguments)
    if call.name not in HARNESS_TOOLS:
        episode.tool_calls.append(
            ToolCall(
                name=call.name,
                arguments=call.arguments or {},
                ok=result.ok,
                error=result.error,
                turn=len(episode.replies),
                step=step,
                fault=result.fault,
                result_hash=result_hash(result.text) if result.ok else None,
            )
        )
    return result
