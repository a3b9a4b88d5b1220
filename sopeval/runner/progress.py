"""Tell the user, on stderr, what a run is doing."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from rich import progress as rich_progress
from rich.console import Console

from sopeval.records import Trial
from sopeval.runner.plan import Plan
from sopeval.terminal import printable

_SECONDS_BETWEEN_LINES = 15


class Progress:
    """A bar for each model on a terminal, and an occasional plain line elsewhere."""

    def __init__(self, console: Console, folder: Path) -> None:
        self._console = console
        self._folder = folder
        self._bars = rich_progress.Progress(
            rich_progress.TextColumn("{task.description}", markup=False),
            rich_progress.BarColumn(),
            rich_progress.MofNCompleteColumn(),
            rich_progress.TimeRemainingColumn(elapsed_when_finished=True),
            console=console,
            disable=not console.is_terminal,
        )
        self._ids: dict[str, rich_progress.TaskID] = {}
        self._last_line = time.monotonic()

    @contextmanager
    def watching(self, plan: Plan, outstanding: Mapping[str, int]) -> Iterator[None]:
        each = (
            sum(len(task_set.tasks) for task_set in plan.task_sets) * len(plan.modes) * plan.settings.repeats
        )
        for task_set in plan.task_sets:
            tools = "upstream" if task_set.data.upstream else "repaired"
            self._say(f"{task_set.domain.name}: {len(task_set.tasks)} {task_set.source} tasks, {tools} tools")
        total, left = each * len(outstanding), sum(outstanding.values())
        self._say(f"{left} trials to run, {total - left} already done, in {self._folder}")
        for name, count in outstanding.items():
            self._ids[name] = self._bars.add_task(printable(name), total=each, completed=each - count)
        with self._bars:
            yield

    def advance(self, trial: Trial) -> None:
        self._bars.advance(self._ids[trial.model])
        if not self._console.is_terminal and time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            self._say(
                "; ".join(f"{t.description}: {t.completed:.0f} of {t.total:.0f}" for t in self._bars.tasks)
            )

    def _say(self, line: str) -> None:
        self._console.print(printable(line), markup=False, highlight=False, emoji=False, soft_wrap=True)
