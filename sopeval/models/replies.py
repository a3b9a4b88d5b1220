"""Read and repair an assistant message, and any tool calls written as text. docs/models.md has the rules."""

import json
import re
import secrets
from collections.abc import Iterator, Mapping

from pydantic_core import from_json, to_json

from sopeval.core.records import Message, Usage
from sopeval.core.values import Json, structure
from sopeval.models.base import Reply, RequestedCall

# On a repaired message, what the provider really sent. It is in the transcript, and is never sent back.
AS_RECEIVED = "as_received"
REASONING_FIELDS = ("reasoning_content", "reasoning", "reasoning_details", "thinking_blocks")
_SIGNATURE_FIELDS = ("extra_content", "provider_specific_fields")  # Gemini wants these of a call back
_UNPARSED = "[a tool call written as text]"
_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_-]")

_BAR = "\N{FULLWIDTH VERTICAL LINE}"
# Special tokens, which cannot be prose even inside a model's reasoning.
_TOKENS = ("<|tool_call_begin|>", f"<{_BAR}DSML{_BAR}invoke")
_MARKERS = (*_TOKENS, "[TOOL_CALLS]", "<tool_call>")

_KIMI = re.compile(r"\s*(\S+?)\s*<\|tool_call_argument_begin\|>")
_DEEPSEEK_NAME = re.compile(r' name="([^"]*)"')
_DEEPSEEK_ARGUMENT = re.compile(r'parameter name="([^"<]*)"(?: string="(\w+)")?>')
_JSON_NAME = re.compile(r'"name"\s*:\s*"([^"]+)"')
_FIRST_MARKER = re.compile(
    "|".join(map(re.escape, (*_MARKERS, "<|tool_calls_section_begin|>", f"<{_BAR}DSML{_BAR}function_calls>")))
)


def read_reply(
    message: Mapping[str, Json], usage: Usage, *, truncated: bool = False, text_calls: str = "flag"
) -> Reply:
    """Return a raw message as a Reply. `text_calls` is `flag`, `recover` or `ignore`, for calls in text."""
    anomalies: list[str] = []
    content = text = _text_of(message.get("content"), anomalies)
    raw_calls = message.get("tool_calls") or []
    reasoning = {name: message[name] for name in REASONING_FIELDS if message.get(name) is not None}
    thoughts = str(reasoning.get("reasoning_content") or reasoning.get("reasoning") or "")
    if not raw_calls and text_calls != "ignore" and _holds_call(text, thoughts):
        if text_calls == "recover":
            content, raw_calls = split_calls(text)
            text, raw_calls = content, raw_calls or split_calls(thoughts)[1]
            anomalies.append("recovered_tool_call")
        else:
            text = _UNPARSED  # so that nothing in it can be taken for an answer
            content = content or _UNPARSED
            anomalies.append("unparsed_tool_call")
    calls = [_read_call(raw, anomalies) for raw in raw_calls]
    replay: Message = {"role": "assistant", "content": content or None}
    if calls:
        replay["tool_calls"] = [_replayed(call, raw) for call, raw in zip(calls, raw_calls, strict=True)]
        replay |= reasoning  # Kimi and DeepSeek refuse a call that comes back without it
    if anomalies or (reasoning and not calls):
        replay[AS_RECEIVED] = {name: value for name, value in message.items() if value is not None}
    return Reply(replay, text, calls, usage, truncated=truncated, anomalies=anomalies)


def read_usage(usage: Json) -> tuple[Usage, int]:
    """Return the token counts, and how many input tokens were written to a prompt cache."""
    if not _count(usage, "prompt_tokens"):  # litellm reports 0 for unknown
        return Usage(), 0
    details = usage.get("prompt_tokens_details")
    cached = _count(details, "cached_tokens")
    counts = Usage(
        input_tokens=_count(usage, "prompt_tokens"),
        output_tokens=_count(usage, "completion_tokens"),
        cached_tokens=_count(usage, "prompt_cache_hit_tokens") if cached is None else cached,
        reasoning_tokens=_count(usage.get("completion_tokens_details"), "reasoning_tokens"),
    )
    return counts, _count(details, "cache_write_tokens") or _count(usage, "cache_creation_input_tokens") or 0


def new_call_id() -> str:
    """Return a random id of nine letters and digits, the form that Mistral requires."""
    return secrets.token_hex(5)[:9]


def decode(body: str) -> Json:
    """Parse a reply's body, or raise ValueError."""
    try:
        return from_json(body)
    except ValueError:
        try:  # half an emoji is legal in JSON, but cannot be written as UTF-8
            return from_json(json.dumps(json.loads(body), ensure_ascii=False).encode(errors="replace"))
        except RecursionError:
            raise ValueError("nested too deeply") from None


def _count(holder: Json, name: str) -> int | None:
    value = holder.get(name) if isinstance(holder, dict) else None
    return int(value) if isinstance(value, int | float) and 0 <= value < 1e12 else None


