"""Run a plan's outstanding trials into a folder."""

import asyncio
import importlib.util
from collections.abc import Collection
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from pathlib import Path

from sopeval.core.errors import UsageError
from sopeval.core.records import TrialKey
from sopeval.core.store.writer import RunWriter
from sopeval.models.base import ModelUnusable
from sopeval.runner.backends import Backend, models_by_label, start_local
from sopeval.runner.budget import Budget, Decision
from sopeval.runner.plan import Plan
from sopeval.runner.progress import ModelQueue, ProgressView, RunState
from sopeval.runner.settings import BatchOptions

PREFLIGHT_FROM = 100  # trials of one model
_OPEN_FILES = 10_240
_SECONDS_BETWEEN_SYNCS = 1.0
# Trials that start together stay in step, and the endpoint then idles while we read all their replies.
_SECONDS_BETWEEN_FIRST_STARTS = 0.002


async def run_batch(
    plan: Plan, folder: Path, options: BatchOptions, progress: ProgressView | None = None
) -> RunState:
    """Run what `folder` lacks. Raises UsageError if the run cannot start, or the folder can take no more."""
    progress = progress or ProgressView()
    models_by_label(plan)
    _allow_many_connections()
    async with AsyncExitStack() as stack:
        writer = stack.enter_context(RunWriter(folder, plan.manifest()))
        state = RunState(_queues(plan, writer), writer.spend)
        due = [label for label, queue in state.queues.items() if queue.left]
        needed = {*due, *(helper.label for helper in plan.helpers if due)}
        backend = await stack.enter_async_context(_start_backend(plan, needed, writer, options))
        writer.begin({label: t.prices.model_dump() for label, t in backend.model_info.items() if t.prices})
        for line in [*plan.describe(), *writer.remarks]:
            progress.say(line)
        done = sum(queue.done for queue in state.queues.values())
        progress.say(f"{state.left} trials to run, {done} already done, in {folder}")
        stack.callback(writer.sync)
        with progress.watching(state):
            await _Batch(plan, options, backend, writer, state, progress, due).run()
    if writer.failure:
        raise UsageError(
            f"Cannot write to {folder}: {writer.failure.strerror}. Mend that, and run again to resume."
        )
    return state


def _allow_many_connections() -> None:
    """The usual limit on open files, 256 on macOS, is below a large --concurrency."""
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


class _Batch:
    def __init__(
        self,
        plan: Plan,
        options: BatchOptions,
        backend: Backend,
        writer: RunWriter,
        state: RunState,
        progress: ProgressView,
        due: list[str],
    ) -> None:
        self._plan = plan
        self._backend = backend
        self._writer = writer
        self._state = state
        self._progress = progress
        self._trial_ended = asyncio.Event()
        self._widths: dict[str, int] = {}
        paid = {}
        for label in due:
            used = {
                name: backend.model_info[name] for name in (label, *(helper.label for helper in plan.helpers))
            }
            paid[label] = [name for name, info in used.items() if info.remote or info.prices]
            wanted = models_by_label(plan)[label].concurrency or options.concurrency
            self._widths[label] = min(wanted, backend.model_info[label].most_at_once or wanted)
            if options.max_cost and not paid[label]:
                progress.say(f"--max-cost does not limit {label}, which runs here and has no price.")
        self._budget = Budget(options.max_cost, state, paid)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            queues = {group.create_task(self._run_queue(label)) for label in self._widths}
            while queues and (queues := (await asyncio.wait(queues, timeout=_SECONDS_BETWEEN_SYNCS))[1]):
                self._progress.tick()
                await asyncio.to_thread(self._writer.sync)

    async def _run_queue(self, label: str) -> None:
        queue = self._state.queues[label]
        is_new_and_large = self._plan.calls_tools and not queue.done and queue.left >= PREFLIGHT_FROM
        if is_new_and_large and await self._may_start(label) and (warning := await self._preflight(label)):
            self._progress.say(warning)
        async with asyncio.TaskGroup() as group:
            keys = (key for key in self._plan.keys(label) if key not in self._writer.finished)
            for started, key in enumerate(keys):
                if 0 < started < self._widths[label]:
                    await asyncio.sleep(_SECONDS_BETWEEN_FIRST_STARTS)
                if not await self._may_start(label):
                    return
                queue.running += 1
                group.create_task(self._run_trial(queue, key))

    async def _preflight(self, label: str) -> str | None:
        try:
            return await self._backend.preflight(label)
        except ModelUnusable as problem:
            self._stop(self._state.queues[label], str(problem))
            return None

    async def _may_start(self, label: str) -> bool:
        queue = self._state.queues[label]
        while not (queue.stopped or self._writer.failure):
            match self._budget.ask(label) if queue.running < self._widths[label] else Decision.WAIT:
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
