"""Measure whether an LLM agent really follows a standard operating procedure.

The names in `__all__` are the public Python API. Every other module is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from sopeval.version import __version__

if TYPE_CHECKING:
    from sopeval.domain.rules import Facts, Rules
    from sopeval.errors import BadCall, ToolError, UsageError
    from sopeval.tools.dataset import Dataset
    from sopeval.tools.tool import tool

__all__ = ["BadCall", "Dataset", "Facts", "Rules", "ToolError", "UsageError", "__version__", "tool"]

# Loaded on first use, so that `sopeval --help` imports nothing heavy.
_HOMES = {
    "BadCall": "sopeval.errors",
    "Dataset": "sopeval.tools.dataset",
    "Facts": "sopeval.domain.rules",
    "Rules": "sopeval.domain.rules",
    "ToolError": "sopeval.errors",
    "UsageError": "sopeval.errors",
    "tool": "sopeval.tools.tool",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'sopeval' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
