"""Modes by name."""

from collections.abc import Awaitable, Callable

from sopeval.agent.episode import Episode, Outcome
from sopeval.errors import unknown
from sopeval.modes import delivery

Mode = Callable[[Episode], Awaitable[Outcome]]

MODES: dict[str, Mode] = {"prompt": delivery.whole_prompt, "mcp": delivery.step_by_step}


def find_mode(name: str) -> Mode:
    if name not in MODES:
        raise unknown("mode", name, MODES)
    return MODES[name]
