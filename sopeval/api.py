"""`sopeval.run`: run a study from Python, whether or not an event loop is running."""

import asyncio
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from rich.console import Console

from sopeval.analysis.load import load_trials
from sopeval.analysis.trials import Trials
from sopeval.core.files import check
from sopeval.runner.batch import run_batch
from sopeval.runner.plan import make_plan
from sopeval.runner.progress import ProgressView, closing_lines
from sopeval.runner.settings import RunSettings, Study, read_study

T = TypeVar("T")


def run(
    out: str | os.PathLike[str],
    *,
    config: str | os.PathLike[str] | None = None,
    quiet: bool = False,
    **settings: Any,
) -> Trials:
    """Run the trials that a run folder lacks, and return all the trials that it holds.

    Args:
        out: The run folder. The same call resumes it after an error or an interrupt.
        config: A study file, as TOML.
        quiet: Print only the closing notices, and no progress. Both go to stderr.
        **settings: Keys of a study file, such as `models`, `domains`, `modes` and `limit`. They
            override those of `config`. `agent` may also be an async function of `system`, `task` and
            `mcp_url`.

    Raises:
        UsageError: For bad input, or a model that had to stop. Every finished trial is kept.

    Example:
        trials = sopeval.run("runs/check", models="reference", modes=["prompt", "mcp"], limit=5)
    """
    folder = Path(out).expanduser()
    values = (read_study(Path(config).expanduser())[0] if config else {}) | settings
    study = check(values, Study, "sopeval.run")
    plan = make_plan(RunSettings(**{name: getattr(study, name) for name in values}))
    # In Jupyter, rich would otherwise draw each line as a widget of its own.
    progress = ProgressView(Console(stderr=True, force_jupyter=False))
    state = _run_in_thread(run_batch(plan, folder, plan.settings, None if quiet else progress))
    for line in closing_lines(state, folder):
        progress.say(line)
    state.raise_if_stopped()
    return load_trials(folder)


def _run_in_thread(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine on another thread. An interrupt cancels it, and lets it close its files first."""
    interrupted = threading.Event()

    async def watched() -> T:
        task = asyncio.create_task(coroutine)
        while not (task.done() or interrupted.is_set()):
            await asyncio.wait([task], timeout=0.1)
        task.cancel()
        return await task

    with ThreadPoolExecutor(1, "sopeval.run") as thread:
        result = thread.submit(asyncio.run, watched())
        try:
            while True:
                with suppress(TimeoutError):  # on Windows, only a wait with a limit can be interrupted
                    result.exception(timeout=0.5)
                    break
        finally:
            interrupted.set()
    return result.result()
