"""Import what a run needs, at as little CPU as Python allows."""

import gc
import importlib
from functools import cache


@cache
def preload(*modules: str) -> None:
    """Import modules, and keep the garbage collector from ever walking what they made.

    It would otherwise walk those objects as they are made, and again at exit.
    Call this before loading a user's tools: a file that they leave open needs the collector to flush it.
    """
    gc.disable()
    try:
        for name in modules:
            importlib.import_module(name)
        gc.freeze()
    finally:
        gc.enable()
