"""Measure whether an LLM agent really follows a standard operating procedure.

The names in `__all__` are the public Python API. Every other module is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from sopeval.version import __version__

if TYPE_CHECKING:
    from sopeval.agent.episode import Episode, Outcome
    from sopeval.agent.loop import Guide, converse
    from sopeval.analysis.load import load_trials
    from sopeval.analysis.options import Options
    from sopeval.domain.rules import Facts, Rules
    from sopeval.errors import BadCall, ToolError, UsageError
    from sopeval.notebook import run
    from sopeval.report.build import build_table
    from sopeval.tools.dataset import Dataset
    from sopeval.tools.tool import tool

__all__ = [
    "BadCall",
    "Dataset",
    "Episode",
    "Facts",
    "Guide",
    "Options",
    "Outcome",
    "Rules",
    "ToolError",
    "UsageError",
    "__version__",
    "build_table",
    "converse",
    "load_trials",
    "run",
    "tool",
]

# Loaded on first use, so that `sopeval --help` imports nothing heavy.
_HOMES = {
    "BadCall": "sopeval.errors",
    "Dataset": "sopeval.tools.dataset",
    "Episode": "sopeval.agent.episode",
    "Facts": "sopeval.domain.rules",
    "Guide": "sopeval.agent.loop",
    "Options": "sopeval.analysis.options",
    "Outcome": "sopeval.agent.episode",
    "Rules": "sopeval.domain.rules",
    "ToolError": "sopeval.errors",
    "UsageError": "sopeval.errors",
    "build_table": "sopeval.report.build",
    "converse": "sopeval.agent.loop",
    "load_trials": "sopeval.analysis.load",
    "run": "sopeval.notebook",
    "tool": "sopeval.tools.tool",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'sopeval' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
