"""How many requests one model may have open, and how fast they may start."""

import asyncio
import math
import time
from collections import deque

_CUT = 0.7
_GROWTH = 0.1  # for each reply, so a tenth for each round trip


class Throttle:
    """The limit falls when the endpoint says it is overloaded, and climbs back as replies come."""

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
        """Wait for a turn. `tokens` is an estimate, which `replied` corrects."""
        if self._waiting or self._open + 1 > self.limit:
            self._waiting.append(turn := asyncio.get_running_loop().create_future())
            self._admit()
            try:
                await turn
            except asyncio.CancelledError:
                if not turn.cancelled():
                    self.leave()
                raise
        else:
            self._open += 1
        if self._request_gap or self._token_gap:
            try:
                await self._pace(tokens)
            except asyncio.CancelledError:
                self.leave()
                raise

    def leave(self) -> None:
        self._open -= 1
        self._admit()

    def replied(self, tokens_over_estimate: int) -> None:
        self.limit += max(_GROWTH, 1 / self.limit)
        self._replied_since_cut = True
        self._next_token += tokens_over_estimate * self._token_gap

    def overloaded(self, sent_at: float) -> None:
        # One cut answers every request that was open at the time. An outage is no sign of too many.
        if sent_at > self._cut_at and self._replied_since_cut:
            self.limit = max(1.0, min(self.limit, self._open) * _CUT)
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
