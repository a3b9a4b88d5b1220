"""One cheap call, to warn before a large batch of a model that cannot call tools."""

from sopeval.models.base import ModelError, ModelUnusable
from sopeval.models.remote import RemoteModel
from sopeval.tools.tool import ToolSpec

TOOL = "check_connection"


async def tool_call_warning(model: RemoteModel) -> str | None:
    spec = ToolSpec(
        name=TOOL,
        description="Confirm that tools work.",
        parameters={"type": "object", "properties": {"word": {"type": "string"}}, "required": ["word"]},
    )
    messages = [
        {"role": "system", "content": "Use the tools provided."},
        {"role": "user", "content": f'Call {TOOL} with the word "ready".'},
    ]
    try:
        reply = await model.try_once(messages, [spec])
    except ModelUnusable:
        raise
    except ModelError:
        return None  # that says nothing of tools, and the trials will meet it too if it lasts
    if reply.calls:
        return None
    if "unparsed_tool_call" in reply.oddities:
        cause = "wrote its test call as text. Mend the server's tool parser, or set `recover_calls`"
    elif reply.truncated:
        cause = "ran out of tokens in a test call. Raise --max-tokens"
    else:
        cause = "called no tool in a test call. Check that the model and its server support tools"
    return f"Warning: {model.settings.label} {cause}. The run goes on; Ctrl-C stops it."
