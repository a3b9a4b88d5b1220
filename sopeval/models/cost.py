"""Price replies, and log every request to the run's spend file."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from sopeval.core.records import Message, Usage
from sopeval.core.store.spend import Event
from sopeval.core.tools import ToolSpec
from sopeval.models.base import Model, ModelSettings, Prices, Reply, Sampling


def cost_of(usage: Usage, prices: Prices, cache_writes: int = 0) -> float | None:
    """Return the cost in USD, or None with no token counts. Cache reads and writes are part of the input."""
    if usage.input_tokens is None or usage.output_tokens is None:
        return None
    cached = usage.cached_tokens or 0
    return (
        max(0, usage.input_tokens - cached - cache_writes) * prices.input
        + cached * (prices.input if prices.cached_input is None else prices.cached_input)
        + cache_writes * (prices.input if prices.cache_write is None else prices.cache_write)
        + usage.output_tokens * prices.output
    ) / 1e6


@dataclass(frozen=True)
class Meter:
    settings: ModelSettings
    note: Callable[[Event], None] = lambda _: None
    list_prices: Prices | None = None

    def sent(self) -> None:
        self.note({"model": self.settings.label, "event": "sent"})

    def failed(self, status: int | None) -> None:
        self.note({"model": self.settings.label, "event": "refused" if status else "lost", "status": status})

    def replied(self, usage: Usage, reported: float | None, cache_writes: int = 0) -> float | None:
        """Log a reply and return its cost: by the user's prices, else as reported, else by list prices."""
        prices = self.settings.prices or (self.list_prices if reported is None else None)
        priced = cost_of(usage, prices, cache_writes) if prices else None
        cost = reported if priced is None else priced
        self.note({"model": self.settings.label, "event": "reply", **vars(usage), "cost_usd": cost})
        return cost


class Metered(Model):
    """A model that runs in this process, metered like one behind an API."""

    def __init__(self, model: Model, meter: Meter) -> None:
        self.scripted, self.max_concurrency = model.scripted, model.max_concurrency
        self._model = model
        self._meter = meter

    def for_domain(self, name: str) -> Model:
        return Metered(self._model.for_domain(name), self._meter)

    async def start(self) -> None:
        await self._model.start()

    async def complete(
        self, messages: Sequence[Message], tools: Sequence[ToolSpec], sampling: Sampling | None = None
    ) -> Reply:
        return self._metered(await self._model.complete(messages, tools, sampling))

    async def try_once(self, messages: Sequence[Message], tools: Sequence[ToolSpec]) -> Reply | None:
        reply = await self._model.try_once(messages, tools)
        return reply and self._metered(reply)

    def _metered(self, reply: Reply) -> Reply:
        self._meter.sent()
        cost = self._meter.replied(reply.usage, reply.cost_usd)
        return reply if cost is None else replace(reply, cost_usd=cost)

    async def close(self) -> None:
        await self._model.close()
