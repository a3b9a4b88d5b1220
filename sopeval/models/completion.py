"""Read the body of a chat completion."""

import math
import re
from dataclasses import replace

from sopeval.models.base import ModelSettings, Reply
from sopeval.models.failures import RequestFailed
from sopeval.models.wire import AS_RECEIVED, read_reply
from sopeval.records import Usage
from sopeval.values import Json


def read_choice(body: Json, usage: Usage, settings: ModelSettings, offered_tools: bool) -> Reply:
    """Raises RequestFailed for an error in the body, and whatever a body of the wrong shape causes."""
    _raise_inner_error(body.get("error"))
    choice = body["choices"][0]
    _raise_inner_error(choice.get("error"))
    message, ending = choice["message"], choice.get("finish_reason")
    if ending == "error":
        raise RequestFailed(None, "the reply ended in an error")
    # Some servers say `stop` or `tool_calls` of a reply that the cap cut short.
    at_cap = usage.output_tokens == settings.output_cap
    text_calls = "recover" if settings.recover_calls else "flag"
    reply = read_reply(
        message,
        usage,
        truncated=ending == "length" or at_cap,
        text_calls=text_calls if offered_tools else "ignore",
    )
    if ending == "content_filter":
        reply.oddities.append("content_filter")
    if host := body.get("provider"):
        reply.message.setdefault(AS_RECEIVED, {})["provider"] = host
    return replace(reply, logprobs=logprobs) if (logprobs := _logprobs(choice.get("logprobs"))) else reply


def _raise_inner_error(error: Json) -> None:
    """An error inside a reply whose own status was 200."""
    if error and (not isinstance(error, dict) or any(error.values())):
        code = str(error.get("code")) if isinstance(error, dict) else ""
        raise RequestFailed(int(code) if re.fullmatch("[45][0-9][0-9]", code) else 502, str(error))


def reported_cost(usage: Json) -> float | None:
    """Gateways report 0 for a model that they have no price for, so 0 is unknown."""
    cost = usage.get("cost") if isinstance(usage, dict) else None
    return cost if isinstance(cost, int | float) and 0 < cost < math.inf else None


def _logprobs(given: Json) -> list[float] | None:
    try:
        return [float(token["logprob"]) for token in given["content"]] if given else None
    except (LookupError, TypeError, ValueError):
        return None
