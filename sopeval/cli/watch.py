"""Run a batch from a terminal, and say how it ended."""

import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from sopeval.cli.output import write_result
from sopeval.terminal import notice

if TYPE_CHECKING:
    from sopeval.runner.settings import BatchOptions
    from sopeval.runner.state import RunState
    from sopeval.runner.work import Work


def dry_run(plan: "Work", folder: Path, size_flag: str = "--limit") -> int:
    import asyncio

    from sopeval.runner.estimate import as_text, estimate

    estimates = asyncio.run(estimate(plan, folder))
    for line in plan.describe():
        notice(line)
    write_result(as_text(estimates, size_flag), None)
    return 0


def run_watched(work: "Work", folder: Path, options: "BatchOptions") -> "RunState":
    """Run a batch with the live view. SIGTERM stops it as Ctrl-C does."""
    import asyncio

    from rich.console import Console

    from sopeval.runner.batch import run_batch
    from sopeval.runner.progress import Progress

    async def run() -> "RunState":
        batch = asyncio.ensure_future(run_batch(work, folder, options, Progress(Console(stderr=True))))
        with suppress(NotImplementedError, RuntimeError):  # on Windows, or off the main thread
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, batch.cancel)
        return await batch

    try:
        return asyncio.run(run())
    except (KeyboardInterrupt, asyncio.CancelledError) as stop:
        notice(f"Stopped. Finished trials are kept: run again with --out {folder} to resume.")
        if isinstance(stop, KeyboardInterrupt):
            raise
        raise SystemExit(128 + signal.SIGTERM) from None


def conclude(state: "RunState", folder: Path) -> int:
    """Print the results if there are any, say what was spent and what is left, and return the exit status."""
    from sopeval.runner.progress import closing_lines

    if any(lane.done or (lane.errors and not lane.stopped) for lane in state.lanes.values()):
        from sopeval.analysis.load import load_trials
        from sopeval.analysis.options import Options
        from sopeval.report.build import build_report
        from sopeval.report.formats import as_text

        write_result(as_text(build_report(load_trials(folder), [], Options())), None)
        sys.stdout.flush()  # so that on a terminal the notices come last
    for line in closing_lines(state, folder):
        notice(line)
    state.raise_if_stopped()
    return 1 if state.left else 0
