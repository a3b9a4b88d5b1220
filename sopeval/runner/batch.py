"""Run a plan's outstanding trials concurrently."""

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from pathlib import Path

from sopeval.errors import UsageError
from sopeval.models.base import Model, ModelUnusable
from sopeval.models.registry import make_model
from sopeval.runner.plan import Job, Plan
from sopeval.runner.progress import Progress
from sopeval.runner.trial import run_trial
from sopeval.store.writer import RunWriter, open_run


@dataclass
class BatchResult:
    errors: list[str] = field(default_factory=list)
    """The cause of each trial that ended in `error`."""
    stopped: dict[str, str] = field(default_factory=dict)
    """Each model that could not go on, with the reason."""


async def run_batch(plan: Plan, folder: Path, progress: Progress) -> BatchResult:
    domains = [task_set.domain for task_set in plan.task_sets]
    async with AsyncExitStack() as stack:
        models = {settings.name: make_model(settings, domains) for settings in plan.settings.models}
        for model in models.values():
            stack.push_async_callback(model.close)
        try:
            await asyncio.gather(*(model.start() for model in models.values()))
        except ModelUnusable as problem:
            raise UsageError(str(problem)) from None
        writer = stack.enter_context(open_run(folder, plan.manifest()))
        try:
            return await _run_outstanding(plan, models, writer, progress)
        except* OSError as failures:
            raise UsageError(
                f"Cannot write to {folder}: {failures.exceptions[0]}. Mend that, and run again to resume."
            ) from None


async def _run_outstanding(
    plan: Plan, models: Mapping[str, Model], writer: RunWriter, progress: Progress
) -> BatchResult:
    result = BatchResult()

    async def work(name: str, jobs: Iterator[Job]) -> None:
        while name not in result.stopped and (job := next(jobs, None)):
            try:
                trial, transcript = await run_trial(plan, job, models[name])
            except ModelUnusable as problem:
                result.stopped.setdefault(name, str(problem))
                return
            writer.append(trial, transcript)
            progress.advance(trial)
            if trial.status == "error":
                result.errors.append(trial.error or "")
            await asyncio.sleep(0)  # a scripted model never yields, and Ctrl-C needs a turn

    outstanding = {
        name: [job for job in plan.jobs(name) if job.key not in writer.finished] for name in models
    }
    with progress.watching(plan, {name: len(jobs) for name, jobs in outstanding.items()}):
        async with asyncio.TaskGroup() as group:
            for name, jobs in outstanding.items():
                queue = iter(jobs)
                for _ in range(min(models[name].most_at_once or plan.settings.concurrency, len(jobs))):
                    group.create_task(work(name, queue))
    return result
