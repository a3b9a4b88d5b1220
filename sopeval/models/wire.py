"""Read a chat-completions reply, whichever library or server it came from."""

import json
import secrets
from collections.abc import Mapping

from pydantic_core import from_json

from sopeval.models.base import Call, Reply
from sopeval.records import Message, Usage
from sopeval.values import Json


def read_reply(message: Mapping[str, Json], usage: Usage, *, truncated: bool = False) -> Reply:
    """Make a Reply of an assistant message."""
    text = _valid_unicode(_text_of(message.get("content")))
    calls = [_read_call(raw) for raw in message.get("tool_calls") or []]
    replay: Message = {"role": "assistant", "content": text or None}
    if calls:
        # Broken JSON is not sent back: some servers would refuse every later request.
        replay["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {
                    "name": call.name,
                    "arguments": json.dumps(call.arguments or {}, ensure_ascii=False),
                },
            }
            for call in calls
        ]
    oddities = ["malformed_arguments" for call in calls if call.arguments is None]
    if not calls and "<tool_call>" in text:
        oddities.append("unparsed_tool_call")
    return Reply(replay, text, calls, usage, truncated=truncated, oddities=oddities)


def read_usage(usage: Mapping[str, Json] | None) -> Usage:
    if not usage or not usage.get("prompt_tokens"):  # litellm reports 0 for unknown
        return Usage()
    return Usage(
        input_tokens=usage["prompt_tokens"],
        output_tokens=usage.get("completion_tokens"),
        cached_tokens=(usage.get("prompt_tokens_details") or {}).get("cached_tokens"),
        reasoning_tokens=(usage.get("completion_tokens_details") or {}).get("reasoning_tokens"),
    )


def _text_of(content: Json) -> str:
    if isinstance(content, list):
        return "".join(part.get("text", "") for part in content if part.get("type") == "text")
    return str(content or "")


def _read_call(raw: Mapping[str, Json]) -> Call:
    function = raw.get("function") or {}
    return Call(
        id=raw.get("id") or secrets.token_hex(5)[:9],  # nine letters and digits, as Mistral demands
        name=_valid_unicode(str(function.get("name") or "")),
        arguments=_read_arguments(function.get("arguments")),
    )


def _read_arguments(arguments: Json) -> dict[str, Json] | None:
    if arguments is None or (isinstance(arguments, str) and not arguments.strip()):
        return {}
    try:
        value = from_json(
            arguments if isinstance(arguments, str) else json.dumps(arguments), allow_inf_nan=False
        )
        if isinstance(value, str):  # encoded twice
            value = from_json(value, allow_inf_nan=False)
    except (ValueError, TypeError):
        return None
    return value if isinstance(value, dict) else None


def _valid_unicode(text: str) -> str:
    """Half an emoji is legal in JSON, but cannot be written as UTF-8."""
    return text if text.isascii() else text.encode(errors="replace").decode()
