"""The Chat Completions format: write a request in the endpoint's dialect, and read the reply."""

import hashlib
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from sopeval.core.records import Message, Usage
from sopeval.core.tools import ToolSpec
from sopeval.core.values import Json
from sopeval.models.base import ModelSettings, Reply, Sampling
from sopeval.models.errors import RequestFailed
from sopeval.models.replies import AS_RECEIVED, REASONING_FIELDS, read_reply

Request = dict[str, Json]


def write_request(
    settings: ModelSettings, messages: Sequence[Message], tools: Sequence[ToolSpec], sampling: Sampling | None
) -> Request:
    sampling = sampling or Sampling()
    sent = [_without(message, [AS_RECEIVED]) if AS_RECEIVED in message else message for message in messages]
    if settings.prompt_cache:
        # The opening is shared by every trial, and the last message is where the next turn starts from.
        for place in {0, len(sent) - 1}:
            part = {"type": "text", "text": sent[place]["content"], "cache_control": {"type": "ephemeral"}}
            sent[place] = sent[place] | {"content": [part]}
    request = {
        "model": settings.name,
        "messages": sent,
        "tools": [tool.wire for tool in tools] or None,
        "max_tokens": settings.output_cap,
        "temperature": settings.temperature if sampling.temperature is None else sampling.temperature,
        "top_p": settings.top_p,
        "seed": sampling.seed,
        "logprobs": settings.logprobs or sampling.logprobs or None,
    }
    return settings.extra | {name: value for name, value in request.items() if value is not None}


class Dialect:
    """The rewrites that an endpoint's refusals have called for. None changes a request's meaning."""

    def __init__(self) -> None:
        self._learned: dict[str, Callable[[Request], Request]] = {}

    def apply(self, request: Request) -> Request:
        for rewrite in self._learned.values():
            request = rewrite(request)
        return request

    def learn(self, refusal: str, request: Request) -> str | None:
        """Adopt a rewrite that answers the refusal and changes this request. Return its name, or None."""
        for name, (complaint, rewrite) in _REWRITES.items():
            if re.search(complaint, refusal, re.IGNORECASE) and rewrite(request) != request:
                self._learned[name] = rewrite
                return name
        return None


def _without(holder: dict[str, Json], names: Sequence[str]) -> dict[str, Json]:
    return {name: value for name, value in holder.items() if name not in names}


def _rename_cap(request: Request) -> Request:
    return {"max_completion_tokens" if name == "max_tokens" else name: v for name, v in request.items()}


def _drop_reasoning(request: Request) -> Request:
    return request | {"messages": [_without(message, REASONING_FIELDS) for message in request["messages"]]}


def _shorten_ids(request: Request) -> Request:
    def short(call_id: str) -> str:
        fits = re.fullmatch(r"[A-Za-z0-9]{9}", call_id)
        return call_id if fits else hashlib.sha256(call_id.encode()).hexdigest()[:9]

    def rewritten(message: Message) -> Message:
        if "tool_call_id" in message:
            return message | {"tool_call_id": short(message["tool_call_id"])}
        calls = [call | {"id": short(call["id"])} for call in message.get("tool_calls", [])]
        return message | {"tool_calls": calls} if calls else message

    return request | {"messages": [rewritten(message) for message in request["messages"]]}


def _alternate_roles(request: Request) -> Request:
    merged: list[Message] = []
    for message in request["messages"]:
        if message["role"] == "user" and merged and merged[-1]["role"] in ("user", "tool"):
            merged[-1] = merged[-1] | {"content": f"{_text(merged[-1])}\n\n{_text(message)}"}
        else:
            merged.append(message)
    return request | {"messages": merged}


def _text(message: Message) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


_REWRITES: dict[str, tuple[str, Callable[[Request], Request]]] = {
    "renamed_output_cap": (r"(use|instead).{0,20}max_completion_tokens", _rename_cap),
    "dropped_logprobs": (r"logprobs", lambda request: _without(request, ["logprobs"])),
    "dropped_seed": (r"\bseed\b", lambda request: _without(request, ["seed"])),
    "dropped_reasoning": (
        r"(forbidden|not permitted|unknown|unrecogni).{0,200}reasoning"
        r"|reasoning.{0,200}(forbidden|not permitted|unsupported)",
        _drop_reasoning,
    ),
    "shortened_call_ids": (r"tool.call.id.{0,200}\b9\b", _shorten_ids),
    "merged_user_messages": (r"must alternate|unexpected role|expected last role", _alternate_roles),
}


def read_choice(body: Json, usage: Usage, settings: ModelSettings, offered_tools: bool) -> Reply:
    """Return the first choice as a Reply. Raises RequestFailed, or a built-in error for a bad shape."""
    _raise_inner_error(body.get("error"))
    choice = body["choices"][0]
    _raise_inner_error(choice.get("error"))
    message, ending = choice["message"], choice.get("finish_reason")
    if ending == "error":
        raise RequestFailed(None, "the reply ended in an error")
    # Some servers say `stop` or `tool_calls` of a reply that the cap cut short.
    truncated = ending == "length" or usage.output_tokens == settings.output_cap
    policy = "recover" if settings.recover_calls else "flag"
    reply = read_reply(message, usage, truncated=truncated, text_calls=policy if offered_tools else "ignore")
    if ending == "content_filter":
        reply.anomalies.append("content_filter")
    if host := body.get("provider"):
        reply.message.setdefault(AS_RECEIVED, {})["provider"] = host
    return replace(reply, logprobs=_logprobs(choice.get("logprobs")))


def _raise_inner_error(error: Json) -> None:
    """Raise RequestFailed for an error inside an HTTP 200 response."""
    if error and (not isinstance(error, dict) or any(error.values())):
        code = str(error.get("code")) if isinstance(error, dict) else ""
        raise RequestFailed(int(code) if re.fullmatch("[45][0-9][0-9]", code) else 502, str(error))


def reported_cost(usage: Json) -> float | None:
    """Return the cost that a gateway reports, or None. They report 0 for a model with no price."""
    cost = usage.get("cost") if isinstance(usage, dict) else None
    return cost if isinstance(cost, int | float) and 0 < cost < math.inf else None


def _logprobs(given: Json) -> list[float] | None:
    try:
        return [float(token["logprob"]) for token in given["content"]] or None
    except (LookupError, TypeError, ValueError):
        return None
