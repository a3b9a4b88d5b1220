"""Measure whether an LLM agent really follows a standard operating procedure.

The names in `__all__` are the public Python API. Every module but `authoring` is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from sopeval.version import __version__

if TYPE_CHECKING:
    from sopeval import authoring
    from sopeval.analysis.compare_runs import compare
    from sopeval.analysis.load import load_trials
    from sopeval.analysis.report.build import build_table
    from sopeval.analysis.tables.base import Table
    from sopeval.analysis.trials import Options, Trials
    from sopeval.api import run
    from sopeval.core.errors import BadCall, ToolError, UsageError
    from sopeval.domain.tools.tool import Dataset, State, Tool, tool
    from sopeval.logs.check import CheckResult, check
    from sopeval.runner.agent import Episode, Guide, Outcome, converse
    from sopeval.sop.rules import Facts, Rules

__all__ = [
    "BadCall",
    "CheckResult",
    "Dataset",
    "Episode",
    "Facts",
    "Guide",
    "Options",
    "Outcome",
    "Rules",
    "State",
    "Table",
    "Tool",
    "ToolError",
    "Trials",
    "UsageError",
    "__version__",
    "authoring",
    "build_table",
    "check",
    "compare",
    "converse",
    "load_trials",
    "run",
    "tool",
]

# Loaded on first use, so that `sopeval --help` imports nothing heavy.
_HOMES = {
    "analysis.compare_runs": ["compare"],
    "analysis.load": ["load_trials"],
    "analysis.report.build": ["build_table"],
    "analysis.tables.base": ["Table"],
    "analysis.trials": ["Options", "Trials"],
    "api": ["run"],
    "core.errors": ["BadCall", "ToolError", "UsageError"],
    "domain.tools.tool": ["Dataset", "State", "Tool", "tool"],
    "logs.check": ["CheckResult", "check"],
    "runner.agent": ["Episode", "Guide", "Outcome", "converse"],
    "sop.rules": ["Facts", "Rules"],
}


def __getattr__(name: str) -> object:
    if name == "authoring":
        return import_module("sopeval.authoring")
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"sopeval.{module}"), name)
    raise AttributeError(f"module 'sopeval' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
