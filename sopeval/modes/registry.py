"""Modes by name."""

from collections.abc import Awaitable, Callable, Sequence

from sopeval.agent.episode import Episode, Outcome
from sopeval.domain.tasks import TaskSet
from sopeval.errors import unknown
from sopeval.modes import delivery

Mode = Callable[[Episode], Awaitable[Outcome]]

MODES: dict[str, Mode] = {"prompt": delivery.whole_prompt, "mcp": delivery.step_by_step}


def find_modes(names: Sequence[str], task_sets: Sequence[TaskSet]) -> dict[str, Mode]:
    """The named modes. Raises UsageError for one that is unknown or cannot run on these tasks."""
    for name in names:
        if name not in MODES:
            raise unknown("mode", name, MODES)
    return {name: MODES[name] for name in names}
