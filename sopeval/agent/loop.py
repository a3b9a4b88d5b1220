"""Let a model call tools until it answers or a limit is reached."""

from sopeval.agent.episode import Episode, Outcome
from sopeval.agent.submit import submit_spec, submitted_answer
from sopeval.answers import read_answer
from sopeval.errors import BadCall
from sopeval.models.base import Call, ContextOverflow
from sopeval.records import HARNESS_TOOLS, SUBMIT_ANSWER, Message, ToolCall
from sopeval.tools.toolbox import Toolbox, ToolResult

REMINDER = (
    "That reply had neither a tool call nor an answer. If the SOP has steps left, continue with them. "
    f"Otherwise call {SUBMIT_ANSWER}."
)


async def converse(episode: Episode, messages: list[Message], tools: Toolbox) -> Outcome:
    sop = episode.domain.sop
    specs = [*tools.specs, submit_spec(sop)]
    while not (limit := episode.limit_reached()):
        try:
            reply = await episode.ask(messages, specs)
        except ContextOverflow as overflow:
            return Outcome("context_overflow", error=str(overflow))
        if reply.truncated:
            return Outcome("truncated")
        if len(names := {call.name for call in reply.calls}) > 1 and SUBMIT_ANSWER in names:
            reply.oddities.append("answer_beside_calls")  # it was written before their results were seen
        for call in reply.calls:  # in the order given: the order is the measured path
            if call.name == SUBMIT_ANSWER and call.arguments is not None:
                try:
                    return Outcome("ok", submitted_answer(sop, reply.calls))
                except BadCall as problem:
                    result = ToolResult.failure(problem)
            else:
                result = await _run(episode, tools, call)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result.text})
        if reply.calls:
            continue
        if answer := read_answer(reply.text, list(sop.answer_fields)):
            return Outcome("ok", answer)
        if episode.reminded:
            return Outcome("no_answer")
        episode.reminded = True
        _remind(messages)
    return Outcome(limit)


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
            )
        )
    return result


def _remind(messages: list[Message]) -> None:
    if messages[-1]["role"] == "assistant":
        messages.append({"role": "user", "content": REMINDER})
    else:  # the reply was empty, and some providers take a user message only after an assistant's
        messages[-1] = messages[-1] | {"content": f"{messages[-1]['content']}\n\n{REMINDER}"}
