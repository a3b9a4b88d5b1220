"""Run a plan's outstanding trials into a folder."""

import asyncio
from collections.abc import Iterator
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from pathlib import Path

from sopeval.errors import UsageError
from sopeval.models.base import ModelUnusable
from sopeval.records import TrialKey
from sopeval.runner.progress import Progress
from sopeval.runner.settings import BatchOptions
from sopeval.runner.site import Site, models_by_label, start_here
from sopeval.runner.state import Lane, RunState
from sopeval.runner.work import Work
from sopeval.store.writer import RunWriter

_SECONDS_BETWEEN_SYNCS = 1.0


async def run_batch(
    work: Work, folder: Path, options: BatchOptions, progress: Progress | None = None
) -> RunState:
    """Run what `folder` lacks. Raises UsageError if the run cannot start, or the folder can take no more."""
    progress = progress or Progress()
    async with AsyncExitStack() as stack:
        models_by_label(work)
        writer = stack.enter_context(RunWriter(folder, work.manifest()))
        state = RunState(lanes_of(work, writer), writer.spend)
        due = [label for label, lane in state.lanes.items() if lane.left]
        needed = {*due, *(helper.label for helper in work.helpers if due)}
        site = await stack.enter_async_context(start_here(work, needed, writer.note))
        writer.begin()
        for line in work.describe():
            progress.say(line)
        done = sum(lane.done for lane in state.lanes.values())
        progress.say(f"{state.left} trials to run, {done} already done, in {folder}")
        stack.callback(writer.sync)
        with progress.watching(state):
            await _Batch(work, options, site, writer, state, progress).run(due)
    if writer.failure:
        raise UsageError(
            f"Cannot write to {folder}: {writer.failure.strerror}. Mend that, and run again to resume."
        )
    return state


def lanes_of(work: Work, writer: RunWriter) -> dict[str, Lane]:
    lanes = {}
    for model in work.models:
        lane = lanes[model.label] = Lane(dearest_usd=writer.dearest.get(model.label))
        for key in work.keys(model.label):
            lane.total += 1
            if (grounded := writer.finished.get(key)) is not None:
                lane.done += 1
                lane.grounded += grounded
        lane.done_before = lane.done
    return lanes


@dataclass
class _Batch:
    work: Work
    options: BatchOptions
    site: Site
    writer: RunWriter
    state: RunState
    progress: Progress
    _trial_ended: asyncio.Event = field(default_factory=asyncio.Event)

    async def run(self, labels: list[str]) -> None:
        lanes = asyncio.gather(*(self._run_lane(label) for label in labels))
        try:
            while (await asyncio.wait([lanes], timeout=_SECONDS_BETWEEN_SYNCS))[1]:
                self.progress.tick()
                await asyncio.to_thread(self.writer.sync)
        except asyncio.CancelledError:
            lanes.cancel()
            raise
        finally:
            await lanes

    def _outstanding(self, label: str) -> Iterator[TrialKey]:
        return (key for key in self.work.keys(label) if key not in self.writer.finished)

    async def _run_lane(self, label: str) -> None:
        lane = self.state.lanes[label]
        wanted = models_by_label(self.work)[label].concurrency or self.options.concurrency
        width = min(wanted, self.site.traits[label].most_at_once or wanted)
        async with asyncio.TaskGroup() as group:
            for key in self._outstanding(label):
                while lane.running >= width:
                    self._trial_ended.clear()
                    await self._trial_ended.wait()
                if lane.stopped or self.writer.failure:
                    return
                lane.running += 1
                group.create_task(self._run_trial(lane, key))

    async def _run_trial(self, lane: Lane, key: TrialKey) -> None:
        try:
            trial, transcript = await self.site.run(key)
            self.writer.append(trial, transcript)
            lane.count(trial)
        except ModelUnusable as problem:
            lane.stopped = lane.stopped or str(problem)
        finally:
            lane.running -= 1
            self._trial_ended.set()
