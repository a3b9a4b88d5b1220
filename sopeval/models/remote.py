"""What models behind an HTTP API share: the request, the retries, and the meaning of each failure."""

import asyncio
import os
import random
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

from sopeval.models.base import (
    ContextOverflow,
    Model,
    ModelError,
    ModelSettings,
    ModelUnusable,
    Reply,
    Sampling,
)
from sopeval.models.meter import Meter
from sopeval.models.wire import read_reply, read_usage
from sopeval.records import Message
from sopeval.tools.tool import ToolSpec
from sopeval.values import Json

_ATTEMPTS = 4
_OVERFLOW = re.compile(r"context[ _](length|size|window)|maximum context|prompt is too long", re.IGNORECASE)
_SECRET_NAME = re.compile(r"KEY|TOKEN|SECRET|PASSWORD", re.IGNORECASE)


class RequestFailed(Exception):
    """One attempt failed. `status` is None where no HTTP reply came."""

    def __init__(self, status: int | None, detail: str) -> None:
        super().__init__(status, detail)
        self.status = status
        self.detail = detail


class RemoteModel(Model):
    def __init__(self, settings: ModelSettings) -> None:
        self.settings = settings
        self.meter = Meter(settings)
        self._has_answered = False

    async def send(self, request: dict[str, Json]) -> Mapping[str, Json]:
        """Make one attempt and return the reply's body, or raise RequestFailed."""
        raise NotImplementedError

    async def complete(
        self, messages: Sequence[Message], tools: Sequence[ToolSpec], sampling: Sampling | None = None
    ) -> Reply:
        request = {"model": self.settings.name, "messages": messages, "max_tokens": self.settings.output_cap}
        if tools:
            request["tools"] = [tool.wire for tool in tools]
        if self.settings.temperature is not None:
            request["temperature"] = self.settings.temperature
        if self.settings.logprobs:
            request["logprobs"] = True
        if sampling:
            asked = {
                "temperature": sampling.temperature,
                "seed": sampling.seed,
                "logprobs": sampling.logprobs or None,
            }
            request |= {name: value for name, value in asked.items() if value is not None}
        began = time.perf_counter()
        for attempt in range(1, _ATTEMPTS + 1):
            waited = time.perf_counter() - began
            self.meter.sent()
            try:
                reply = _read_body(await self.send(request))
            except RequestFailed as failure:
                self.meter.failed(failure.status)
                self._raise_unless_passing(failure, last=attempt == _ATTEMPTS)
                await asyncio.sleep(2**attempt * random.uniform(0.15, 0.3))
            else:
                break
        self._has_answered = True
        return replace(reply, waited_s=waited, cost_usd=self.meter.replied(reply.usage, reply.cost_usd))

    def _raise_unless_passing(self, failure: RequestFailed, *, last: bool) -> None:
        name, status, detail = self.settings.name, failure.status, self.redact(failure.detail)[:300]
        if status in (400, 413, 422) and _OVERFLOW.search(detail):
            raise ContextOverflow(detail)
        if status in (401, 402, 403):
            variable = self.settings.api_key_env or "the provider's key variable"
            raise ModelUnusable(
                f"{name}: access refused (HTTP {status}: {detail}). Set a valid key in {variable}."
            )
        if status == 404:
            raise ModelUnusable(f"{name}: not found (HTTP 404: {detail}). Check --model and --base-url.")
        if last and status is None and not self._has_answered:
            raise ModelUnusable(f"{name}: no reply ({detail}). Check that the endpoint is up and reachable.")
        if last or (status is not None and 400 <= status < 500 and status not in (408, 409, 429)):
            raise ModelError(f"HTTP {status}: {detail}" if status else detail)

    def redact(self, text: str) -> str:
        """Providers echo keys in their errors."""
        for name, value in os.environ.items():
            if len(value) >= 6 and (_SECRET_NAME.search(name) or name == self.settings.api_key_env):
                text = text.replace(value, "[redacted]")
        return " ".join(text.split())


def _read_body(body: Mapping[str, Json]) -> Reply:
    try:
        choice = body["choices"][0]
        cut = choice.get("finish_reason") == "length"
        reply = read_reply(choice["message"], read_usage(body.get("usage")), truncated=cut)
        tokens = [t["logprob"] for t in (choice.get("logprobs") or {}).get("content") or []]
        return replace(reply, logprobs=tokens or None, cost_usd=(body.get("usage") or {}).get("cost"))
    except (KeyError, IndexError, TypeError, AttributeError, ValueError):
        raise RequestFailed(None, f"not a chat completion: {body}") from None
