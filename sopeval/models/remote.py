"""The base of the HTTP clients: throttle, meter and retry each request, and test that tools work."""

import asyncio
import math
import random
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from pydantic_core import to_json

from sopeval.core.records import Message
from sopeval.core.secrets import Redactor
from sopeval.core.tools import ToolSpec
from sopeval.core.values import Json
from sopeval.models.base import (
    CHARACTERS_PER_TOKEN,
    ContextOverflow,
    Model,
    ModelError,
    ModelSettings,
    ModelUnusable,
    Reply,
    Sampling,
)
from sopeval.models.chat_completions import Dialect, Request, read_choice, reported_cost, write_request
from sopeval.models.cost import Meter
from sopeval.models.errors import RequestFailed, fatal_error
from sopeval.models.replies import decode, read_usage

TOOL = "check_connection"
FIRST_WAIT_S = 0.25
_LONGEST_BACKOFF_S = 20
_ATTEMPTS = 8
_ATTEMPTS_BEFORE_ANY_REPLY = 4
_ATTEMPTS_WHEN_TOLD_TO_WAIT = 40
_THROTTLE_CUT = 0.7
_THROTTLE_GROWTH = 0.1  # for each reply, so a tenth for each round trip


@dataclass(frozen=True)
class Response:
    body: str
    """In the chat-completions format."""
    cost_usd: float | None = None
    anomalies: list[str] = field(default_factory=list)


class _SizedMessage(dict[str, Json]):
    """An assistant message with the size of its request, so that a shrinking context can be detected."""

    __slots__ = ("input_tokens", "place")
    input_tokens: int
    place: int


class Throttle:
    """Limits a model's open requests and their rate. The limit falls on overload, and grows with replies."""

    def __init__(
        self, requests_per_minute: float | None = None, tokens_per_minute: float | None = None
    ) -> None:
        self.limit = math.inf
        self._open = 0
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._cut_at = 0.0
        self._replied_since_cut = True
        self._request_gap = 60 / requests_per_minute if requests_per_minute else 0.0
        self._token_gap = 60 / tokens_per_minute if tokens_per_minute else 0.0
        self._next_request = self._next_token = 0.0
        self._pacing = asyncio.Lock()

    async def enter(self, tokens: int) -> None:
        """Wait until a request may start. `tokens` is an estimate, which `replied` corrects."""
        self._waiting.append(turn := asyncio.get_running_loop().create_future())
        self._admit()
        try:
            await turn
            if self._request_gap or self._token_gap:
                await self._pace(tokens)
        except asyncio.CancelledError:
            if not turn.cancelled():
                self.leave()
            raise

    def leave(self) -> None:
        self._open -= 1
        self._admit()

    def replied(self, tokens_over_estimate: int) -> None:
        self.limit += max(_THROTTLE_GROWTH, 1 / self.limit)
        self._replied_since_cut = True
        self._next_token += tokens_over_estimate * self._token_gap

    def overloaded(self, sent_at: float) -> None:
        # One cut answers every request that was open at the time. An outage is no sign of too many.
        if sent_at > self._cut_at and self._replied_since_cut:
            self.limit = max(1.0, min(self.limit, self._open) * _THROTTLE_CUT)
            self._cut_at, self._replied_since_cut = time.monotonic(), False

    def _admit(self) -> None:
        while self._waiting and self._open + 1 <= self.limit:
            if not (turn := self._waiting.popleft()).cancelled():
                self._open += 1
                turn.set_result(None)

    async def _pace(self, tokens: int) -> None:
        async with self._pacing:
            while (wait := max(self._next_request, self._next_token) - (now := time.monotonic())) > 0:
                await asyncio.sleep(wait)
            self._next_request = now + self._request_gap
            self._next_token = now + tokens * self._token_gap


