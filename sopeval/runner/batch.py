"""Run a plan's outstanding trials into a run folder, within the limits on concurrency and cost."""

import asyncio
import importlib.util
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

from sopeval.core.errors import UsageError
from sopeval.core.records import Trial, TrialKey
from sopeval.core.store.spend import Spend
from sopeval.core.store.writer import RunWriter
from sopeval.models.base import ModelUnusable
from sopeval.runner.backends import Backend, models_by_label, start_local
from sopeval.runner.plan import Plan
from sopeval.runner.progress import ModelQueue, ProgressView, RunState
from sopeval.runner.settings import BatchOptions

PREFLIGHT_FROM = 100  # trials of one model
_COST_MARGIN = 2  # a trial in progress may cost more than any so far
_OPEN_FILES = 10_240
_SECONDS_BETWEEN_SYNCS = 1.0
# Trials that start together stay in step, and the endpoint then idles while we read all their replies.
_SECONDS_BETWEEN_FIRST_STARTS = 0.002


async def run_batch(
    plan: Plan, folder: Path, options: BatchOptions, progress: ProgressView | None = None
) -> RunState:
    """Run the trials that `folder` lacks. Raises UsageError if the run cannot start, or a write fails."""
    progress = progress or ProgressView()
    models_by_label(plan)
    _allow_many_connections()
    async with AsyncExitStack() as stack:
        writer = stack.enter_context(RunWriter(folder, plan.manifest()))
        state = RunState(_queues(plan, writer), writer.spend)
        needed = {*state.unfinished, *(helper.label for helper in plan.helpers if state.left)}
        backend = await stack.enter_async_context(_start_backend(plan, needed, writer, options))
        writer.begin({label: m.prices.model_dump() for label, m in backend.model_info.items() if m.prices})
        for line in [*plan.describe(), *writer.remarks]:
            progress.say(line)
        done = sum(queue.done for queue in state.queues.values())
        progress.say(f"{state.left} trials to run, {done} already done, in {folder}")
        stack.callback(writer.sync)
        with progress.watching(state):
            await _Batch(plan, options, backend, writer, state, progress).run()
        # Last, so that they delay no trial and no word of a model that cannot be used.
        if not writer.failure and any(queue.done for queue in state.queues.values()):
            await plan.add_floors(folder)
    if writer.failure:
        raise UsageError(
            f"Cannot write to {folder}: {writer.failure.strerror}. Mend that, and run again to resume."
        )
    return state


def _allow_many_connections() -> None:
    """Raise the limit on open files. The default, 256 on macOS, is below a large --concurrency."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
        if 0 <= soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _queues(plan: Plan, writer: RunWriter) -> dict[str, ModelQueue]:
    queues = {}
    for model in plan.models:
        queue = queues[model.label] = ModelQueue(max_trial_cost=writer.max_trial_cost.get(model.label))
        for key in plan.keys(model.label):
            queue.total += 1
            if key in writer.finished:
                queue.add_outcome(writer.finished[key])
        queue.done_before = queue.done
    return queues


def _start_backend(
    plan: Plan, labels: Collection[str], writer: RunWriter, options: BatchOptions
) -> AbstractAsyncContextManager[Backend]:
    if options.scheduler and options.workers:
        raise UsageError("--scheduler joins a cluster and --workers starts one. Give only one of them.")
    if not (labels and (options.scheduler or options.workers)):
        return start_local(plan, labels, writer.note)
    if not importlib.util.find_spec("distributed"):
        raise UsageError("Dask needs the `dask` extra. In a clone of sopeval, run: pip install '.[dask]'")
    from sopeval.runner.dask import start_cluster

    return start_cluster(plan, labels, writer.note, options)


class Decision(Enum):
    START = auto()
    WAIT = auto()
    """Ask again when a trial in progress has ended."""
    SPENT = auto()
    UNPRICED = auto()


class Budget:
    """Reserves money for each trial before it starts, going by its model's costliest trial so far.

    A trial that has started always finishes, as cutting it short would waste what it has cost.
    """

    def __init__(self, limit: float | None, state: RunState, paid: Mapping[str, Sequence[str]]) -> None:
        """`paid` maps each queue's label to the labels of the models that its trials pay for."""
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
        spent = sum(_mean_reply_cost(spend) * spend.replies for spend in self._state.spend_by_model.values())
        running = [each for name, each in queues.items() if each.running and self._paid.get(name)]
        set_aside = _COST_MARGIN * sum(each.running * (each.max_trial_cost or 0) for each in running)
        if spent < self._limit and spent + set_aside + (queue.max_trial_cost or 0) <= self._limit:
            return Decision.START
        return Decision.WAIT if running else Decision.SPENT

    def unpriced(self, label: str) -> list[str]:
        """Return the queue's models that have replied under this command, but never with a price."""
        spends = {name: self._spend(name) for name in self._paid[label]}
        return [n for n, s in spends.items() if not s.priced and s.replies > self._replies_before.get(n, 0)]

    def count(self, trial: Trial) -> None:
        self._ended[trial.model] += 1
        if self._limit is None or trial.status == "error":
            return
        cost = trial.cost_usd
        if cost is None:
            means = [_mean_reply_cost(self._spend(name)) for name in self._paid[trial.model]]
            cost = trial.turns * max(means, default=0)
        if cost or trial.cost_usd is not None:
            queue = self._state.queues[trial.model]
            queue.max_trial_cost = max(queue.max_trial_cost or 0.0, cost)

    def _spend(self, label: str) -> Spend:
        return self._state.spend_by_model.get(label, Spend())


