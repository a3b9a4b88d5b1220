"""Read a tool's result: its value and the call's outcome, alike for trials, `serve` and logs."""

import json
import re
from contextlib import suppress
from typing import Literal

from sopeval.core.values import Json, normalize_name, structure

CallOutcome = Literal["succeeded", "failed", "unknown"]

_MCP_FIELDS = frozenset(
    {"content", "isError", "is_error", "structuredContent", "structured_content", "_meta", "meta"}
)
# What a reply says of the call itself. Any other field is data.
_MESSAGES = frozenset({"error", "errors", "message", "error_message", "msg", "reason", "detail", "details"})
_REPLY_FIELDS = _MESSAGES | {"status", "success", "ok", "code", "error_code", "status_code", "data", "result"}
_MAY_HAVE_FAILED = re.compile(
    r"rror|RROR|xception|[Ff]ail|FAIL|uccess|\bok\b|status_?[Cc]ode|raceback|ime(?:d |)out|atal"
)
_FAILURE = re.compile(
    r"[\W_]{0,4}(?:(?i:(?:(?:an|tool|api|mcp|http|server|internal|unexpected|tool_use)[ _]){0,3}"
    r"error\b(?![ -](?:rates?|counts?|budgets?|logs?|free)\b)"
    r"|traceback \(most recent|exception:|fatal:|fail(?:ed|ure):|failed to "
    r"|(?:the )?(?:tool call|tool|call|request|operation|connection) (?:failed|timed out)|timed out|timeout:)"
    r"|[\w.]{1,80}(?:Error|Exception)[:(])"
)
_NO_REPLY = re.compile(
    r"timed? ?-?out|deadline[ _]exceeded|connection (?:was )?(?:reset|closed|lost|aborted)", re.IGNORECASE
)


def result_value(text: str) -> Json:
    """Return the result that a tool message spells. Only a list, an object or null is more than text."""
    nested = structure(text) if text[:1] in ("{", "[") else None
    return {'""': "", "null": None}.get(text, text) if nested is None else nested


def payload(value: Json, *, keep_list: bool = False) -> Json:
    """Return the value inside a result's wrappers: JSON as text, MCP's envelope and a one-row list."""
    while (inner := _inside(value, keep_list)) is not value:
        value = inner
    return value


def _inside(value: Json, keep_list: bool) -> Json:
    """Return what one wrapper holds, or the value itself if it is none."""
    if isinstance(value, str):
        start = value.lstrip()[:1]
        if start == '"':
            with suppress(ValueError):
                return json.loads(value)
        return nested if start in ("{", "[") and (nested := structure(value)) is not None else value
    if isinstance(value, dict):
        if not (isinstance(value.get("content"), list) and value.keys() <= _MCP_FIELDS):
            return value
        structured = value.get("structuredContent") or value.get("structured_content")
        return structured or (value["content"] if _are_text_blocks(value["content"]) else value)
    if isinstance(value, list) and _are_text_blocks(value):
        return value[0]["text"] if len(value) == 1 else [block["text"] for block in value]
    return value[0] if isinstance(value, list) and len(value) == 1 and not keep_list else value


def _are_text_blocks(items: list[Json]) -> bool:
    return bool(items) and all(isinstance(b, dict) and b.get("type") == "text" and "text" in b for b in items)


def call_outcome(text: str | None, *, is_marked: bool = False) -> CallOutcome:
    """Return a call's outcome from its reply, which is None if none came.

    `is_marked` is true where the protocol or the log marks the reply as an error. A failure that speaks of a
    timeout is unknown, since the tool may have acted.
    """
    if text is None:
        return "failed" if is_marked else "unknown"
    if is_marked:
        outcome: CallOutcome = "failed"
    else:
        outcome = _reported(text) if _MAY_HAVE_FAILED.search(text) else "succeeded"
    return "unknown" if outcome == "failed" and _NO_REPLY.search(text) else outcome


def _reported(value: Json, *, is_row: bool = False) -> CallOutcome:
    """Return the outcome that a result states, at any of its wrappers."""
    if isinstance(value, dict) and (outcome := _stated_in(value, is_row)) != "succeeded":
        return outcome
    if isinstance(value, dict) and len(value) == 1 and value.keys() <= {"result", "output", "response"}:
        return _reported(next(iter(value.values())))
    if (inner := _inside(value, keep_list=False)) is not value:
        return _reported(inner, is_row=isinstance(value, list) and not _are_text_blocks(value))
    return (
        "failed" if isinstance(value, str) and not is_row and _FAILURE.match(value.lstrip()) else "succeeded"
    )


def _stated_in(reply: dict[str, Json], is_row: bool) -> CallOutcome:
    """Return the outcome that an object's own fields state. A record's status may be about the record."""
    fields = {normalize_name(name): value for name, value in reply.items()}
    is_reply = fields.keys() <= _REPLY_FIELDS
    if is_row and not is_reply:
        return "succeeded"
    error, code = fields.get("error"), fields.get("statuscode", fields.get("status_code"))
    status = str(fields.get("status")).casefold()
    if (
        (error and str(error).casefold() not in ("none", "null", "false"))
        or fields.get("iserror", fields.get("is_error")) is True
        or fields.get("success", fields.get("ok")) is False
        or (isinstance(code, int) and code >= 400 and (is_reply or "body" in fields))
        or (is_reply and fields.get("errors") and not fields.get("data"))
        or (is_reply and status in ("error", "failed", "failure", "fail") and len(fields) > 1)
        or (status == "error" and (is_reply or not _MESSAGES.isdisjoint(fields)))
    ):
        return "failed"
    return "unknown" if status == "error" else "succeeded"
