"""Decide whether one more trial fits under `--max-cost`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from enum import Enum, auto

from sopeval.core.records import Trial
from sopeval.core.store.spend import Spend
from sopeval.runner.progress import RunState

_MARGIN = 2  # a trial in progress may prove dearer than any so far


class Decision(Enum):
    START = auto()
    WAIT = auto()
    """Ask again when a trial in progress has ended."""
    SPENT = auto()
    UNPRICED = auto()


class Budget:
    """A trial that has started is let finish, as cutting it short would waste what it has cost.

    So room is set aside for each before it starts, by the dearest trial of its model so far.
    """

    def __init__(self, limit: float | None, state: RunState, paid: Mapping[str, Sequence[str]]) -> None:
        """`paid` holds, for each queue, the labels of the models that its trials pay for."""
        self._limit = limit
        self._state = state
        self._paid = paid
        self._ended: Counter[str] = Counter()
        self._replies_before = {label: spend.replies for label, spend in state.spend_by_model.items()}

    def ask(self, label: str) -> Decision:
        if self._limit is None or not self._paid[label]:
            return Decision.START
        queues, queue = self._state.queues, self._state.queues[label]
        # Concurrency doubles with each round, so that the estimate has seen more trials than it stands for.
        if queue.running > self._ended[label] or (queue.running and queue.max_trial_cost is None):
            return Decision.WAIT
        if self._ended[label] and self.unpriced(label):
            return Decision.UNPRICED
        spent = sum(_mean(spend) * spend.replies for spend in self._state.spend_by_model.values())
        running = [each for name, each in queues.items() if each.running and self._paid.get(name)]
        set_aside = _MARGIN * sum(each.running * (each.max_trial_cost or 0) for each in running)
        if spent < self._limit and spent + set_aside + (queue.max_trial_cost or 0) <= self._limit:
            return Decision.START
        return Decision.WAIT if running else Decision.SPENT

    def unpriced(self, label: str) -> list[str]:
        """The queue's models that have replied under this command, and never with a price."""
        spends = {name: self._spend(name) for name in self._paid[label]}
        return [n for n, s in spends.items() if not s.priced and s.replies > self._replies_before.get(n, 0)]

    def count(self, trial: Trial) -> None:
        self._ended[trial.model] += 1
        if self._limit is None or trial.status == "error":
            return
        cost = trial.cost_usd
        if cost is None:
            cost = trial.turns * max(
                (_mean(self._spend(name)) for name in self._paid[trial.model]), default=0
            )
        if cost or trial.cost_usd is not None:
            queue = self._state.queues[trial.model]
            queue.max_trial_cost = max(queue.max_trial_cost or 0.0, cost)

    def _spend(self, label: str) -> Spend:
        return self._state.spend_by_model.get(label, Spend())


def _mean(spend: Spend) -> float:
    """What a reply costs. It stands in for the replies that came with no count of tokens."""
    return spend.known_usd / spend.priced if spend.priced else 0.0