def _mean_reply_cost(spend: Spend) -> float:
    """Return the mean cost of a priced reply, which stands in for the replies with no token counts."""
    return spend.known_usd / spend.priced if spend.priced else 0.0


@dataclass
class _Batch:
    _plan: Plan
    _options: BatchOptions
    _backend: Backend
    _writer: RunWriter
    _state: RunState
    _progress: ProgressView

    def __post_init__(self) -> None:
        plan, options, state = self._plan, self._options, self._state
        self._trial_ended = asyncio.Event()
        self._concurrency: dict[str, int] = {}
        info, paid = self._backend.model_info, {}
        for label in state.unfinished:
            used = dict.fromkeys([label, *(helper.label for helper in plan.helpers)])
            paid[label] = [name for name in used if info[name].remote or info[name].prices]
            wanted = models_by_label(plan)[label].concurrency or options.concurrency
            self._concurrency[label] = min(wanted, info[label].max_concurrency or wanted)
            if options.max_cost and not paid[label]:
                self._progress.say(f"--max-cost does not limit {label}, which runs here and has no price.")
        self._budget = Budget(options.max_cost, state, paid)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            running = {group.create_task(self._run_queue(label)) for label in self._concurrency}
            while running:
                _, running = await asyncio.wait(running, timeout=_SECONDS_BETWEEN_SYNCS)
                if running:
                    self._progress.tick()
                    await asyncio.to_thread(self._writer.sync)

    async def _run_queue(self, label: str) -> None:
        queue = self._state.queues[label]
        is_new_and_large = self._plan.calls_tools and not queue.done and queue.left >= PREFLIGHT_FROM
        if is_new_and_large and await self._may_start(label):
            await self._preflight(label)
        async with asyncio.TaskGroup() as group:
            keys = (key for key in self._plan.keys(label) if key not in self._writer.finished)
            for started, key in enumerate(keys):
                if 0 < started < self._concurrency[label]:
                    await asyncio.sleep(_SECONDS_BETWEEN_FIRST_STARTS)
                if not await self._may_start(label):
                    return
                queue.running += 1
                group.create_task(self._run_trial(queue, key))

    async def _preflight(self, label: str) -> None:
        try:
            if warning := await self._backend.preflight(label):
                self._progress.say(warning)
        except ModelUnusable as problem:
            self._stop(self._state.queues[label], str(problem))

    async def _may_start(self, label: str) -> bool:
        queue = self._state.queues[label]
        while not (queue.stopped or self._writer.failure):
            has_room = queue.running < self._concurrency[label]
            match self._budget.ask(label) if has_room else Decision.WAIT:
                case Decision.START:
                    return True
                case Decision.WAIT:
                    self._trial_ended.clear()
                    await self._trial_ended.wait()
                case Decision.SPENT:
                    self._state.over_budget = True
                    break
                case Decision.UNPRICED:
                    self._stop(
                        queue,
                        f"--max-cost has no price to go by for {self._budget.unpriced(label)[0]}, or no "
                        "count of its tokens. Give --price IN,OUT, or leave out --max-cost.",
                    )
        return False

    async def _run_trial(self, queue: ModelQueue, key: TrialKey) -> None:
        try:
            trial, transcript = await self._backend.run(key)
            self._writer.append(trial, transcript)
            queue.count(trial)
            self._budget.count(trial)
        except ModelUnusable as problem:
            self._stop(queue, str(problem))
        finally:
            queue.running -= 1
            self._trial_ended.set()

    def _stop(self, queue: ModelQueue, reason: str) -> None:
        if queue.stopped:
            return
        queue.stopped = reason
        # The command ends with the reason, but that may be hours away while other models go on.
        if any(not other.stopped and other.left > other.errors for other in self._state.queues.values()):
            self._progress.say(f"Stopped: {reason}")