class RemoteModel(Model):
    def __init__(self, settings: ModelSettings) -> None:
        self.settings = settings
        self.meter = Meter(settings)
        self.throttle = Throttle(settings.requests_per_minute, settings.tokens_per_minute)
        self._dialect = Dialect()
        self._redact = Redactor(settings.api_key_env)
        self._has_answered = False
        self._failing_since: float | None = None
        self._stopped = asyncio.Event()
        self._why_stopped = ""

    async def send(self, request: Request) -> Response:
        """Make one attempt, or raise RequestFailed."""
        raise NotImplementedError

    async def complete(
        self, messages: Sequence[Message], tools: Sequence[ToolSpec], sampling: Sampling | None = None
    ) -> Reply:
        began = time.monotonic()
        asked = write_request(self.settings, messages, tools, sampling)
        estimate = len(to_json(asked)) // CHARACTERS_PER_TOKEN if self.settings.tokens_per_minute else 0
        rewrites: list[str] = []
        failures = 0
        while True:
            await self.throttle.enter(estimate)
            sent_at, request = time.monotonic(), self._dialect.apply(asked)
            try:
                reply = await self._attempt(request, sent_at, estimate)
            except RequestFailed as failure:
                if failure.may_be_dialect and (rewrite := self._dialect.learn(failure.detail, request)):
                    rewrites.append(rewrite)
                    continue
                failures += 1
                await self._wait_or_raise(failure, failures, sent_at - began)
            else:
                reply.anomalies.extend(rewrites)
                return replace(reply, message=_with_size(reply, messages), waited_s=sent_at - began)

    async def try_once(self, messages: Sequence[Message], tools: Sequence[ToolSpec]) -> Reply | None:
        """Send a request with no retry. Return None if it fails, or raise ModelUnusable."""
        await self.throttle.enter(0)
        request = write_request(self.settings, messages, tools, None)
        try:
            return await self._attempt(request, time.monotonic(), 0)
        except RequestFailed as failure:
            if isinstance(problem := fatal_error(failure, self.settings, self._has_answered), ModelUnusable):
                raise problem from None
            await asyncio.sleep(failure.retry_after or 0)
            return None

    async def _attempt(self, request: Request, sent_at: float, estimate: int) -> Reply:
        try:
            if self._stopped.is_set():
                raise ModelUnusable(self._why_stopped)
            self.meter.sent()
            try:
                async with asyncio.timeout(self.settings.request_timeout):
                    response = await self.send(request)
            except TimeoutError:
                raise RequestFailed(None, f"no reply in {self.settings.request_timeout:g} s") from None
            reply = self._read(response, offered_tools="tools" in request)
        except RequestFailed as failure:
            failure.detail = self._redact.error(failure.detail)
            self.meter.failed(failure.status)
            if failure.is_overload:
                self.throttle.overloaded(sent_at)
            raise
        else:
            self._has_answered, self._failing_since = True, None
            used = (reply.usage.input_tokens or estimate) + (reply.usage.output_tokens or 0)
            self.throttle.replied(used - estimate)
            return reply
        finally:
            self.throttle.leave()

    async def _wait_or_raise(self, failure: RequestFailed, failures: int, waited_s: float) -> None:
        problem = fatal_error(failure, self.settings, self._has_answered) or self._give_up(failure, failures)
        if isinstance(problem, ContextOverflow):
            problem.waited_s = waited_s
        if isinstance(problem, ModelUnusable) and not self._stopped.is_set():
            self._why_stopped = str(problem)
            self._stopped.set()
        if problem:
            raise problem from None
        backoff = min(_LONGEST_BACKOFF_S, FIRST_WAIT_S * 2 ** (failures - 1)) * random.uniform(0.5, 1)
        # Jitter, so that the requests which were told one time do not all come back together.
        wait = max(backoff, (failure.retry_after or 0) * random.uniform(1, 1.1))
        with suppress(TimeoutError):
            await asyncio.wait_for(self._stopped.wait(), wait)

    def _give_up(self, failure: RequestFailed, failures: int) -> ModelError | None:
        now, label = time.monotonic(), self.settings.label
        if self._failing_since is None:
            self._failing_since = now + (failure.retry_after or 0)  # a wait that was asked for is no outage
        if failures > 2 and now - self._failing_since > self.settings.patience:
            return ModelUnusable(
                f"{label}: every request has failed for {self.settings.patience:g} s ({failure}). "
                "Check the endpoint, then run again to resume."
            )
        if failure.status == 429 or failure.retry_after is not None:
            most = _ATTEMPTS_WHEN_TOLD_TO_WAIT
        else:
            most = _ATTEMPTS if self._has_answered else _ATTEMPTS_BEFORE_ANY_REPLY
        if failures < most:
            return None
        if failure.status is None and not self._has_answered:
            return ModelUnusable(
                f"{label}: no reply ({failure}). Check that the endpoint is up and reachable."
            )
        return ModelError(str(failure))

    def _read(self, response: Response, offered_tools: bool) -> Reply:
        text = self._redact.reply(response.body)
        try:
            body = decode(text)
            usage, cache_writes = read_usage(body.get("usage"))
        except (ValueError, AttributeError):
            raise RequestFailed(None, f"not a chat completion: {text}") from None
        reported = reported_cost(body.get("usage")) or response.cost_usd
        try:
            reply = read_choice(body, usage, self.settings, offered_tools)
        except (RequestFailed, LookupError, TypeError, AttributeError, ValueError) as problem:
            if usage.input_tokens:  # it is of no use, but it is billed
                self.meter.replied(usage, reported, cache_writes)
            if isinstance(problem, RequestFailed):
                raise
            raise RequestFailed(None, f"not a chat completion: {text}") from None
        reply.anomalies.extend(response.anomalies)
        return replace(reply, cost_usd=self.meter.replied(usage, reported, cache_writes))


def _with_size(reply: Reply, messages: Sequence[Message]) -> Message:
    """Return the reply's message, flagging a fall in input tokens: Ollama truncates a context silently."""
    if (tokens := reply.usage.input_tokens) is None:
        return reply.message
    for place in range(len(messages) - 1, -1, -1):
        if isinstance(earlier := messages[place], _SizedMessage):
            if earlier.place == place and tokens < 0.9 * earlier.input_tokens:
                reply.anomalies.append("context_shrank")
            break
    turn = _SizedMessage(reply.message)
    turn.input_tokens, turn.place = tokens, len(messages)
    return turn


async def tool_call_warning(model: RemoteModel) -> str | None:
    """Ask the model for one test call. Return a warning if it makes none."""
    spec = ToolSpec(
        name=TOOL,
        description="Confirm that tools work.",
        parameters={"type": "object", "properties": {"word": {"type": "string"}}, "required": ["word"]},
    )
    messages = [
        {"role": "system", "content": "Use the tools provided."},
        {"role": "user", "content": f'Call {TOOL} with the word "ready".'},
    ]
    reply = await model.try_once(messages, [spec])
    # A failure says nothing of tools, and the trials will meet it too if it lasts.
    if reply is None or reply.calls:
        return None
    if "unparsed_tool_call" in reply.anomalies:
        cause = "wrote its test call as text. Mend the server's tool parser, or set `recover_calls`"
    elif reply.truncated:
        cause = "ran out of tokens in a test call. Raise --max-tokens"
    else:
        cause = "called no tool in a test call. Check that the model and its server support tools"
    return f"Warning: {model.settings.label} {cause}. The run goes on; Ctrl-C stops it."
