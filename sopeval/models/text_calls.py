"""Tool calls that a model wrote as text, and that no server parsed."""

import re
from collections.abc import Iterator

from pydantic_core import from_json

from sopeval.core.values import Json, structure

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


def holds_call(text: str, reasoning: str) -> bool:
    return any(marker in text for marker in _MARKERS) or any(token in reasoning for token in _TOKENS)


def split_calls(text: str) -> tuple[str, list[Json]]:
    """The prose before the first call, and the calls in the wire format, broken ones included."""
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
    """Hermes puts JSON in the tag, and GLM a name followed by keys and values."""
    body = block.partition("</tool_call>")[0].strip()
    name, *pairs = body.split("<arg_key>")
    if isinstance(parsed := structure(body), dict):
        yield {"function": parsed}
    elif re.fullmatch(r"[\w-]+\s*", name):
        arguments = {
            pair.partition("</arg_key>")[0].strip(): _decoded(
                pair.partition("<arg_value>")[2].partition("</arg_value>")[0]
            )
            for pair in pairs
        }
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