def _text_of(content: Json, anomalies: list[str]) -> str:
    if isinstance(content, list):
        anomalies.append("content_parts")
        content = "".join(part.get("text") or "" for part in content if part.get("type") == "text")
    text = str(content or "")
    return text if text.strip() else ""  # Bedrock refuses blank text


def _read_call(raw: Mapping[str, Json], anomalies: list[str]) -> RequestedCall:
    function = raw.get("function") or {}
    name = str(function.get("name") or "")
    if not raw.get("id"):
        anomalies.append("missing_call_id")
    if name != _portable(name):
        anomalies.append("invalid_tool_name")
    arguments = _read_arguments(function.get("arguments"), anomalies)
    return RequestedCall(str(raw.get("id") or new_call_id()), name, arguments)


def _read_arguments(arguments: Json, anomalies: list[str]) -> dict[str, Json] | None:
    if arguments is None or (isinstance(arguments, str) and not arguments.strip()):
        anomalies.append("empty_arguments")
        return {}
    if not isinstance(arguments, str):
        anomalies.append("object_arguments")
        arguments = json.dumps(arguments)
    try:
        value = from_json(arguments, allow_inf_nan=False)
        if isinstance(value, str):
            anomalies.append("double_encoded_arguments")
            value = from_json(value, allow_inf_nan=False)
    except ValueError:
        value = None
    if isinstance(value, dict):
        return value
    anomalies.append("malformed_arguments")
    return None


def _replayed(call: RequestedCall, raw: Mapping[str, Json]) -> Json:
    """Return a call to send back, with valid JSON and name. Otherwise some servers refuse later requests."""
    arguments = to_json(call.arguments or {}, inf_nan_mode="null").decode()
    function = {"name": _portable(call.name), "arguments": arguments}
    replay = {"id": call.id, "type": "function", "function": function}
    return replay | {name: raw[name] for name in _SIGNATURE_FIELDS if raw.get(name)}


def _portable(name: str) -> str:
    return _NOT_IN_A_NAME.sub("_", name)[:64] or "unnamed"


def _holds_call(text: str, reasoning: str) -> bool:
    return any(marker in text for marker in _MARKERS) or any(token in reasoning for token in _TOKENS)


def split_calls(text: str) -> tuple[str, list[Json]]:
    """Return the prose before the first call, and the calls in the wire format, broken ones included."""
    calls: list[Json] = []
    for marker, read in zip(_MARKERS, (_kimi, _deepseek, _mistral, _tagged), strict=True):
        for block in text.split(marker)[1:]:
            calls += read(block)
    return _FIRST_MARKER.split(text, maxsplit=1)[0].strip(), calls


def _kimi(block: str) -> Iterator[Json]:
    if head := _KIMI.match(block):
        name = head[1].removeprefix("functions.").partition(":")[0]
        arguments = block[head.end() :].partition("<|tool_call_end|>")[0]
        yield {"id": head[1], "function": {"name": name, "arguments": arguments}}
    else:
        yield _broken(block)


def _deepseek(block: str) -> Iterator[Json]:
    if not (name := _DEEPSEEK_NAME.match(block)):
        yield _broken(block)
        return
    arguments = {}
    for part in block.split(f"</{_BAR}DSML{_BAR}parameter>")[:-1]:
        if found := _DEEPSEEK_ARGUMENT.search(part):
            value = part[found.end() :]
            arguments[found[1]] = _decoded(value) if found[2] == "false" else value
    yield {"function": {"name": name[1], "arguments": arguments}}


def _mistral(block: str) -> Iterator[Json]:
    if isinstance(listed := structure(block.strip()), list):
        yield from ({"function": call} if isinstance(call, dict) else _broken(block) for call in listed)
    else:
        name, brace, rest = block.replace("[ARGS]", "", 1).partition("{")
        yield {"function": {"name": name.strip(), "arguments": brace + rest}}


def _tagged(block: str) -> Iterator[Json]:
    """Yield the call in a `<tool_call>` tag: JSON for Hermes, or a name with keys and values for GLM."""
    body = block.partition("</tool_call>")[0].strip()
    name, *pairs = body.split("<arg_key>")
    if isinstance(parsed := structure(body), dict):
        yield {"function": parsed}
    elif re.fullmatch(r"[\w-]+\s*", name):
        arguments = {}
        for pair in pairs:
            value = pair.partition("<arg_value>")[2].partition("</arg_value>")[0]
            arguments[pair.partition("</arg_key>")[0].strip()] = _decoded(value)
        yield {"function": {"name": name.strip(), "arguments": arguments}}
    else:
        yield _broken(body)


def _broken(block: str) -> Json:
    name = _JSON_NAME.search(block)
    return {"function": {"name": name[1] if name else "unreadable_call", "arguments": f"<{block}>"}}


def _decoded(text: str) -> Json:
    try:
        return from_json(text, allow_inf_nan=False)
    except ValueError:
        return text
