"""Classify a failed request: retry it, fail the trial, or stop the model."""

import math
import re
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime

from sopeval.models.base import ContextOverflow, ModelError, ModelSettings, ModelUnusable

LONGEST_WAIT_S = 900
_OVERFLOW = re.compile(
    r"context[ _]?(length|size|window|limit)|maximum (context|model length)|(prompt|input) is too long"
    r"|too many input tokens|exceeds the maximum number of tokens",
    re.IGNORECASE,
)
_NO_CREDIT = re.compile(r"insufficient[ _](quota|credits|balance)|balance is too low", re.IGNORECASE)
_DAILY = re.compile(r"per[ -]?day|daily", re.IGNORECASE)
_NO_CREDENTIALS = re.compile(r"(locate|find|no|missing|default) credentials|api key not valid", re.IGNORECASE)
_NO_MODEL = re.compile(r"model_not_found|invalid model|not a valid model|model identifier is", re.IGNORECASE)
_NO_TOOLS = re.compile(r"not support tool|tool[ -]call-parser|requires --jinja", re.IGNORECASE)
_MODERATED = re.compile(r"moderation|flagged", re.IGNORECASE)


class RequestFailed(Exception):
    """One attempt failed. `status` is None where no HTTP error came: a stall, a reset, or a broken reply."""

    def __init__(self, status: int | None, detail: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(status, detail)
        self.status = status
        self.detail = detail
        self.retry_after = _retry_after({name.lower(): value for name, value in (headers or {}).items()})

    def __str__(self) -> str:
        detail = " ".join(self.detail.split())[:300]
        return f"HTTP {self.status}: {detail}" if self.status else detail

    @property
    def is_refusal(self) -> bool:
        """True if the endpoint found the request itself invalid."""
        return self.status in (400, 413, 422)

    @property
    def may_be_dialect(self) -> bool:
        """True if a rewritten request might pass. OpenAI refuses `logprobs` with a 403."""
        return (self.is_refusal or self.status == 403) and not _OVERFLOW.search(self.detail)

    @property
    def is_overload(self) -> bool:
        return self.status in (429, 503, 529)


def fatal_error(failure: RequestFailed, settings: ModelSettings, has_answered: bool) -> Exception | None:
    """Return the exception to raise for a failure, or None if a retry may succeed."""
    status, detail, wait = failure.status, failure.detail, failure.retry_after

    def stop(cause: str, fix: str) -> ModelUnusable:
        return ModelUnusable(f"{settings.label}: {cause} ({failure}). {fix}")

    if status is None:
        return None
    if (
        (status < 500 and _NO_CREDIT.search(detail))
        or (wait is None and (status == 402 or (status == 429 and _DAILY.search(detail))))
        or (wait or 0) > LONGEST_WAIT_S
    ):
        return stop("the quota is used up", "Add credit or wait, then run again to resume.")
    if failure.is_refusal and _OVERFLOW.search(detail):
        return ContextOverflow(str(failure))
    # This is litellm's own complaint, under any status.
    unsigned = not has_answered and _NO_CREDENTIALS.search(detail)
    if unsigned or (status in (401, 403) and not _MODERATED.search(detail)):
        variable = settings.api_key_env or "the provider's key variable"
        return stop("access refused", f"Set a valid key in {variable}.")
    if not has_answered:
        if _NO_TOOLS.search(detail):
            return stop("it cannot call tools", "Switch on the server's tool calling, or use another model.")
        if status in (404, 405) or _NO_MODEL.search(detail):
            return stop("not found", "Check --model and --base-url.")
        if failure.is_refusal and "temperature" in detail.lower():
            return stop("it refuses this temperature", "Pass --temperature unset.")
    # A model that has answered and is now "not found" is being reloaded or moved.
    transient = status >= 500 or status in (402, 404, 408, 409, 425, 429)
    return None if transient else ModelError(str(failure))


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        if name not in headers:
            continue
        try:
            seconds = float(headers[name]) * unit
        except ValueError:
            try:
                seconds = parsedate_to_datetime(headers[name]).timestamp() - time.time()
            except (ValueError, OverflowError):
                continue
        if not math.isnan(seconds):
            return max(0.0, seconds)
    return None
