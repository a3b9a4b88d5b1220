"""Import what a command needs, at as little CPU as Python allows."""

import gc
import importlib
from contextlib import ExitStack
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


def preload_mcp() -> None:
    """Import the MCP SDK, and have pydantic build most of its models on first use: a run uses few of them."""
    from pydantic import VERSION, BaseModel, RootModel

    preload("mcp_types")  # the SDK makes unions of these at import, which is slow if they are not built
    bases: list[type[BaseModel]] = [BaseModel, RootModel]
    bases += [base for base in BaseModel.__subclasses__() if base.__module__.startswith("mcp_types")]
    is_thread_safe = tuple(map(int, VERSION.split(".")[:2])) >= (2, 14)
    with ExitStack() as stack:
        for base in bases if is_thread_safe else ():
            stack.callback(setattr, base, "model_config", base.model_config)
            base.model_config = base.model_config | {"defer_build": True}
        preload("mcp")
